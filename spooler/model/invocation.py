"""Works out from a command's words which programs it starts, and which script it runs.

It looks at no file, and where it does not know a program's flags it claims nothing. Every submit imports it, so it
uses no regular expression.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_SUFFIX_OF_INTERPRETER = {"Rscript": ".r", "julia": ".jl", "perl": ".pl", "node": ".js", "ruby": ".rb"}
_STDIN = ("-", "/dev/stdin", "/dev/fd/0")
# Programs that run the rest of their arguments: the flags that take a value, and how many operands come first.
_WRAPPERS = {
    "env": (("-u", "--unset"), 0),
    "nice": (("-n", "--adjustment"), 0),
    "nohup": ((), 0),
    "stdbuf": (("-i", "-o", "-e", "--input", "--output", "--error"), 0),
    "time": (("-f", "-o", "--format", "--output"), 0),
    "timeout": (("-s", "-k", "--signal", "--kill-after"), 1),
}
# These run a script too, but have too many flags to be sure which word it is.
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "mpirun", "mpiexec", "srun", "taskset", "numactl", "xvfb-run")
_LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "cProfile", "mpi4py")
_ENVIRONMENT_RUNNERS = ("uv", "poetry", "pixi", "pipenv", "conda", "mamba", "micromamba")  # with "run"
_SHELL_OPERATORS = ";&|<>()\n"


class Invocation(NamedTuple):
    """What a command is known to run."""

    programs: tuple[str, ...] = ()
    """The programs that must be found with the job's own PATH: any wrappers, and then what they start."""
    script: int | None = None
    """The index of the word that names an interpreter's script."""
    interpreter: str = ""
    """The name of the program that reads the script. It is empty if ``script`` is only a guess."""
    reads_stdin: bool = False
    """Whether the interpreter was given no script, and so reads one from its standard input."""
    arguments: tuple[str, ...] = ()
    """The arguments for a script on standard input."""
    line: str | None = None
    """The code that follows a shell's ``-c``."""


def is_python(program: str) -> bool:
    return os.path.basename(program).rstrip("0123456789.") in ("python", "pypy")


def is_shell(program: str) -> bool:
    return os.path.basename(program) in _SHELLS


def is_assignment(word: str) -> bool:
    name, equals, _ = word.partition("=")
    return bool(equals) and name.isascii() and name.isidentifier()


def invocation_of(words: Sequence[str]) -> Invocation:
    programs: list[str] = []
    start: int | None = 0
    while start is not None and start < len(words):
        programs.append(words[start])
        if os.path.basename(words[start]) not in _WRAPPERS:
            return _after_program(words, start)._replace(programs=tuple(programs))
        start = _after_wrapper(words, start)
    return Invocation(tuple(programs))


def first_command(line: str) -> tuple[list[str], bool]:
    """Returns the words of a shell line's first command, and whether they are the whole line.

    Later commands may depend on what the first one did. The words stop before one that the shell would expand, which
    is stood in for by ``$``. There are none if the line cannot be split, or allows for the command's failure.
    """
    import shlex

    lexer = shlex.shlex(line.strip(), posix=True, punctuation_chars=_SHELL_OPERATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    words: list[str] = []
    try:
        for word in lexer if "||" not in line and "\\\n" not in line else ():
            if word.startswith("("):  # a subshell, an array, or the definition of a function
                return [], False
            if word and word[0] in f"{_SHELL_OPERATORS}#":
                return (words[:-1] if words and words[-1].isdigit() else words), False  # the 2 of 2>
            if any(character in word for character in "$`*?[~") or ("{" in word and ("," in word or ".." in word)):
                return [*words, "$"], False
            words.append(word)
    except ValueError:
        return [], False
    return words, True


def _after_wrapper(words: Sequence[str], start: int) -> int | None:
    """Returns the index of the program that a wrapper starts, or None if it may change how that is found."""
    name, index = os.path.basename(words[start]), start + 1
    valued, operands = _WRAPPERS[name]
    while index < len(words) and (words[index].startswith("-") or (name == "env" and "=" in words[index])):
        if name == "env" and words[index] not in (*valued, "--") and words[index].startswith(("-", "PATH=")):
            return None
        index += 2 if words[index] in valued else 1
    return index + operands


def _after_program(words: Sequence[str], start: int) -> Invocation:
    name = os.path.basename(words[start])
    if is_shell(name):
        return _after_shell(words, start)
    if is_python(name):
        return _after_python(words, start)
    following = words[start + 1] if start + 1 < len(words) else "-"
    if suffix := _SUFFIX_OF_INTERPRETER.get(name):
        is_known = following in _STDIN or (following.lower().endswith(suffix) and not following.startswith("-"))
        return _script_at(words, start + 1, name) if is_known else Invocation()
    if name in _LAUNCHERS or (name in _ENVIRONMENT_RUNNERS and following == "run"):
        return _guess(words, start + 1)
    return Invocation()


def _after_shell(words: Sequence[str], start: int) -> Invocation:
    name, index, letters = os.path.basename(words[start]), start + 1, ""
    while index < len(words) and (flag := words[index]).startswith(("-", "+")):
        index += 1
        if flag in ("-", "--"):
            break
        if not flag.startswith("--"):
            letters += flag[1:] if flag[0] == "-" else ""
            index += flag[-1] in "oO"
        elif flag == "--login":
            letters += "l"
        elif flag not in ("--posix", "--norc", "--noprofile", "--verbose"):
            return Invocation()
    if "n" in letters:  # only checks the syntax
        return Invocation()
    if "c" in letters:
        reads_profile = "l" in letters or "i" in letters
        return Invocation(line=words[index] if index < len(words) and name == "bash" and not reads_profile else None)
    if "s" in letters:
        return Invocation(interpreter=name, reads_stdin=True, arguments=tuple(words[index:]))
    return _script_at(words, index, name)


def _after_python(words: Sequence[str], start: int) -> Invocation:
    index = start + 1
    while index < len(words) and (flag := words[index]).startswith("-") and flag != "-":
        index += 1
        rest = flag[1:].lstrip("bBdEiIOPqRsSuvx")  # the flags that take no value
        if rest == "m" and index < len(words) and words[index] in _LAUNCHER_MODULES:
            return _guess(words, index)
        if rest in ("W", "X"):
            index += 1
        elif rest and rest[0] not in "WX":
            return Invocation()
    return _script_at(words, index, os.path.basename(words[start]))


def _script_at(words: Sequence[str], index: int, interpreter: str) -> Invocation:
    if index >= len(words) or words[index] in _STDIN:
        return Invocation(interpreter=interpreter, reads_stdin=True, arguments=tuple(words[index + 1 :]))
    return Invocation(script=index, interpreter=interpreter)


def _guess(words: Sequence[str], start: int) -> Invocation:
    """Takes the first word that is named like a script for the one that a launcher runs."""
    for index in range(start, len(words)):
        if words[index] in ("-m", "pytest", "ruff", "mypy", "black", "shellcheck"):  # what follows is only their input
            break
        if words[index].endswith((".py", ".sh", ".sbatch", ".slurm")) and not words[index].startswith("-"):
            return Invocation(script=index)
    return Invocation()
