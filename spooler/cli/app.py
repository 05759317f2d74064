"""The typer application that the commands hang on."""

import inspect
import os
from collections.abc import Sequence
from typing import Annotated

import typer

from spooler import __version__
from spooler.cli import completion
from spooler.cli.submit import FLAGS
from spooler.cli.terminal import warn
from spooler.client.spool_client import SpoolClient
from spooler.model.errors import SpoolError, quote, suggest
from spooler.model.layout import find_spool
from spooler.model.units import parse_duration

app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)

Job = Annotated[
    str, typer.Argument(metavar="JOB", help="An id, ID.TASK, a name or a ticket.", autocompletion=completion.jobs)
]
Jobs = Annotated[
    list[str], typer.Argument(metavar="JOB...", help="Ids, names or tickets.", autocompletion=completion.jobs)
]
SomeJobs = Annotated[
    list[str] | None, typer.Argument(metavar="[JOB]...", help="Ids, names or tickets.", autocompletion=completion.jobs)
]


def client_of(context: typer.Context) -> SpoolClient:
    return SpoolClient(find_spool(context.obj), warn)


def duration(flag: str, text: str, needs_unit: bool = False) -> float:
    try:
        return parse_duration(text, needs_unit)
    except ValueError as error:
        raise SpoolError(f"{flag} {quote(text)} {error}") from None


def states_in(given: list[str] | None, known: Sequence[str]) -> list[str]:
    states = [word.strip().lower() for words in given or () for word in words.split(",")]
    if unknown := [word for word in states if word not in known]:
        raise SpoolError(f"--state cannot be {quote(unknown[0])}; {suggest(unknown[0], known)}")
    return states


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"spoolctl {__version__}")
        raise typer.Exit


@app.callback()
def spoolctl(
    spool: Annotated[
        str | None, typer.Option(metavar="DIR", help="The spool, if not $SPOOL_DIR or the default.")
    ] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """A batch queue for one Linux server."""


@app.command()
def submit(**_: object) -> None:
    """Queue a command or a script, and print the job's id."""
    raise SpoolError("write spoolctl submit [OPTIONS] -- COMMAND")  # here for the help's sake: main() runs the real one


submit.__signature__ = inspect.Signature(  # type: ignore[attr-defined]  # so that the shell can complete its flags
    [
        inspect.Parameter(flag[2:].replace("-", "_"), inspect.Parameter.KEYWORD_ONLY, default="", annotation=str)
        for flag in (FLAGS if "_SPOOLCTL_COMPLETE" in os.environ else ())
    ]
)
