"""Reads a script's ``#!`` line and the options in its leading comments.

The daemon calls this on what users drop, with their rights. Nothing is run here, and every read has a size limit.
"""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from spooler.model import pasted, script_body
from spooler.model.containers import container_warnings
from spooler.model.errors import SpoolError, quote
from spooler.model.flags import parse_flags
from spooler.model.invocation import is_python
from spooler.model.options import Options
from spooler.model.slurm_job import MOST_NOTES, SlurmJob
from spooler.model.text import check_is_text, decode, read_start

if TYPE_CHECKING:
    from spooler.model.sbatch import SbatchCall

MAX_TEXT = 4 << 20  # beyond this a script carries a payload, and is run byte for byte
MAX_HEADER = 64 << 10

# "#SPOOL cpus 2" is a mistake, but these are comments: "# spool the data", "# SBATCH -c 2", "#sbatch -c 2 job.sh".
_DIRECTIVE = re.compile(
    r"""\#(?: SPOOL(?=\s|--|$) | (?i:\ ?SPOOL)(?=\s+-)
    | (?P<slurm> SBATCH(?=\s|-) | (?i:SBATCH)(?=\s+-) (?!.*\s[^-\s]\S*\.(?:sh|py|slurm|sbatch|job)\b) ))""",
    re.VERBOSE,
)
_ANY_PYTHON = re.compile(r"(/usr)?/bin/env\s+python3?")
_PIECE = re.compile(
    r"""\s+|\\(?P<escaped>.)|"(?P<double>[^"\\]*(?:\\.[^"\\]*)*)"|'(?P<single>[^']*)'|(?P<bare>[^\s\\"']+)"""
)
_QUOTED_OR_COMMENT = r"""'[^']*'|"[^"]*"|(?<=\s)#.*"""
_TAKES_UNIT = r"(?i)--((gpu[-_])?mem|mem-per-.pu|time|grace|begin)(=|$)"
_HAS_OLD_OPTIONS = not hasattr(Options(), "snapshot")
"""True in a client that started under 0.1.0 and imports this module after an upgrade, beside its own release's modules.

Such a client needs only a waiting drop's name, or the ``#SPOOL`` lines of a Dask worker.
"""


class Script(NamedTuple):
    """What a script's header says about how to run it."""

    interpreter: tuple[str, ...]
    """The words that go before the script's path. If there are none, the job's Python runs it."""
    options: Options
    notes: tuple[str, ...]
    is_for_slurm: bool
    looks_beside_itself: bool = False
    """Whether it builds paths from its own folder, which for a job is that of the copy."""
    slurm: SlurmJob = SlurmJob()

    @property
    def is_python(self) -> bool:
        return not self.interpreter or any(map(is_python, " ".join(self.interpreter).split()))


def is_script(path: Path) -> bool:
    if path.suffix.lower() in (".sh", ".py"):
        return True
    comments = _leading_comments(decode(read_start(path, 4096)).lstrip().split("\n"))
    return any(_DIRECTIVE.match(line) for line in comments) or "".join(comments).startswith("#!")


def has_options(path: Path) -> bool:
    """Tells whether a file's leading comments hold a ``#SPOOL`` or ``#SBATCH`` line."""
    return any(map(_DIRECTIVE.match, _leading_comments(decode(read_start(path, MAX_HEADER)).split("\n"))))


def slurm_flags(data: bytes, name: str) -> dict[str, str]:
    """Returns the flags of a script's ``#SBATCH`` lines."""
    header = _leading_comments(lines := _as_slurm_reads(decode(data[:MAX_HEADER]).split("\n"), []))
    is_cut = len(header) == len(lines) and len(data) > MAX_HEADER
    return _read_header(header[:-1] if is_cut else header, name, [])[1]


def read_script(path: Path, overrides: Options | None = None, call: "SbatchCall | None" = None) -> Script:
    return parse_script(read_start(path, MAX_HEADER + 1), path, overrides, call)


