"""What a script says about itself: its ``#!`` line and the options in its leading comments. Nothing is run here."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from spooler.model import sbatch
from spooler.model.errors import SpoolError, quote
from spooler.model.flags import parse_flags
from spooler.model.options import Options
from spooler.model.text import decode, read_start

MAX_TEXT = 4 << 20  # beyond this a script carries a payload, and is run byte for byte
MAX_HEADER = 64 << 10

_DIRECTIVE = re.compile(r"#(?: ?(SPOOL)|(SBATCH))(?:\s+(.*))?", re.IGNORECASE)
_ANY_PYTHON = re.compile(r"(/usr)?/bin/env\s+python3?")


class Script(NamedTuple):
    interpreter: tuple[str, ...]
    """The words before the script's path. Empty means the job's Python."""
    options: Options
    notes: tuple[str, ...]
    is_for_slurm: bool


def is_script(path: Path) -> bool:
    return path.suffix.lower() in (".sh", ".py") or decode(read_start(path, 8)).startswith("#!")


def read_script(path: Path, overrides: Options | None = None) -> Script:
    text = decode(read_start(path, MAX_HEADER))
    if not text.strip():
        raise SpoolError(f"{path.name} is empty")
    lines = text.split("\n")
    options, notes, is_for_slurm = _read_header(lines, path.name)
    options = options.overridden_by(overrides or Options())
    return Script(_interpreter(path, lines[0], options), options, tuple(notes), is_for_slurm)


def cleaned_text(path: Path) -> bytes | None:
    """The script as plain UTF-8 with Unix line endings, if it was saved otherwise. A shell can read nothing else."""
    data = read_start(path, MAX_TEXT + 1)
    cleaned = decode(data).encode("utf-8", "surrogateescape")
    return cleaned if cleaned != data and len(data) <= MAX_TEXT and b"\0" not in cleaned else None


def _interpreter(path: Path, first_line: str, options: Options) -> tuple[str, ...]:
    shebang = first_line[2:].strip() if first_line.startswith("#!") else ""
    if "\0" in shebang:
        raise SpoolError(f"{path.name}: the #! line holds a NUL character")
    if _ANY_PYTHON.fullmatch(shebang) or (path.suffix.lower() == ".py" and (options.python or not shebang)):
        return ()
    return tuple(shebang.split(None, 1)) or ("bash",)  # the kernel, too, passes the rest as one argument


def _read_header(lines: list[str], name: str) -> tuple[Options, list[str], bool]:
    options = Options()
    slurm: dict[str, str] = {}
    notes = []
    leading = True
    for number, line in enumerate(map(str.strip, lines), 1):
        leading = leading and (not line or line.startswith("#"))
        directive = _DIRECTIVE.fullmatch(line)
        # "# spool the data first" is a comment; "#SPOOL cpus 2" is a mistake.
        if not directive or not (line.startswith("#SPOOL") or (directive[3] or "").startswith("-")):
            continue
        if not leading:
            notes.append(f"line {number} has no effect: options must come before the first line of code")
            break
        try:
            words = _split(directive[3] or "")
            if directive[2]:
                slurm.update(sbatch.flags_in(words))
            else:
                options = _with_line(options, words)
        except (SpoolError, ValueError) as error:
            raise SpoolError(f"{name}, line {number}: {error}") from None
    try:
        translated, ignored = sbatch.translate(slurm, name)
    except SpoolError as error:
        raise SpoolError(f"{name}, #SBATCH: {error}") from None
    return translated.overridden_by(options), ignored + notes, bool(slurm)


def _split(text: str) -> list[str]:
    """Shell words up to a comment, which, as in the shell, starts only at the start of a word."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    words: list[str] = []
    while not text[lexer.instream.tell() :].lstrip().startswith("#"):  # type: ignore[attr-defined]
        if (word := lexer.get_token()) is None:
            break
        words.append(word)
    return words


def _with_line(options: Options, words: list[str]) -> Options:
    line, rest = parse_flags(words)
    if rest:
        raise SpoolError(f"{quote(rest[0])} is not an option; write them as in #SPOOL --cpus 2")
    if line.command:
        raise SpoolError("a script cannot have a command")
    return options.extended_by(line)
