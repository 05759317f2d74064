"""Says at submit what is going to go wrong with a command or a script. ``warnings_for`` is the entry point.

These are only warnings: the job is submitted as it was given, and its files may yet appear. A false alarm teaches
people to ignore the true ones, so a check that cannot be sure says nothing. Every submit comes through here, so what
only a faulty one needs is imported where it is used.
"""

import contextlib
from typing import TYPE_CHECKING

from spooler.client.preflight.command import CommandCheck
from spooler.client.preflight.surroundings import Surroundings
from spooler.model.errors import SpoolError
from spooler.model.options import Options
from spooler.model.text import printable

if TYPE_CHECKING:
    from spooler.client.preflight.script import CopiedScript


def warnings_for(
    options: Options,
    script: "CopiedScript | None" = None,
    spool: str | None = None,
    defaults: Options | None = None,
    is_interactive: bool = False,
) -> list[str]:
    """Returns the warnings for a job that runs ``script``, or else ``options.command``.

    ``options`` are as the user gave them, without the ``defaults`` that the job gets as well.
    ``spool`` is what a suggested command line needs after ``--spool``.
    """
    found: list[str] = []
    with contextlib.suppress(OSError, SpoolError):  # a file that cannot be examined must not stop the submit
        job = Surroundings(script.header.options if script else options, defaults)
        found += job.warnings()
        if script:
            from spooler.client.preflight.script import script_warnings

            found += script_warnings(job, options, script, spool)
        else:
            found += CommandCheck(job, spool, is_interactive).warnings()
        if job.options.is_sweep:
            from spooler.client.preflight.hydra import hydra_warnings

            words = script.arguments if script else job.options.command or ()
            found += hydra_warnings(job, words if isinstance(words, str) else " ".join(words), script and script.path)
    return list(dict.fromkeys(map(printable, found)))
