"""Looks for a job's directory, interpreter and programs, in the way that the daemon and the launcher will."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from spooler.model.errors import SpoolError
from spooler.model.interpreter import as_submitted, can_run, find_python
from spooler.model.invocation import invocation_of
from spooler.model.options import Options
from spooler.model.sweep import BUILT_IN, EACH, Shape, lines_in
from spooler.model.text import decode, read_start

_MOST_TASKS = 1000
_MOST_LIST = 64 << 10
_UNLESS = "the job will fail unless it is there by its start"


class Surroundings:
    """The directory and the PATH that a job will have, as far as they are known at submit."""

    def __init__(self, own: Options, defaults: Options | None = None) -> None:
        self.own = own
        """The options without the user's defaults, which a suggested command line need not repeat."""
        self.options = options = defaults.overridden_by(own) if defaults else own
        self.has_its_files = not (options.after or options.after_any or options.dask)
        """False if an earlier job may make the files, or they are on another machine."""
        cwd = os.path.abspath(os.path.expanduser(options.cwd or "."))
        self.cwd = cwd if not self.varies(cwd) and _can_enter(cwd) else None
        self._path = os.get_exec_path(options.env if "PATH" in options.env else None)
        self._python = find_python(as_submitted(options.python), cwd, self._path) if options.python else None

    def varies(self, text: str) -> bool:
        """Tells whether the text has a placeholder."""
        return self._fixed_start(text) != text

    def locate(self, path: str) -> str | None:
        """Returns the full path of a file that the job names, or None if that is not known yet."""
        if self.varies(path) or not (self.cwd or os.path.isabs(path)):
            return None
        return os.path.join(self.cwd or "/", path)

    def path_from_cwd(self, path: str) -> str:
        """Returns a path by which the job finds a file that the submitter named."""
        return path if self.cwd == os.getcwd() else os.path.abspath(path)

    def candidates(self, program: str) -> list[str] | None:
        """Returns the paths at which the job will look for a program, or None if they are not all known."""
        if "/" in program:
            return [path] if (path := self.locate(program)) else None
        folders = list(self._path)
        if self.options.python:
            if not self._python:
                return None
            folders.insert(0, os.path.dirname(self._python))
        paths = [self.locate(os.path.join(folder, program)) for folder in folders]
        return [path for path in paths if path] if all(paths) else None

    def find_program(self, program: str) -> str | None:
        return next(filter(can_run, self.candidates(program) or ()), None)

    def python_name(self) -> str:
        """Returns the word that starts the job's Python in a command."""
        if self._python:
            return os.path.basename(self._python)
        return "python" if self.find_program("python") else "python3"

    def program_problem(self, program: str) -> str | None:
        """Says why the job could not start a program, if that is certain."""
        paths = self.candidates(program)
        if not self.has_its_files or paths is None or any(map(can_run, paths)):
            return None
        if file := next(filter(os.path.isfile, paths), None):
            import shlex

            return f"{program} is not executable; run `chmod +x {shlex.quote(os.path.normpath(file))}`"
        if "/" in program:
            return f"{program} is a folder" if os.path.isdir(paths[0]) else f"there is no program {self.shown(program)}"
        if self._python and os.path.isdir(f"{os.path.dirname(self._python)}/../etc/conda/activate.d"):
            return None  # the environment's own scripts may add to PATH
        is_here = os.path.isfile(self.locate(program) or "")
        return f"{program} is not on the job's PATH" + (f"; write ./{program} for the file of that name" * is_here)

    def interpreter_problem(self, shebang: Sequence[str]) -> str | None:
        """Says why a ``#!`` line could not start, given its program and its one argument."""
        words = list(shebang)
        if len(words) == 2 and os.path.basename(words[0]) == "env" and words[1].startswith("-S"):
            words[1:] = words[1][2:].split()
        elif len(words) == 2 and os.path.basename(words[0]) == "env" and " " in words[1] and words[1][0] != "-":
            return f'env takes "{words[1]}" for the name of one program; write env -S {words[1]}'
        return next(filter(None, map(self.program_problem, invocation_of(words).programs)), None)

    def shown(self, path: str) -> str:
        """Returns a path for a message, with the job's directory if that is not the submitter's."""
        return f"{path} in {self.options.cwd}" if self.options.cwd and not os.path.isabs(path) else path

    def warnings(self) -> Iterator[str]:
        """Yields a warning for each of the options ``cwd``, ``python``, ``output`` and ``error`` that will fail."""
        cwd, python = self.options.cwd, self.options.python
        if not self.has_its_files:
            return
        if cwd and not _can_enter(path := os.path.abspath(os.path.expanduser(folder := self._fixed_folder(cwd)))):
            yield (
                f"you may not enter the folder {folder}, so the job will fail"
                if os.path.isdir(path)
                else f"there is no folder {folder}; {_UNLESS}"
            )
        elif cwd and (missing := self._missing_task_folder(cwd)):
            yield f"there is no folder {missing}; its task will fail unless it is there by its start"
        if python and not self._python:
            yield f"--python: there is no interpreter, venv or conda prefix at {python}; {_UNLESS}"
        elif self._python and not can_run(self._python):
            yield f"--python: {self._python} is not executable, so the job will fail"
        for output in filter(None, (self.options.output, self.options.error)):
            if problem := self._output_problem(os.path.expanduser(output)):
                yield f"the job will not be able to write its output to {output}: {problem}"

    def _missing_task_folder(self, cwd: str) -> str | None:
        """Returns the first directory that is not there, of those in which a sweep's first tasks run."""
        if not self.options.is_sweep or not self.varies(cwd):
            return None
        from spooler.model import directory, placeholders

        pattern = directory.pattern_in(cwd, lambda path: os.path.isdir(os.path.expanduser(path)))
        if directory.is_in(pattern, "id") or directory.is_in(pattern, "dir"):  # the spool makes these
            return None
        with contextlib.suppress(OSError, SpoolError):  # the submit reports a list that cannot be read
            for inputs in _first_inputs(self.options):
                folder = cwd.removesuffix(pattern) + placeholders.fill(pattern, inputs)
                if not os.path.isdir(os.path.expanduser(folder)):
                    return folder
        return None

    def _output_problem(self, output: str) -> str | None:
        """The launcher makes missing folders, so what matters is the nearest one that is there."""
        if not (path := self.locate(self._fixed_folder(output))) or output.startswith("{dir}"):
            return None
        if not self.varies(output):
            if os.path.isdir(path) or output.endswith("/"):
                return "that is a folder"
            if os.path.exists(path):
                return None if os.access(path, os.W_OK) else "you may not write to that file"
        while not os.path.exists(path):
            path = os.path.dirname(path)
        if not os.path.isdir(path):
            return f"{path} is not a folder"
        may_be_there = self.varies(os.path.dirname(output))  # each task may have a folder of its own already
        return None if may_be_there or os.access(path, os.W_OK | os.X_OK) else f"you may not write in {path}"

    def _fixed_folder(self, path: str) -> str:
        """Returns the path itself, or if it has a placeholder, the last folder before that."""
        return os.path.dirname(self._fixed_start(path)) if self.varies(path) else path

    def _fixed_start(self, text: str) -> str:
        if "{" not in text:
            return text
        from spooler.model.placeholders import before_placeholder

        options = self.options
        names = [*BUILT_IN, *options.param, *[EACH] * bool(options.each)] if options.is_sweep else ["id"]
        return before_placeholder(text, names)


def _first_inputs(options: Options) -> Iterator[dict[str, str]]:
    """Yields the values of the placeholders for each of a sweep's first tasks."""
    lines: list[str] = []
    if options.each:
        text = decode(start := read_start(os.path.expanduser(options.each), _MOST_LIST))
        whole_lines = text.rpartition("\n")[0] if len(start) == _MOST_LIST else text
        lines = lines_in(whole_lines.encode(errors="surrogateescape"), options.each)
    shape = Shape.of(options.array, options.param, len(lines))
    for number in shape.numbers[:_MOST_TASKS]:
        line, values = shape.values(number)
        yield {"task": str(number), **values, **({EACH: lines[line]} if lines else {})}


def _can_enter(path: str) -> bool:
    return os.path.isdir(path) and os.access(path, os.X_OK)
