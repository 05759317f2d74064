"""Checks a script that is submitted as such, beyond what its own notes say."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from spooler.client.preflight.surroundings import Surroundings
from spooler.client.preflight.wording import submit_line
from spooler.model.options import Options
from spooler.model.script import Script


class CopiedScript(NamedTuple):
    """A script that is submitted as such, so that the job runs a copy."""

    header: Script
    path: str | None
    """The original, as the user named it. A script from stdin has none."""
    arguments: Sequence[str]


def script_warnings(job: Surroundings, given: Options, script: CopiedScript, spool: str | None) -> Iterator[str]:
    """Yields what the script's notes cannot say, since it depends on the submitter's PATH and on the original file."""
    header = script.header
    if problem := job.interpreter_problem(header.interpreter):
        yield f"the #! line of {script.path or 'the script'} will fail: {problem}"
    if header.looks_beside_itself and script.path and not job.options.snapshot:
        interpreter = [word for part in header.interpreter for word in part.split()] or [job.python_name()]
        command = [*interpreter, job.path_from_cwd(script.path), *script.arguments]
        line = submit_line(header.options, ["--", *command], spool, given.env)
        loss = " (it then gets no SLURM_ variables)" if header.is_for_slurm else ""
        yield f"to run {script.path} in place{loss}, write {line}"
