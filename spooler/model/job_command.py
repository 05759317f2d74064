"""What a job runs, before a task's placeholders are filled in, and whether its options make a sweep of that."""

from collections.abc import Sequence
from typing import NamedTuple

from spooler.model import directory
from spooler.model.errors import SpoolError
from spooler.model.options import Options
from spooler.model.placeholders import fill_command, uses
from spooler.model.sweep import BUILT_IN, EACH, Shape, variable_of


class JobCommand(NamedTuple):
    """The parts of a job in which placeholders can stand. With no script and no ``command``, it is a function."""

    options: Options
    script: tuple[str, ...]
    """A script's name, and its arguments."""
    cwd_pattern: str

    def uses(self, words: Sequence[str], name: str) -> bool:
        """Whether the input ``name`` has a placeholder in these words of the command, in ``env`` or in ``cwd``."""
        return uses([*words, *self.options.env.values()], name) or directory.is_in(self.cwd_pattern, name)

    def words(self) -> list[str]:
        """The command as it is run, or a script's arguments."""
        command = self.script[1:] if self.script else self.options.command or ()
        words = ["bash", "-c", command] if isinstance(command, str) else list(command)
        if self.options.each and not self.uses(words, EACH):  # as xargs does
            return [*words[:-1], f"{command.rstrip()} {{}}"] if isinstance(command, str) else [*words, "{}"]
        return words

    def checked_shape(self, lines: int, is_function: bool) -> tuple[Shape | None, list[str]]:
        """Returns the job's tasks, if it is a sweep, and its notes. Raises if the options do not suit the command.

        ``lines`` is the length of the ``each`` list.
        """
        options = self.options
        if name := options.inapplicable(is_function):
            way_out = "commands and scripts; use spool.sweep" if is_function else "Python functions, not commands"
            raise SpoolError(f"{name} is for {way_out}")
        if options.has_auto_chunks and options.dask:
            raise SpoolError('chunksize = "auto" needs its tasks on this machine; with dask, give a number')
        if not options.is_sweep:
            return None, self._notes_on_cwd()
        shape, words = Shape.of(options.array, options.param, lines), self.words()
        if options.each and not self.uses(words, EACH):
            raise SpoolError("a task's line cannot be added to the end of this command; write {} where it goes")
        fill_command(words, dict.fromkeys((*BUILT_IN, *options.param, *[EACH] * bool(lines)), ""))  # may refuse it
        notes = [
            f"{{{name}}} is not in the command; a task has it as ${variable_of(name)}"
            for name in options.param
            if not self.uses(words, name) and not self.script
        ]
        return shape, notes + self._notes_on_cwd()

    def _notes_on_cwd(self) -> list[str]:
        options = self.options
        names = (*BUILT_IN, *options.param, *[EACH] * bool(options.each)) if options.is_sweep else ("id",)
        if not self.cwd_pattern or not (unknown := directory.unknown_in(self.cwd_pattern, names)):
            return []
        known = ", ".join("{}" if name == EACH else f"{{{name}}}" for name in names[:10])
        return [f"{unknown[0]} in cwd is not filled in; this job has {known}"]
