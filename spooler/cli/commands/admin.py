"""The commands that run the spool as a whole: starting, pausing, checking, backing up and installing it."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from spooler.cli.app import client_of, command, duration
from spooler.cli.terminal import warn
from spooler.cli.views import plain
from spooler.client.admin import daemon_control, slurm_programs
from spooler.client.admin import install as installation
from spooler.client.connection import DaemonDown, send
from spooler.client.spool_client import SpoolClient
from spooler.model import api, moment
from spooler.model.errors import SpoolError, quote
from spooler.model.status import seconds_of
from spooler.model.text import printable
from spooler.model.units import format_size

Gpu = Annotated[int | None, typer.Option(metavar="N", help="Only this card, by its index in nvidia-smi.")]
ForUser = Annotated[bool, typer.Option("--user", help="A personal spool under your own systemd.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only show the steps.")]
_CHECK_PATIENCE = 20.0


@command("spoolctl start")
def start(context: typer.Context) -> None:
    """Start the daemon in the background, unless it is running."""
    layout = client_of(context).layout
    running = daemon_control.running_pid(layout)
    try:
        pid = running or daemon_control.start(layout)
    except daemon_control.StartFailed as error:
        sys.stderr.writelines(f"{line}\n" for line in error.earlier_lines)
        raise
    print(printable(f"the daemon of {layout.root} is {'already ' if running else ''}running (pid {pid})"))
    for line in client_of(context).notices():
        warn(line)


@command("spoolctl stop")
def stop(context: typer.Context) -> None:
    """Stop the daemon. Running jobs go on."""
    layout = client_of(context).layout
    was_running = daemon_control.stop(layout)
    print(printable(f"the daemon of {layout.root} {'has stopped' if was_running else 'was not running'}"))


@command("spoolctl reload")
def reload(context: typer.Context) -> None:
    """Apply changed settings, accounts and groups, and reopen the logs.

    If the settings are bad, it says why and exits 1, and the daemon keeps the old ones.
    """
    for line in client_of(context).send(api.Reload()).lines:
        warn(line)
    print("reloaded")


@command(
    'spoolctl pause --reason "driver upgrade"',
    'spoolctl pause --at 14:00 --for 2h --reason "new disks"',
    'spoolctl pause --gpu 2 --reason "its fan has failed"',
)
def pause(
    context: typer.Context,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Shown to those whose jobs wait.")] = "",
    gpu: Gpu = None,
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="From then on: 22:00, 2027-01-05T08:00 or +2h.")
    ] = None,
    length: Annotated[str | None, typer.Option("--for", metavar="TIME", help="Resume after this long.")] = None,
) -> None:
    """Start no more jobs, or none on one GPU, until resume. Running jobs go on.

    With --at it sets a maintenance window, and until then starts only the jobs whose time limit ends before it. A
    pause or a window lasts through a restart of the daemon or a reboot.
    """
    if at is not None or length is not None:
        if gpu is not None:
            raise SpoolError("--at and --for are for the whole spool, and do not go with --gpu")
        _set_window(client_of(context), "now" if at is None else at, length, reason)
        return
    if gpu is None:
        client_of(context).send(api.Pause(reason=reason))
        print("paused; running jobs go on")
        return
    running = [job.key for job in client_of(context).send(api.PauseCard(index=gpu, reason=reason)).jobs]
    print(
        f"GPU {gpu} is paused; "
        + (f"it is still in use by {plain.listed('job', running)}" if running else "no job has it")
    )


def _set_window(client: SpoolClient, at: str, length: str | None, reason: str) -> None:
    try:
        start = moment.fixed(moment.parse_moment(at))
    except ValueError as error:
        raise SpoolError(f"--at {quote(at)} {error}") from None
    if (seconds := None if length is None else duration("--for", length, needs_unit=True)) == 0:
        raise SpoolError("--for leaves no time; leave it out to pause until spoolctl resume")
    answer = client.send(api.PauseAt(start=start, seconds=seconds, reason=reason))
    print(printable(answer.window))
    if answer.replaced:
        print(printable(f"this replaces the {answer.replaced}"))
    if answer.is_paused:
        warn("the spool is also paused, and stays so until spoolctl resume, which calls off the window too")
    print("these jobs may run into it, and are not stopped:" if answer.jobs else "no running job can run into it")
    for job in answer.jobs:
        limit = job.started and job.request.time and moment.format_moment(seconds_of(job.started) + job.request.time)
        ends = f"reaches its time limit at {limit}" if limit else "has no time limit"
        print(f"  {plain.label(job)}{printable(f' of {job.user}') if client.is_shared else ''} {ends}")


@command("spoolctl resume", "spoolctl resume --gpu 2")
def resume(context: typer.Context, gpu: Gpu = None) -> None:
    """Start jobs again after a pause, and call off a maintenance window. A paused GPU stays so until it is named."""
    if gpu is None:
        window = client_of(context).send(api.Resume()).window
        print(printable(f"resumed, and called off the {window}") if window else "resumed")
        return
    client_of(context).send(api.ResumeCard(index=gpu))
    print(f"GPU {gpu} is resumed")


@command(
    "spoolctl doctor",
    "spoolctl doctor --check       # for cron, or a monitor",
    "spoolctl doctor --self-test   # after an install, or a new driver",
)
def doctor(
    context: typer.Context,
    check: Annotated[
        bool, typer.Option("--check", help="Print only what needs attention, and exit 1 if anything does.")
    ] = False,
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Run small jobs that prove each limit, and exit 1 if one does not hold.")
    ] = False,
) -> None:
    """Say which limits are enforced here, how to enforce more, and what needs attention."""
    if check and self_test:
        raise SpoolError("give --check or --self-test, not both")
    if self_test:
        raise typer.Exit(_run_self_test(client_of(context)))
    layout = client_of(context).layout
    if not check:
        found = daemon_control.diagnose(layout, warn)
        print(plain.columns([*found.rows, *(("problem", line) for line in found.problems)]))
        return
    try:
        problems = send(layout, api.Doctor(), _CHECK_PATIENCE).problems
    except DaemonDown as down:
        problems = [str(down)]
    print("\n".join(map(printable, problems)) or "ok")
    raise typer.Exit(int(bool(problems)))


def _run_self_test(client: SpoolClient) -> int:
    """Prints each check as it ends, and returns the exit code. A self-test that could try nothing has not passed."""
    from spooler.client.self_test import Outcome, run

    counts = dict.fromkeys(Outcome, 0)
    for result in run(client):
        counts[result.outcome] += 1
        print(plain.columns([(result.subject, f"{result.outcome.value:<10} {result.detail}")]), flush=True)
    print(", ".join(f"{count} {outcome.value}" for outcome, count in counts.items()))
    return int(bool(counts[Outcome.FAILED]) or not counts[Outcome.PASSED])


@command("spoolctl backup spool.tar", "spoolctl backup spool-$(date +%F).tar.gz")
def backup(
    context: typer.Context,
    file: Annotated[str, typer.Argument(metavar="FILE", help="The tar file to write; .gz compresses it.")],
) -> None:
    """Copy the running spool, with every job's folder, to a file.

    To restore it, unpack it into an empty folder with tar -xpf FILE -C FOLDER, and start the daemon there.
    """
    from spooler.client.backup import back_up

    is_whole = back_up(client_of(context), Path(file))
    print(printable(f"wrote {file} ({format_size(os.path.getsize(file))})" + ", without those files" * (not is_whole)))
    raise typer.Exit(int(not is_whole))


@command("spoolctl --spool ~/my-spool daemon")
def daemon(context: typer.Context) -> None:
    """Run the daemon in the foreground."""
    daemon_control.become_daemon(client_of(context).layout)


@command(
    "spoolctl install --dry-run   # the steps that root would take",
    "spoolctl install --user      # a personal spool, without root",
    "spoolctl install --slurm ~/.local/bin",
)
def install(
    context: typer.Context,
    for_user: ForUser = False,
    dry_run: DryRun = False,
    slurm: Annotated[
        str | None, typer.Option(metavar="DIR", help="Only put sbatch, squeue and Slurm's other commands there.")
    ] = None,
) -> None:
    """Set up the spool as a systemd service.

    This needs root, unless it is for a personal spool. --spool DIR chooses the folder. Run it again after an upgrade.
    """
    if slurm is not None:
        if for_user or context.obj:
            raise SpoolError(
                "--slurm goes without --user and --spool; its commands use $SPOOL_DIR or the default spool"
            )
        _install_slurm_commands(slurm, dry_run)
        return
    if os.geteuid() and not for_user and not dry_run:
        raise SpoolError("installing the shared spool needs root; use sudo, or --user for a personal one")
    os.umask(0o022)
    _take_steps(installation.plan(context.obj, for_user, warn), dry_run)


@command("spoolctl uninstall --dry-run", "spoolctl uninstall --user")
def uninstall(context: typer.Context, for_user: ForUser = False, dry_run: DryRun = False) -> None:
    """Stop and remove the systemd service. The spool stays, and running jobs go on."""
    if os.geteuid() and not for_user and not dry_run:
        raise SpoolError("removing the shared spool's service needs root; use sudo, or --user for a personal one")
    steps, layout = installation.plan_removal(context.obj, for_user)
    _take_steps(steps, dry_run)
    print(printable(f"the spool {layout.root} stays, with its jobs" if steps else "no service is installed"))


def _install_slurm_commands(given: str, dry_run: bool) -> None:
    if not given:
        raise SpoolError("--slurm needs a value: --slurm DIR")
    folder = Path(os.path.abspath(os.path.expanduser(given)))
    os.umask(0o022)
    _take_steps(slurm_programs.plan(folder), dry_run)
    slurm_programs.check_path(folder, warn)


def _take_steps(steps: Iterable[installation.Step], dry_run: bool) -> None:
    for step in steps:
        print(printable(f"would {step.text}" if dry_run else step.text), flush=True)
        if not dry_run:
            step.run()
