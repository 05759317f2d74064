"""Defines the typer application, the layout of its help, and the arguments and helpers that commands share."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup

from spooler import __version__
from spooler.cli import completion
from spooler.cli.submit import EXAMPLES, FLAGS, SWITCHES
from spooler.cli.terminal import warn
from spooler.client.spool_client import SpoolClient
from spooler.model.errors import SpoolError, quote
from spooler.model.layout import find_spool
from spooler.model.units import parse_duration

COMMAND_GROUPS = {
    "Run jobs": ("app", "interactive", "workflow"),
    "Look at jobs": ("inspection", "watching"),
    "See the server": ("usage",),
    "Change jobs": ("actions",),
    "Run the spool": ("admin",),
}
"""The headings of ``spoolctl --help``, each with the modules whose commands stand under it."""

_EXAMPLES = """\
spoolctl submit --name train --mem 1G --time 2h -- python train.py
spoolctl status          # the queue
spoolctl logs -f train   # follow the job's output until it ends
spoolctl submit --help   # a command's own options and examples"""


def _write_examples(examples: str | None, formatter: Any) -> None:
    """Writes the examples line by line, since typer would wrap them as it does a paragraph."""
    if examples:
        with formatter.section("Examples"):
            formatter.write("".join(f"  {line}\n" for line in examples.split("\n")))


def _metavar(argument: TyperArgument) -> str:
    return argument.metavar or str(argument.name).upper()


class Command(TyperCommand):
    """A command whose help ends with examples, which it keeps in typer's ``epilog``.

    It shows each argument by its metavar alone, where typer would write ``{JOB...}...`` and ``JOB... <list[str]>``.
    """

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(_metavar(each) for each in self.params if isinstance(each, TyperArgument))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        params = self.get_params(ctx)
        arguments = [(_metavar(each), each.help or "") for each in params if isinstance(each, TyperArgument)]
        options = [each.get_help_record(ctx) for each in params if not isinstance(each, TyperArgument)]
        for heading, rows in (("Arguments", arguments), ("Options", list(filter(None, options)))):
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(self.epilog, formatter)


class _Spoolctl(TyperGroup):
    """The top-level command, whose help lists the others in groups.

    typer can group commands only in its rich help, which is off because rich is slow to import.
    """

    def list_commands(self, ctx: Any) -> list[str]:
        return [name for modules in COMMAND_GROUPS.values() for name in self._defined_in(modules)]

    def _defined_in(self, modules: Sequence[str]) -> list[str]:
        return [name for name, each in self.commands.items() if each.callback.__module__.rpartition(".")[2] in modules]

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Shows the whole first paragraph of each command's help, where typer would cut it to one line."""
        width = max(map(len, self.commands))
        for heading, modules in COMMAND_GROUPS.items():
            names = self._defined_in(modules)
            rows = [(name.ljust(width), (self.commands[name].help or "").partition("\n\n")[0]) for name in names]
            with formatter.section(heading):
                formatter.write_dl(rows)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(_EXAMPLES, formatter)


app = typer.Typer(
    cls=_Spoolctl,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)

Job = Annotated[
    str,
    typer.Argument(
        metavar="JOB", help="An id, a name or a ticket; add .TASK for a task.", autocompletion=completion.jobs
    ),
]
Jobs = Annotated[
    list[str], typer.Argument(metavar="JOB...", help="Ids, names or tickets.", autocompletion=completion.jobs)
]
SomeJobs = Annotated[
    list[str] | None, typer.Argument(metavar="[JOB]...", help="Ids, names or tickets.", autocompletion=completion.jobs)
]


def command(
    *examples: str, name: str | None = None, cls: type[Command] = Command
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a function as a command. Its docstring is its help, which ends with these example command lines."""
    return app.command(name, cls=cls, epilog="\n".join(examples))


def client_of(context: typer.Context) -> SpoolClient:
    """Returns a client for the spool that the command line chose."""
    return SpoolClient(find_spool(context.obj), warn)


def duration(flag: str, text: str, needs_unit: bool = False) -> float:
    """Parses a flag's value into seconds, and names the flag if it is wrong."""
    try:
        return parse_duration(text, needs_unit)
    except ValueError as error:
        raise SpoolError(f"{flag} {quote(text)} {error}") from None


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


@command(*EXAMPLES)
def submit(**_: object) -> None:
    """Queue a command or a script, and print the job's id."""
    raise SpoolError("write spoolctl submit [OPTIONS] -- COMMAND")  # this is only for the help; main() runs submit


submit.__signature__ = inspect.Signature(  # type: ignore[attr-defined]  # so that the shell can complete its flags
    [
        inspect.Parameter(flag[2:].replace("-", "_"), inspect.Parameter.KEYWORD_ONLY, default="", annotation=str)
        for flag in ((*SWITCHES, *FLAGS) if "_SPOOLCTL_COMPLETE" in os.environ else ())
    ]
)
