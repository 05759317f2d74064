"""Computes the SHA-256 digest that names a stored file or a submitter's environment."""

import contextlib
import sys

_SMALL = 256 << 10


def digest_of(data: bytes) -> str:
    """Returns the digest in hex.

    ``hashlib`` loads OpenSSL, which takes a tenth of a submit's time. So a process that does not have it yet digests
    small data with the slower code in Python itself, unless its Python was built without that.
    """
    if len(data) <= _SMALL and "hashlib" not in sys.modules:
        with contextlib.suppress(ImportError):
            return str(__import__("_sha2" if sys.version_info >= (3, 12) else "_sha256").sha256(data).hexdigest())
    import hashlib

    return hashlib.sha256(data).hexdigest()
