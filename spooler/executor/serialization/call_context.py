"""Writes and reads what a call takes along from its submitter's process, besides the function and the arguments.

The context holds settings, such as the logging levels, and the script's other classes and functions, which a job loads
only if it needs them. It follows the pickle in the ``function`` file, where a reader that does not know of it never
looks. It is a pickled dict of built-in types, and a reader passes over the keys that it does not know.
"""

from __future__ import annotations

import os
import pickle
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

_MARK = b"spooler context\n"
_FOOTER = struct.Struct(f"<Q{len(_MARK)}s")
_READ_AT_ONCE = 16 << 10


class Part(NamedTuple):
    """A pickled value whose functions lack their globals. ``needs`` names those of the script's that they use."""

    data: bytes
    needs: tuple[str, ...]


class Context(NamedTuple):
    """The state of the submitter's process that a call should see. Each field is empty if there is nothing to set."""

    argv: Sequence[str] = ()
    imports: Sequence[str] = ()
    """Submodules that the call reaches through their package without importing them."""
    names: Sequence[str] = ()
    """The script's names that the call may look up as text, as ``globals()`` and ``get_type_hints`` do."""
    attributes: Sequence[tuple[str, tuple[str, ...], bytes, tuple[str, ...]]] = ()
    """What was changed in the project's modules: the module, the path of attributes, and the fields of a ``Part``."""
    loggers: Sequence[dict[str, Any]] = ()
    logging_disabled: int = 0
    warning_filters: Sequence[tuple[str, str, tuple[str, str], str, int]] = ()
    """The arguments of ``filterwarnings``, with the category as its module and its name."""
    decimal: dict[str, Any] | None = None
    recursion_limit: int = 0
    numpy: dict[str, dict[str, Any]] | None = None
    """Keyword arguments, by the name of numpy's function that takes them."""
    torch: dict[str, Any] | None = None
    """The settings that are not at their defaults. They apply only if the job has imported PyTorch."""
    script: str | None = None
    """The script's ``__file__``."""
    definitions: bytes = b""
    """The script's classes and functions, from ``pack``."""
    data: dict[str, tuple[bytes, tuple[str, ...]]] | None = None
    """The script's other globals that those use, each as the fields of a ``Part``."""
    left_out: dict[str, str] | None = None
    """Why a global that they use is not there."""


def encode(context: Context) -> bytes:
    """Returns what to append to the ``function`` file."""
    data = pickle.dumps({name: value for name, value in zip(Context._fields, context) if value}, protocol=5)
    return data + _FOOTER.pack(len(data), _MARK)


def decode(end: bytes) -> Context:
    """Returns the context from the end of a ``function`` file, or an empty one if there is none."""
    if not (size := _size(end)):
        return Context()
    fields = pickle.loads(end[-size:])
    return Context(**{name: value for name, value in fields.items() if name in Context._fields})


def read(function: str) -> Context:
    descriptor = os.open(function, os.O_RDONLY)
    try:
        length = os.fstat(descriptor).st_size
        end = os.pread(descriptor, _READ_AT_ONCE, max(0, length - _READ_AT_ONCE))
        if (size := _size(end)) > len(end):
            end = os.pread(descriptor, size, length - size)
    finally:
        os.close(descriptor)
    return decode(end)


def _size(end: bytes) -> int:
    return int(_FOOTER.unpack(end[-_FOOTER.size :])[0]) + _FOOTER.size if end.endswith(_MARK) else 0


def pack(definitions: dict[str, Part]) -> bytes:
    """Compresses the script's definitions, since every drop has a copy of them."""
    import zlib  # here, so that a launcher need not import it

    return zlib.compress(pickle.dumps({name: tuple(part) for name, part in definitions.items()}, protocol=5), 1)


def parts_in(context: Context) -> dict[str, Part]:
    """Returns each of the script's globals that the context holds, by name."""
    import zlib

    definitions = pickle.loads(zlib.decompress(context.definitions)) if context.definitions else {}
    return {name: Part(*fields) for name, fields in (definitions | (context.data or {})).items()}