def parse_script(data: bytes, path: Path, overrides: Options | None = None, call: "SbatchCall | None" = None) -> Script:
    """Reads the header from the start of a script's text. Of ``path`` it uses only the name.

    The flags of a ``call`` of sbatch take the place of the ``#SBATCH`` lines, since they include those.
    """
    text = decode(data[:MAX_HEADER])
    if not text.strip():
        raise SpoolError(f"{path.name} is empty")
    first_line = text.lstrip().partition("\n")[0]
    check_is_text(first_line, path.name)
    lines, notes = text.split("\n"), list[str]()
    lines = [line.strip() for line in (_as_slurm_reads(lines, notes) if call else lines)]
    header = _leading_comments(lines)
    code = lines[len(header) :]
    if not code and len(data) > MAX_HEADER:
        header.pop()  # "--cpus 16" may have been cut to "--cpus 1"
        notes.append(f"options after the first {MAX_HEADER >> 10}K of a script have no effect")
    if late := next((number for number, line in enumerate(code, len(header) + 1) if _DIRECTIVE.match(line)), None):
        notes.append(f"line {late} has no effect: options must come before the first line of code")
    pasted_notes = list(itertools.islice(_notes_on_pasted([*header, *code[:1]]), MOST_NOTES))
    notes += pasted_notes
    options, slurm = _read_header(header, path.name, notes)
    if _HAS_OLD_OPTIONS:
        named = Options(name=slurm.get("job-name") or None).overridden_by(options)
        return Script(_interpreter(path, first_line, options), named, (), bool(slurm))
    options = options.overridden_by(overrides or Options())
    interpreter = _interpreter(path, first_line, options)
    job = SlurmJob()
    if is_for_slurm := bool(slurm or call):
        from spooler.model import sbatch  # other scripts do not pay for it

        try:
            options, job, ignored = sbatch.translate(call or sbatch.SbatchCall(slurm), path.name, options)
        except SpoolError as error:
            where = "" if call else f"{path.name}, #SBATCH: "
            raise SpoolError(where + "; ".join([str(error), *pasted_notes[:3]])) from None
        if interpreter[:1] in (
            ("/bin/sh",),
            ("/usr/bin/sh",),
        ):  # which is bash on most clusters, and scripts count on it
            interpreter = ("bash", "--posix", *interpreter[1:])
        commands = "\n".join(line for line in code if not line.startswith("#"))
        job = job._replace(needs_tmpdir=job.is_from_sbatch and bool(re.search(r"\$\{?TMPDIR\b(?!:?[-=+])", commands)))
        is_bash = any(os.path.basename(word) == "bash" for word in " ".join(interpreter).split())
        notes = [*ignored, *notes, *sbatch.notes_on_body(commands, options, is_bash, job)]
    return _with_notes_on_code(Script(interpreter, options, tuple(notes), is_for_slurm, slurm=job), text, path)


def _with_notes_on_code(script: Script, text: str, path: Path) -> Script:
    notes, in_python = list(script.notes), script.is_python or path.suffix.lower() == ".py"
    if number := script_body.line_that_sets_cards(text, in_python):
        notes.append(script_body.note_on_cards(f"line {number}"))
    notes += () if in_python else container_warnings(text, "the script")
    expects_copy = script.is_for_slurm and "SLURM_SUBMIT_DIR" in text  # sbatch, too, runs a copy
    beside = None if expects_copy or script.options.snapshot else script_body.line_that_looks_beside(text, in_python)
    if beside:
        notes.append(f"line {beside} looks for files beside the script, but the job runs a copy in a folder of its own")
    return script._replace(notes=tuple(notes), looks_beside_itself=bool(beside))


def _notes_on_pasted(lines: Sequence[str]) -> Iterator[str]:
    """Yields a note for each line of options that has a pasted character outside its quotes and its comment."""
    for number, line in enumerate(lines, 1):
        if line.isascii() or not (directive := _DIRECTIVE.match(typed := pasted.as_typed(line))):
            continue
        if not typed[directive.end() :].lstrip().startswith(("-", '"', "'")):
            continue
        if not (found := pasted.describe(re.sub(_QUOTED_OR_COMMENT, "", line))):
            continue
        if _DIRECTIVE.match(line):
            yield f"line {number} has {found}"
        elif re.match(r"\s*-+[A-Za-z]", typed[directive.end() :]):  # and is not prose with a dash in it
            yield f"line {number} has no effect, since it has {found}"


def cleaned_text(path: Path) -> bytes | None:
    """Returns the script as plain UTF-8 with Unix line endings, which is all that a shell can read.

    It returns None if the script should run as it is: it is already clean, very large, or holds binary data.
    """
    data = read_start(path, MAX_TEXT + 1)
    cleaned = decode(data).encode("utf-8", "surrogateescape")
    return cleaned if cleaned != data and len(data) <= MAX_TEXT and b"\0" not in cleaned else None


