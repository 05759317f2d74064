"""Says at submit what is going to go wrong with a command or a script. ``warnings_for`` is the entry point.

These are only warnings: the job is submitted as it was given, and its files may yet appear. A false alarm teaches
people to ignore the true ones, so a check that cannot be sure says nothing. Every submit comes through here, so what
only a faulty one needs is imported where it is used.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from spooler.client.preflight.command import CommandCheck
from spooler.client.preflight.surroundings import Surroundings
from spooler.client.preflight.wording import submit_line
from spooler.model.errors import SpoolError
from spooler.model.options import Options
from spooler.model.text import printable

if TYPE_CHECKING:
    from spooler.model.script import Script


class CopiedScript(NamedTuple):
    """A script that is submitted as such, so that the job runs a copy."""

    header: "Script"
    path: str | None
    """The original, as the user named it. A script from stdin has none."""
    arguments: Sequence[str]


def warnings_for(options: Options, script: CopiedScript | None = None, spool: str | None = None) -> list[str]:
    """Returns the warnings for a job that runs ``script``, or else ``options.command``.

    ``options`` are as the user gave them. ``spool`` is what a suggested command line needs after ``--spool``.
    """
    found: list[str] = []
    with contextlib.suppress(OSError, SpoolError):  # a file that cannot be examined must not stop the submit
        job = Surroundings(script.header.options if script else options)
        found += job.warnings()
        found += _about_script(job, options, script, spool) if script else CommandCheck(job, spool).warnings()
    return list(dict.fromkeys(map(printable, found)))


def _about_script(job: Surroundings, given: Options, script: CopiedScript, spool: str | None) -> Iterator[str]:
    """Yields what the script's notes cannot say, since it depends on the submitter's PATH and on the original file."""
    header = script.header
    if problem := job.interpreter_problem(header.interpreter):
        yield f"the #! line of {script.path or 'the script'} will fail: {problem}"
    if header.looks_beside_itself and script.path:
        interpreter = [word for part in header.interpreter for word in part.split()] or [job.python_name()]
        command = [*interpreter, job.path_from_cwd(script.path), *script.arguments]
        line = submit_line(header.options, ["--", *command], spool, given.env)
        loss = " (it then gets no SLURM_ variables)" if header.is_for_slurm else ""
        yield f"to run {script.path} in place{loss}, write {line}"
