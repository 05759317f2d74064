"""The commands that connect the user to a job: run, attach and exec. They import the rest only when called."""

import contextlib
import os
import shlex
import shutil
from typing import Annotated, Any

import typer

from spooler.cli import completion
from spooler.cli.app import Command, Job, client_of, command
from spooler.cli.submit import FLAGS, read_flags
from spooler.cli.views import plain
from spooler.client.spool_client import SpoolClient
from spooler.model import interactive
from spooler.model.errors import SpoolError
from spooler.model.flags import flag_of
from spooler.model.options import Options, parse_options
from spooler.model.selector import Selector
from spooler.model.status import Status

_WORDS = "spooler.words"


class _Run(Command):
    """Leaves its arguments to the parser of ``submit``, and lists in its help the flags that an interactive job has."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[_WORDS] = list(args)
        return super().parse_args(ctx, args[:1] if args[:1] in (["-h"], ["--help"]) else [])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", "[-- COMMAND [ARGUMENT]...]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        unfit = set(map(flag_of, interactive.UNFIT_OPTIONS))
        with formatter.section("Options"):
            formatter.write_dl(
                [(f"{flag} {one.metavar}", one.help) for flag, one in FLAGS.items() if flag not in unfit]
            )


class _Exec(Command):
    """Takes all that follows the job as the command, flags included."""

    allow_interspersed_args = False


@command(
    "spoolctl run --gpus 1   # a shell",
    "spoolctl run --mem 1G -- python -m pdb train.py",
    "spoolctl run -- sort < data.txt | head",
    cls=_Run,
)
def run(context: typer.Context) -> None:
    """Queue a shell or a command, and connect to it.

    At a terminal the job gets a terminal, which outlives your login: Ctrl-] detaches, and spoolctl attach comes back.
    Otherwise stdin, stdout and stderr are passed through, and the job ends with this command. The exit code is the
    job's. Ctrl-C cancels it while it waits.
    """
    from spooler.cli.interactive import joining

    flags, rest = read_flags(context.meta[_WORDS])
    if rest and os.path.isfile(rest[0]) and not shutil.which(rest[0]):  # as for submit; it would wait only to fail
        runner = "python" if rest[0].endswith(".py") else "bash"
        raise SpoolError(f"run takes a command, not a script; write it as in: -- {shlex.join([runner, *rest])}")
    flags, is_shell = _with_command(flags, rest[1:] if rest[:1] == ["--"] else rest)
    raise typer.Exit(joining.run(client_of(context), flags, is_shell, context.obj))


@command("spoolctl attach 7", "spoolctl attach   # if you have only one")
def attach(
    context: typer.Context,
    job: Annotated[
        str | None, typer.Argument(metavar="[JOB]", help="An id or a name.", autocompletion=completion.jobs)
    ] = None,
) -> None:
    """Go back to a job of spoolctl run.

    It shows the recent output, and takes the job from any other terminal. Ctrl-] detaches.
    """
    from spooler.cli.interactive import connection, joining

    client = client_of(context)
    found = joining.own_job(client, job, "attach to") if job else _only_interactive_job(client)
    if not found.interactive:
        instead = f"see spoolctl logs -f {found.key}, or get a shell in it with spoolctl exec {found.key}"
        raise SpoolError(f"{plain.label(found)} is not interactive; {instead}")
    if _is_inside(client, found):  # its output would come back to it without end
        raise SpoolError(f"you are inside {plain.label(found)} already; {connection.DETACH_KEY} detaches")
    if not connection.has_terminal():
        raise SpoolError("attach needs a terminal on stdin, stdout and stderr; over ssh, give it -t")
    raise typer.Exit(joining.attach(client, found))


@command("spoolctl exec train   # a shell", "spoolctl exec 7.3 -- nvidia-smi", name="exec", cls=_Exec)
def execute(
    context: typer.Context,
    job: Job,
    words: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="If not your shell.")] = None,
) -> None:
    """Start a shell or a command inside a running job.

    It has the job's directory, environment, cards and limits, and ends with the job. The exit code is its own.
    """
    from spooler.cli.interactive import joining

    client = client_of(context)
    found, argv = joining.own_job(client, job, "enter"), words[1:] if words and words[0] == "--" else words
    if words and words[0] != "--" and words[0].startswith("-"):
        raise SpoolError(f"{words[0]} is no option of exec; write spoolctl exec JOB -- COMMAND")
    joining.check_can_be_entered(client, found)
    raise typer.Exit(joining.execute(client, found, argv or [joining.own_shell()], is_shell=not argv))


def _with_command(flags: Options, words: list[str]) -> tuple[Options, bool]:
    """Returns the options with what is to run, and whether that is only the user's shell."""
    from spooler.cli.interactive import joining

    if words and flags.command:
        raise SpoolError("give --command or a command after --, not both")
    if words or flags.command:
        return flags._replace(command=flags.command or parse_options({"command": words}).command), False
    return flags._replace(command=(joining.own_shell(),), name=flags.name or "shell"), True


def _is_inside(client: SpoolClient, job: Status) -> bool:
    with contextlib.suppress(KeyError, OSError):
        return os.path.samefile(os.environ["SPOOL_JOB_DIR"], client.folder(job).path)
    return False


def _only_interactive_job(client: SpoolClient) -> Status:
    from spooler.cli.interactive import joining

    listed = client.listing(everything=False, where=Selector())
    jobs = [job for job in listed if job.interactive and not job.state.is_final and not client.is_anothers(job)]
    if len(jobs) > 1:
        raise SpoolError(f"say which: {', '.join(map(plain.label, jobs))}")
    if not jobs:
        raise SpoolError("you have no interactive job; spoolctl run starts one")
    return joining.own_job(client, str(jobs[0].key), "attach to")
