"""Reads the files that users type, turns their bytes into text, and makes text safe to show.

The daemon calls this on users' files, with their rights. It distrusts a file's type, size and content.
"""

import codecs
import os
import re
import stat
import sys
from pathlib import Path
from typing import Any

from spooler.model.errors import SpoolError
from spooler.model.following import Following, watcher

MAX_TOML = 256 << 10  # parsing more would hold up the daemon

_ESCAPE_OR_REPLACE = "spooler.escape_or_replace"
_DEEP_KEY = r"""(?:\.[ \t]*(?:[\w-]+|"[^"\\\n]*(?:\\.[^"\\\n]*)*"|'[^'\n]*')[ \t]*){40}"""


def read_start(path: Path | str, limit: int) -> bytes:
    """Returns at most ``limit`` bytes from the start of a regular file. It never hangs on a FIFO or a device."""
    if copy := watcher.get().copy_of(os.fspath(path), limit):
        if copy.error:
            raise OSError(copy.error, os.strerror(copy.error), os.fspath(path))
        data = copy.data if stat.S_ISREG(copy.mode) else None
    else:
        with Following(path):
            data = _read_if_regular(path, limit)
    if data is None:
        raise SpoolError(f"{os.path.basename(path)} is not a regular file")
    return data


def _read_if_regular(path: Path | str, limit: int) -> bytes | None:
    if stat.S_ISREG(os.stat(path).st_mode):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            if stat.S_ISREG((found := os.fstat(descriptor)).st_mode) and _is_reachable_by_path(descriptor):
                data = os.read(descriptor, min(limit, found.st_size + 1))  # asking for the limit would allocate it
                while len(data) not in (limit, found.st_size) and (more := os.read(descriptor, limit - len(data))):
                    data += more
                return data
        finally:
            os.close(descriptor)
    return None


def _is_reachable_by_path(descriptor: int) -> bool:
    """Tells whether the user whose rights the daemon has taken on could open this file by its real path.

    A link into the daemon's /proc/self leads past folders that the user could not enter.
    """
    if os.geteuid() == os.getuid():
        return True
    real = os.readlink(f"/proc/self/fd/{descriptor}")
    return not real.startswith("/proc/") and os.path.samestat(os.stat(real), os.fstat(descriptor))


def decode(data: bytes) -> str:
    """Turns a file that a user saved into text with ``\\n`` line endings. It accepts any bytes.

    The file is UTF-8, unless a byte-order mark says UTF-16. Encoding the result as UTF-8 with ``surrogateescape``
    always works.
    """
    if data.isascii():  # so it has no byte-order mark
        return _normalize_line_breaks(data.decode())
    import webencodings  # most submits do not pay for it

    text, _ = webencodings.decode(data, "utf-8", _ESCAPE_OR_REPLACE)
    return _normalize_line_breaks(text)


def _escape_or_replace(error: UnicodeError) -> tuple[str, int]:
    """A codec error handler that is ``surrogateescape`` for UTF-8 and ``replace`` for UTF-16.

    Bytes that are not UTF-8 must survive, since they may be part of a file name. But ``surrogateescape`` raises on
    bytes below 0x80, and broken UTF-16 has those: a read that stops at a limit can cut a character in two.

    It decodes all the rest of the input at once. A call for each bad byte would let a large file hold up the daemon.
    """
    assert isinstance(error, UnicodeDecodeError)
    errors = "surrogateescape" if error.encoding == "utf-8" else "replace"
    return error.object[error.start :].decode(error.encoding, errors), len(error.object)


codecs.register_error(_ESCAPE_OR_REPLACE, _escape_or_replace)


def _normalize_line_breaks(text: str) -> str:
    """Turns CRLF into LF, and a bare CR too if the text has no LF at all.

    A byte-order mark right after an LF is dropped: joining two files leaves the second one's mark there.
    """
    text = text.replace("\r\n", "\n").replace("\n\ufeff", "\n")
    return text if "\n" in text else text.replace("\r", "\n")


def check_is_text(text: str, label: str) -> None:
    """Raises if the text holds a NUL. The likely cause is UTF-16 with no byte-order mark, which nothing else shows."""
    if "\0" in text:
        raise SpoolError(f"{label} holds a NUL character; save it as text in UTF-8")


def is_unicode(text: str) -> bool:
    """Tells whether the text is free of undecodable bytes, which file names and arguments may hold."""
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)


def read_toml(path: Path, label: str) -> dict[str, Any]:
    return parse_toml(read_start(path, MAX_TOML + 1), label)


def parse_toml(data: bytes, label: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib  # a plain submit does not pay for it
    else:
        import tomli as tomllib

    if len(data) > MAX_TOML:
        raise SpoolError(f"{label} is larger than {MAX_TOML >> 10}K")
    text = decode(data)
    check_is_text(text, label)
    for number, line in enumerate(text.split("\n"), 1):
        if not line.isascii() and not line.lstrip().startswith("#") and not is_unicode(line):
            raise SpoolError(f"{label}: line {number} is not UTF-8; save the file as UTF-8")
    if re.search(_DEEP_KEY, text):  # the parser's memory grows with the square of a key's parts
        raise SpoolError(f"{label} is nested too deeply")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise SpoolError(f"{label} is nested too deeply") from None
    except ValueError as error:
        raise SpoolError(f"{label} is not valid TOML: {error}{_syntax_hint(text, str(error))}") from None


def _syntax_hint(text: str, error: str) -> str:
    """Returns the likely cause of a TOML error, which the parser does not name.

    It quotes no value, since one may be a secret.
    """
    position = re.search(r"line (\d+), column (\d+)", error)
    lines = text.split("\n")
    line = lines[int(position[1]) - 1] if position else lines[-1]
    if (
        position and not (character := line[int(position[2]) - 1 :][:1]).isascii()
    ):  # from a web page or a word processor
        import unicodedata

        return f", where there is a {unicodedata.name(character, 'control character').lower()}"
    if line.startswith("```"):
        return "; take out the ``` lines"
    if re.match(r"\s*[\w-]+\s*:", line):
        return "; write = after a key, not :"
    if error.startswith("Unescaped") or "hex value" in error:
        return "; put text that holds a backslash in 'single quotes'"
    if error.startswith(("Invalid value", "Expected newline")) and (
        bare := re.match(r"\s*([\w.-]{1,80})\s*=\s*([^\s\"'[{#]+)", line)
    ):
        is_boolean = bare[2].lower() in ("true", "false")
        return f"; write {bare[2].lower()} in lower case" if is_boolean else f"; put the value of {bare[1]} in quotes"
    return ""


def normal_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def printable(text: str) -> str:
    """Returns the text as one line, with every character that a terminal or a log would act on escaped."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    )
