"""Takes the user into a job and out again: waits for it, connects, and says how it ended. Each returns an exit code."""

import contextlib
import os
import pwd
import signal
import socket
import sys
from collections.abc import Callable, Sequence

from spooler.cli.interactive.connection import DETACH_KEY, Connection, End, has_terminal
from spooler.cli.interactive.waiter import Waiter
from spooler.cli.terminal import warn
from spooler.cli.views import plain
from spooler.cli.views.waiting import NOT_ENDED, exit_code_of
from spooler.client.defaults import completed, defaults_for, naming_in_refusal
from spooler.client.drops.write import drop_command
from spooler.client.preflight import warnings_for
from spooler.client.spool_client import SpoolClient
from spooler.executor import protocol
from spooler.model import api, interactive
from spooler.model.errors import SpoolError
from spooler.model.options import Options
from spooler.model.states import State
from spooler.model.status import Status
from spooler.model.units import format_size

_RECORDED_WITHIN = 10.0


def run(client: SpoolClient, flags: Options, is_shell: bool, spool: str | None) -> int:
    """Submits an interactive job and connects to it. ``spool`` is what the user gave to ``--spool``."""
    kind = protocol.PIPES if not has_terminal() else protocol.SHELL if is_shell else protocol.TERMINAL
    interactive.check_options(flags)
    defaults = defaults_for(flags, client, passed_over=[*interactive.UNFIT_OPTIONS, "hold", "begin"])
    for warning in warnings_for(flags, None, spool, defaults, is_interactive=True):
        warn(warning)
    ticket = drop_command(client.layout, completed(flags, defaults), interactive=kind)
    return wait_and_join(client, ticket, kind, defaults)


def wait_and_join(
    client: SpoolClient,
    ticket: str,
    kind: str,
    defaults: Options,
    on_start: Callable[[Status], None] = lambda job: None,
) -> int:
    """Connects to the interactive job of a new drop once it runs. Ctrl-C cancels it until then."""
    # A job at a terminal keeps its place in the queue when the login drops.
    for number in (signal.SIGTERM, *[signal.SIGHUP] * (kind == protocol.PIPES)):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        with naming_in_refusal(defaults):
            waiter = Waiter(client, client.submitted(ticket))
        launcher = waiter.until_reachable()
    except (KeyboardInterrupt, SystemExit):
        _cancel(client, ticket)
        raise
    if launcher:
        on_start(waiter.job)
    return _join(client, waiter.job, launcher, is_piped=kind == protocol.PIPES)


def attach(client: SpoolClient, job: Status) -> int:
    waiter = Waiter(client, job)
    launcher = waiter.until_reachable()
    return _join(client, waiter.job, launcher, is_piped=False)


def execute(client: SpoolClient, job: Status, argv: Sequence[str], is_shell: bool) -> int:
    waiter = Waiter(client, job)
    if not (launcher := waiter.until_reachable()):
        raise SpoolError(plain.outcome(waiter.job))
    if is_shell and has_terminal():
        mem = job.request.mem
        shares = f", whose {format_size(mem)} of memory you share: if that runs out, the job ends" if mem else ""
        warn(f"inside {plain.label(job)}{shares}")
    parting = Connection(launcher, job).execute(argv)
    if parting.end is not End.EXITED:
        raise SpoolError(f"lost the connection to {plain.label(job)}")
    if parting.is_stopped:
        job = _ended(client, job, patience=1.0)
        warn(plain.outcome(job) if job.state.is_final else f"{plain.label(job)} is ending")
    return parting.code or int(parting.is_stopped)


def own_shell() -> str:
    with contextlib.suppress(KeyError):
        return os.environ.get("SHELL") or pwd.getpwuid(os.geteuid()).pw_shell or "/bin/sh"
    return "/bin/sh"


def own_job(client: SpoolClient, name: str, verb: str) -> Status:
    (job,) = client.find([name])
    if client.is_anothers(job) or os.stat(client.boxes(job).outbox).st_uid != os.geteuid():
        raise SpoolError(f"job {job.key} is {job.user}'s, and only its owner can {verb} it")
    if job.state.is_final:
        raise SpoolError(plain.outcome(job))
    return job


def check_can_be_entered(client: SpoolClient, job: Status) -> None:
    if job.tasks:
        running = client.some_tasks(job, [State.RUNNING], 1)
        which = f"name one of its tasks, such as {running[0].key}" if running else "none of its tasks is running"
        raise SpoolError(f"{plain.label(job)} is a sweep; {which}")
    if job.dask:
        raise SpoolError(f"{plain.label(job)} runs on a Dask cluster, so it cannot be entered from here")
    if job.state is not State.RUNNING:
        raise SpoolError(f"{plain.outcome(job)}; only a running job can be entered")


def _join(client: SpoolClient, job: Status, launcher: socket.socket | None, is_piped: bool) -> int:
    """Stays connected to an interactive job, and then says what has become of it, unless that is plain."""
    if not launcher:
        return _report_unseen_end(job)
    if not is_piped:
        warn(f"job {job.key} has {job.request}; {DETACH_KEY} detaches")
    connection = Connection(launcher, job)
    parting = connection.pipe() if is_piped else connection.attach()
    if parting.end in (End.DETACHED, End.REPLACED):
        print(file=sys.stderr)
        how = "goes on" if parting.end is End.DETACHED else "was attached to another terminal"
        warn(f"{plain.label(job)} {how}; come back with: spoolctl attach {job.key}")
        return 0 if connection.is_shell else NOT_ENDED
    # The user's next command should find the job ended, and the files of its snapshot in the project.
    job = _ended(client, job, None if job.snapshot else _RECORDED_WITHIN)
    if parting.end is End.BROKEN:
        return _report_unseen_end(job)
    if parting.is_stopped:
        warn(plain.outcome(job) if job.state.is_final else f"{plain.label(job)} was stopped")
    return parting.code or int(parting.is_stopped)


def _report_unseen_end(job: Status) -> int:
    if not job.state.is_final:
        raise SpoolError(f"lost the connection to {plain.label(job)}; see spoolctl status {job.key}")
    warn(plain.outcome(job) + (f"; see spoolctl logs {job.key}" if job.started else ""))
    return exit_code_of(job)


def _ended(client: SpoolClient, job: Status, patience: float | None) -> Status:
    """Returns the job's final status, or as it was if the daemon does not give that soon."""
    with contextlib.suppress(SpoolError):
        return client.send(api.Wait(id=str(job.key)), patience).jobs[0]
    return job


def _cancel(client: SpoolClient, ticket: str) -> None:
    try:
        (job,) = client.send(api.Kill(jobs=[ticket], grace=None)).jobs
        said = f"{plain.label(job)} is cancelled"
    except SpoolError as error:
        said = f"the job is still queued: {error}, with spoolctl kill {ticket}"
    with contextlib.suppress(OSError):  # the terminal has hung up
        warn(said)
