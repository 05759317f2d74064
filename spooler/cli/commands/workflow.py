"""The command ``spoolctl workflow``. It imports the code that runs a workflow only when it is called."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from spooler.cli.app import Command, client_of, command
from spooler.client.spool_client import SpoolClient
from spooler.model.backports import StrEnum
from spooler.model.errors import SpoolError, quote


class Scheduler(StrEnum):
    """Where a workflow's steps run: as jobs, or in this process."""

    SPOOL = "spool"
    INLINE = "inline"


class _WorkflowCommand(Command):
    """A command that accepts ``-a NAME VALUE``, a repeated option with two values, which typer lacks."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Rewrites each ``-a NAME VALUE`` as ``-a NAME -a VALUE`` before typer parses the arguments."""
        words, rest = [], list(args)
        while rest and rest[0] != "--":
            if (word := rest.pop(0)) not in ("-a", "--arg"):
                if word.startswith(("-a", "--arg=")):
                    raise SpoolError(f"{quote(word)} is not a name and a value; write -a NAME VALUE")
                words.append(word)
            elif len(rest) < 2 or "=" in rest[0]:
                raise SpoolError(f"{word} needs a name and a value; write -a NAME VALUE")
            else:
                words += [word, rest.pop(0), word, rest.pop(0)]
        return super().parse_args(ctx, words + rest)


@command(
    "spoolctl workflow flow.py -a n 10",
    "spoolctl workflow flow.py -a n 10 -o result.pkl --detach",
    cls=_WorkflowCommand,
)
def workflow(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A Python file that defines WORKFLOW.")],
    inputs: Annotated[
        Path | None, typer.Option("--inputs", "-i", metavar="INPUTS_FILE", help="A Python file that defines INPUTS.")
    ] = None,
    arg: Annotated[
        list[str] | None,
        typer.Option("--arg", "-a", metavar="NAME VALUE", help="An input: a Python literal, or text; may be repeated."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT", help="Pickle the result to this file.")
    ] = None,
    scheduler: Annotated[Scheduler, typer.Option(help="inline runs the steps in this process.")] = Scheduler.SPOOL,
    debug: Annotated[bool, typer.Option("--debug", help="Show each step, and tracebacks.")] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Make the run itself a job, and print its id.")] = False,
) -> int:
    """Run a workflow file, whose steps are jobs, and print its result."""
    from spooler.cli.views.workflow_report import run_workflow
    from spooler.integrations.workflow import files

    client, is_inline = client_of(context), scheduler is Scheduler.INLINE
    given = dict(zip((arg or [])[::2], (arg or [])[1::2], strict=True))
    for path in filter(None, (file, inputs)):
        if not path.is_fifo():
            path.open("rb").close()
    output = output and files.writable(output)
    if not detach:
        os.environ["SPOOL_DIR"] = str(client.layout.root)
        return run_workflow(file, inputs, given, output, is_inline, debug)
    words = [f"--scheduler={scheduler}"]
    if debug:
        words.append("--debug")
    words += [f"{flag}={path}" for flag, path in (("--inputs", inputs), ("--output", output)) if path]
    words += [word for name, text in given.items() for word in ("-a", name, text)]
    return _detach(client, file, words, cpus=int(is_inline))


def _detach(client: SpoolClient, file: Path, words: list[str], cpus: int) -> int:
    """Submits the workflow's run as a job, and prints its id."""
    from spooler.client.defaults import with_defaults
    from spooler.client.drops.write import drop_command
    from spooler.model.options import OPTIONS, parse_options

    line = [sys.executable, os.path.abspath(sys.argv[0]), "workflow", *words, "--", str(file)]
    options = parse_options({"command": line, "name": file.name, "cpus": cpus})
    # It only waits for its steps, so the defaults for a job's work are not for it.
    options = with_defaults(options, client, passed_over=OPTIONS.keys() - {"notify", "notify_on", "on_end"})
    status = client.submitted(drop_command(client.layout, options))
    print(status.id or status.drop)
    return 0
