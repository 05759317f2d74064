"""Checks a command: its form, the programs that it starts, and the script that it runs in place."""

import os
from collections.abc import Iterator, Sequence

from spooler.client.preflight.surroundings import Surroundings
from spooler.client.preflight.wording import submit_line
from spooler.model.containers import container_warnings
from spooler.model.invocation import Invocation, first_command, invocation_of, is_assignment, is_python, is_shell
from spooler.model.options import Options
from spooler.model.sweep import EACH
from spooler.model.text import decode, read_start

_CARDS = "CUDA_VISIBLE_DEVICES"
_MOST_READ = 256 << 10
_KNOWN_TO_BASH = (
    "! . : [ [[ { alias bind break builtin caller case cd command compgen complete continue coproc declare dirs disown "
    "echo enable eval exec exit export false for function getopts hash help history if jobs kill let local logout "
    "mapfile popd printf pushd pwd read readarray readonly return select set shift shopt source suspend test time "
    "times trap true type typeset ulimit umask unalias unset until wait while "
    "conda mamba micromamba ml module"  # functions of a login shell
)


class CommandCheck:
    """Finds the warnings for the ``command`` option of one job."""

    def __init__(self, job: Surroundings, spool: str | None, is_interactive: bool) -> None:
        self._is_interactive = is_interactive
        self._job, self._options, self._spool = job, job.own, spool

    def warnings(self) -> Iterator[str]:
        command = self._options.command
        yield from container_warnings(_as_shell_code(command or ""), "the command")
        if isinstance(command, str):
            yield from self._about_line(command)
        elif command and (mistake := self._mistaken_form(command)):
            yield mistake
        elif command:
            yield from self._about_words(command, is_whole=True)

    def _line(self, rest: Sequence[str], options: Options | None = None) -> str:
        command = "run" if self._is_interactive else "submit"
        return submit_line(
            options or self._options._replace(command=None), rest, self._spool, self._options.env, command
        )

    def _mistaken_form(self, words: Sequence[str]) -> str | None:
        """Returns the warning for words that only a shell would understand."""
        job, first = self._job, words[0]
        if job.find_program(first) or os.path.exists(job.locate(first) or ""):
            return None
        import shlex

        start = (first.split() or [first])[0]
        is_line = start != first or any(character in first for character in "|;><")
        if is_assignment(first) and (len(words) > 1 or not is_line):
            return self._leading_assignments(words)
        if is_line and ("/" not in start or job.find_program(start) or os.path.isfile(job.locate(start) or "")):
            line = self._line(["--command", " ".join([first, *map(shlex.quote, words[1:])])])
            return f"the job will fail, since no program is called {shlex.quote(first)}; for a shell line, write {line}"
        if first in _KNOWN_TO_BASH.split() and job.program_problem(first):
            line = self._line(["--command", shlex.join(words)])
            return f"the job will fail, since there is no program {first}; if your shell knows it, write {line}"
        return None

    def _leading_assignments(self, words: Sequence[str]) -> str:
        count = next((index for index, word in enumerate(words) if not is_assignment(word)), len(words))
        env = dict(word.split("=", 1) for word in words[:count])
        options = self._options._replace(command=None)
        if (cards := env.pop(_CARDS, "")) not in ("", "-1"):
            options = options._replace(gpus=options.gpus or cards.count(",") + 1)
        flags = [word for name, value in env.items() for word in ("--env", f"{name}={value}")]
        line = self._line([*flags, "--", *(words[count:] or ["COMMAND"])], options)
        return f"the job will fail, since {words[0].partition('=')[0]}=... is taken for the program; write {line}"

    def _about_line(self, line: str) -> Iterator[str]:
        if _CARDS in line:
            from spooler.model import script_body

            if script_body.line_that_sets_cards(line, is_python=False):
                yield script_body.note_on_cards("the command")
        words, is_whole = first_command(line)
        while words and (words[0] in ("exec", "time") or (is_assignment(words[0]) and words[0][:5] != "PATH=")):
            del words[0]
        if not words or is_assignment(words[0]) or words[0].startswith("-") or words[0] in _KNOWN_TO_BASH.split():
            return
        environment = {**os.environ, **self._job.options.env}
        may_be_function = "BASH_ENV" in environment or f"BASH_FUNC_{words[0]}%%" in environment
        if not may_be_function or self._job.find_program(words[0]):
            yield from self._about_words(words, is_whole)

    def _about_words(self, words: Sequence[str], is_whole: bool) -> Iterator[str]:
        """``is_whole`` is False if a shell line goes on after these words, and so may add arguments or input."""
        job, invocation = self._job, invocation_of(words)
        if "$" in invocation.programs:
            return
        yield from self._about_arguments(words, invocation)
        if problem := next(filter(None, map(job.program_problem, invocation.programs)), None):
            yield f"the job will fail: {problem}"
        if invocation.line:
            yield from self._about_line(invocation.line)
        elif invocation.reads_stdin:
            if is_whole and not self._is_interactive and not self._gets_its_script_from_each(words, invocation):
                yield self._no_script(invocation)
        elif invocation.script is not None:
            yield from self._about_script(words, invocation.script, invocation.interpreter)
        if path := job.find_program(program := invocation.programs[-1]) or ("/" in program and job.locate(program)):
            yield from self._about_program(path, words, words.index(program))

    def _about_arguments(self, words: Sequence[str], invocation: Invocation) -> Iterator[str]:
        if any(os.path.basename(program) == "env" for program in invocation.programs):
            given = words[: words.index(invocation.programs[-1])]
            if any(word.startswith(f"{_CARDS}=") and word.partition("=")[2] not in ("", "-1") for word in given):
                from spooler.model.script_body import note_on_cards

                yield note_on_cards("the command")
        for word in words if tuple(words) == self._options.command else ():
            path = word.rpartition("=")[2]
            folder, _, number = path.rpartition("/")
            if folder in ("/dev/fd", "/proc/self/fd") and number not in ("0", "1", "2") and os.path.exists(path):
                yield f"{path}, as from <(...), is open only during this submit; give the job a file, or use --command"
        for word in words:
            if not word.isascii():
                from spooler.model import pasted

                if word[0] in pasted.DASHES and pasted.as_typed(word).lstrip("-")[:1].isalpha():
                    yield f"the argument {word.partition('=')[0]} starts with {pasted.describe(word[0])}"

    def _gets_its_script_from_each(self, words: Sequence[str], invocation: Invocation) -> bool:
        """Tells whether a task's line, added to the end of the command, will be the interpreter's script."""
        if not self._options.each:
            return False
        from spooler.model.placeholders import uses

        is_added = not uses([*words, *self._options.env.values()], EACH)
        return is_added and not invocation_of([*words, "{}"]).reads_stdin

    def _no_script(self, invocation: Invocation) -> str:
        name = invocation.interpreter
        shebang = "" if name in ("sh", "bash") else f"start it with #!/usr/bin/env {name} and "
        line = self._line(["-", *invocation.arguments])
        return (
            f"{name} will run nothing, since a job's stdin is empty; to submit a script on stdin, {shebang}write {line}"
        )

    def _about_script(self, words: Sequence[str], index: int, interpreter: str) -> Iterator[str]:
        """Checks the script that ``words[index]`` names. With no ``interpreter``, that word may be something else."""
        job, name = self._job, words[index]
        if name == "$" or not (path := job.locate(name)):
            return
        if is_shell(interpreter) and not os.path.exists(path):  # a shell also looks along PATH
            path = next(filter(os.path.isfile, job.candidates(name) or ()), path)
        if os.path.isfile(path) and os.access(path, os.R_OK):
            data = read_start(path, _MOST_READ)
            if is_shell(interpreter) and data.partition(b"\n")[0].endswith(b"\r"):
                yield _windows_line_endings(name)
            is_for_python = is_python(interpreter) if interpreter else name.endswith(".py")
            yield from self._about_content(path, data, is_for_python, words, index)
        elif interpreter and job.has_its_files and not os.path.exists(path):
            yield f"there is no script {job.shown(name)}; the job will fail unless it is there by its start"

    def _about_program(self, path: str, words: Sequence[str], index: int) -> Iterator[str]:
        """Checks a program that is itself a script."""
        name = words[index]
        if not os.path.isfile(path) or not os.access(path, os.R_OK) or read_start(path, 4) == b"\x7fELF":
            return
        data = read_start(path, _MOST_READ)
        first_line = data.partition(b"\n")[0]
        shebang = os.fsdecode(first_line[2:]).strip().split(None, 1) if first_line.startswith(b"#!") else []
        if shebang and first_line.endswith(b"\r"):
            yield _windows_line_endings(name)
        elif problem := self._job.interpreter_problem(shebang):
            yield f"the #! line of {name} will fail: {problem}"
        yield from self._about_content(path, data, b"python" in first_line, words, index)

    def _about_content(
        self, path: str, data: bytes, is_for_python: bool, words: Sequence[str], index: int
    ) -> Iterator[str]:
        if b"#SPOOL" in (upper := data.upper().replace(b"# SPOOL", b"#SPOOL")) or b"#SBATCH" in upper:
            from spooler.client.preflight.header import header_warning

            if warning := header_warning(self._job, path, words, index, self._spool):
                yield warning
        is_installed = "/" not in words[index] and path != self._job.locate(words[index])  # not the user's to edit
        if not is_for_python and not is_installed:
            yield from container_warnings(data.decode(errors="replace"), words[index])
        if _CARDS.encode() in data and not is_installed:
            from spooler.model import script_body

            if number := script_body.line_that_sets_cards(decode(data), is_for_python):
                yield script_body.note_on_cards(f"line {number} of {words[index]}")


def _as_shell_code(command: str | Sequence[str]) -> str:
    """Returns a command as a shell line, as far as that shows which programs it starts."""
    if isinstance(command, str):
        return command
    if is_shell(command[0]):  # any of its arguments may be a line
        return "\n".join(command[1:])
    return " ".join(word if word.split() == [word] and word[0] != "#" else "WORD" for word in command)


def _windows_line_endings(name: str) -> str:
    return f"{name} has Windows line endings, which a shell cannot read; convert it, or submit the script itself"
