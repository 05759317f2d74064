import hashlib
import sys

import pytest

from spooler.model.digest import digest_of


@pytest.mark.parametrize("missing", [[], ["_sha2", "_sha256"]], ids=["built in", "not built in"])
@pytest.mark.parametrize("size", [0, 5000, 1 << 20])
def test_digest_is_sha256_whichever_code_computes_it(monkeypatch, size, missing):
    monkeypatch.delitem(sys.modules, "hashlib")
    for name in missing:
        monkeypatch.setitem(sys.modules, name, None)
    assert digest_of(b"x" * size) == hashlib.sha256(b"x" * size).hexdigest()
