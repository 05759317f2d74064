"""The commands that run the spool as a whole: start, stop, pause, resume, doctor, daemon and install."""

import os
import sys
from typing import Annotated

import typer

from spooler.cli.app import client_of, command
from spooler.cli.terminal import warn
from spooler.cli.views import plain
from spooler.client.admin import daemon_control
from spooler.client.admin import install as installation
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.text import printable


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


@command("spoolctl stop")
def stop(context: typer.Context) -> None:
    """Stop the daemon. Running jobs go on."""
    layout = client_of(context).layout
    was_running = daemon_control.stop(layout)
    print(printable(f"the daemon of {layout.root} {'has stopped' if was_running else 'was not running'}"))


@command('spoolctl pause --reason "new disks at 14:00"')
def pause(
    context: typer.Context,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Shown to those whose jobs wait.")] = "",
) -> None:
    """Start no more jobs until resume. Running jobs go on.

    The pause lasts through a restart of the daemon or a reboot.
    """
    client_of(context).send(api.Pause(reason=reason))
    print("paused; running jobs go on")


@command("spoolctl resume")
def resume(context: typer.Context) -> None:
    """Start jobs again after a pause."""
    client_of(context).send(api.Resume())
    print("resumed")


@command("spoolctl doctor")
def doctor(context: typer.Context) -> None:
    """Say which limits are enforced here, and how to enforce more."""
    print(plain.columns(daemon_control.diagnose(client_of(context).layout, warn)))


@command("spoolctl --spool ~/my-spool daemon")
def daemon(context: typer.Context) -> None:
    """Run the daemon in the foreground."""
    daemon_control.become_daemon(client_of(context).layout)


@command(
    "spoolctl install --dry-run   # the steps that root would take",
    "spoolctl install --user      # a personal spool, without root",
)
def install(
    context: typer.Context,
    for_user: Annotated[bool, typer.Option("--user", help="A personal spool under your own systemd.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the steps.")] = False,
) -> None:
    """Set up the spool as a systemd service.

    This needs root, unless it is for a personal spool. --spool DIR chooses the folder. Run it again after an upgrade.
    """
    if os.geteuid() and not for_user and not dry_run:
        raise SpoolError("installing the shared spool needs root; use sudo, or --user for a personal one")
    os.umask(0o022)
    for step in installation.plan(context.obj, for_user):
        print(printable(f"would {step.text}" if dry_run else step.text), flush=True)
        if not dry_run:
            step.run()