def _as_slurm_reads(lines: Sequence[str], notes: list[str]) -> list[str]:
    """Blanks the header's ``#SBATCH`` lines that are indented or in small letters, which Slurm takes for comments."""
    read = list(lines)
    for index, line in enumerate(_leading_comments(lines)):
        if (found := _DIRECTIVE.match(line)) and found["slurm"] and not lines[index].startswith("#SBATCH"):
            read[index] = ""
            if len(notes) < MOST_NOTES:
                notes.append(f"line {index + 1} has no effect: as in Slurm, #SBATCH must start its line, in capitals")
    return read


def _leading_comments(lines: Sequence[str]) -> list[str]:
    return list(itertools.takewhile(lambda line: line[:1] in ("", "#"), map(str.strip, lines)))


def _interpreter(path: Path, first_line: str, options: Options) -> tuple[str, ...]:
    shebang = first_line[2:].strip() if first_line.startswith("#!") else ""
    if _ANY_PYTHON.fullmatch(shebang) or (path.suffix.lower() == ".py" and (options.python or not shebang)):
        return ()
    return tuple(shebang.split(None, 1)) or ("bash",)  # the kernel, too, passes the rest as one argument


def _read_header(lines: Sequence[str], name: str, notes: list[str]) -> tuple[Options, dict[str, str]]:
    """Returns the options of the ``#SPOOL`` lines, and the flags of the ``#SBATCH`` lines."""
    ours: list[str] = []
    slurm: dict[str, str] = {}
    passed_over: list[int] = []
    for number, line in enumerate(lines, 1):
        if not (directive := _DIRECTIVE.match(line)):
            continue
        text = line[directive.end() :]
        try:
            if not directive["slurm"]:
                ours += _checked(_join_split_values(list(_shell_words(text))))
                continue
            from spooler.model import sbatch_line  # other scripts do not pay for it

            if sbatch_line.is_prose(text):
                passed_over.append(number)
            else:
                slurm.update(sbatch_line.flags_in(_join_split_values(sbatch_line.words_in(text))))
        except SpoolError as error:
            found = pasted.describe(re.sub(r"(?<=\s)#.*", "", line))
            raise SpoolError(f"{name}, line {number}: {error}" + (f"; the line has {found}" if found else "")) from None
    notes += (f"line {number} has no effect: an option starts with --" for number in passed_over[:MOST_NOTES])
    try:
        return parse_flags(ours)[0], slurm
    except SpoolError as error:  # the lines are right one by one, and at odds with each other
        raise SpoolError(f"{name}: {error}") from None


def _shell_words(text: str) -> Iterator[str]:
    """Splits text into words as a shell does. It stops at a comment, which can start only at the start of a word."""
    word: list[str] = []
    position = 0
    while position < len(text) and (word or text[position] != "#"):
        if not (piece := _PIECE.match(text, position)):
            raise SpoolError(
                "nothing follows the last \\" if text[position] == "\\" else f"a {text[position]} is not closed"
            )
        position = piece.end()
        if kind := piece.lastgroup:
            word.append(re.sub(r'\\([\\"])', r"\1", piece[kind]) if kind == "double" else piece[kind])
        if word and (not kind or position == len(text)):
            yield "".join(word)
            word = []


def _join_split_values(words: Sequence[str]) -> list[str]:
    """Repairs ``--mem 8 GB`` and ``--mem = 8G``, which are unambiguous in a header, where no command can follow."""
    groups: list[list[str]] = []
    flag, has_value = "", False
    for word in words:
        if word.startswith("-"):
            flag, has_value = word, bool(word.partition("=")[2])
        elif word == "=" and flag and not has_value:
            continue
        elif has_value and re.match(_TAKES_UNIT, flag):
            groups[-1].append(word)
            continue
        else:
            has_value = True
        groups.append([word])
    return [" ".join(group) for group in groups]


def _checked(words: list[str]) -> list[str]:
    """Returns the words of a ``#SPOOL`` line unchanged, or raises if they are not valid options for a script."""
    line, rest = parse_flags(words)
    if rest:
        word = re.sub("://.*", "://...", rest[0])  # the rest of a URL may be a secret
        raise SpoolError(f"{quote(word)} is not an option; write them as in #SPOOL --cpus 2")
    if line.command:
        raise SpoolError("a script cannot have a command")
    return words
