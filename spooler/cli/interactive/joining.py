"""Takes the user into a job and out again: waits for it, connects, and says how it ended. Each returns an exit code."""

import contextlib
import os
import pwd
import signal
import sys
from collections.abc import Callable, Collection, Iterator, Sequence

from spooler.cli.interactive.connection import DETACH_KEY, Connection, End, Parting, has_terminal, unless_ignored
from spooler.cli.interactive.waiter import Waiter
from spooler.cli.terminal import warn
from spooler.cli.views import plain
from spooler.cli.views.waiting import NOT_ENDED, exit_code_of
from spooler.client.defaults import completed, defaults_for, naming_in_refusal
from spooler.client.drops.write import drop_command, new_ticket, take_back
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


@contextlib.contextmanager
def _dying_of_interrupt() -> Iterator[None]:
    """Ends this process by SIGINT after Ctrl-C. After an exit code, a shell would go on with its loop or its script."""
    try:
        yield
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
        raise


def run(client: SpoolClient, flags: Options, is_shell: bool, spool: str | None) -> int:
    """Submits an interactive job and connects to it. ``spool`` is what the user gave to ``--spool``."""
    kind = protocol.PIPES if not has_terminal() else protocol.SHELL if is_shell else protocol.TERMINAL
    interactive.check_options(flags)
    passed_over = [*interactive.UNFIT_OPTIONS, "hold", "begin", *["signal"] * is_shell]  # a shell would die of it
    defaults = defaults_for(flags, client, passed_over=passed_over)
    for warning in warnings_for(flags, None, spool, defaults, is_interactive=True):
        warn(warning)
    options = completed(flags, defaults)
    return queue_and_join(
        client, lambda ticket: drop_command(client.layout, options, None, kind, ticket), kind, defaults
    )


@_dying_of_interrupt()
def queue_and_join(
    client: SpoolClient,
    drop: Callable[[str], object],
    kind: str,
    defaults: Options,
    on_start: Callable[[Status], None] = lambda job: None,
) -> int:
    """Has ``drop`` write an interactive job under a ticket, and connects once it runs. Ctrl-C cancels it until then."""
    # A job at a terminal keeps its place in the queue when the login drops.
    for number in unless_ignored(signal.SIGTERM, *[signal.SIGHUP] * (kind == protocol.PIPES)):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    ticket, is_dropped, connection = new_ticket(), False, None
    try:
        drop(ticket)
        is_dropped = True
        with naming_in_refusal(defaults):
            waiter = Waiter(client, submitted := client.submitted(ticket))
        if launcher := waiter.until_reachable():
            on_start(waiter.job)
            connection = Connection(launcher, waiter.job)
            return _join(client, waiter.job, connection, kind == protocol.PIPES, submitted.notes)
    except (KeyboardInterrupt, SystemExit):
        if not (connection and connection.is_accepted):
            _cancel(client, ticket, is_dropped)
        raise
    return _report_unseen_end(waiter.job)


@_dying_of_interrupt()
def attach(client: SpoolClient, job: Status) -> int:
    waiter = Waiter(client, job)
    if not (launcher := waiter.until_reachable()):
        return _report_unseen_end(waiter.job)
    return _join(client, waiter.job, Connection(launcher, waiter.job), is_piped=False, told=job.notes)


@_dying_of_interrupt()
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
    elif _has_crashed(parting):
        warn(f"the command was killed by signal {-parting.code} ({signal.strsignal(-parting.code)})")
    return _exit_code(parting)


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


def _join(client: SpoolClient, job: Status, connection: Connection, is_piped: bool, told: Collection[str]) -> int:
    """Stays connected to an interactive job, and then says what has become of it, unless that is plain.

    ``told`` has the job's notes that need not be said again.
    """
    if not is_piped:
        warn(f"job {job.key} has {job.request}; {DETACH_KEY} detaches")
    parting = connection.pipe() if is_piped else connection.attach()
    if parting.end in (End.DETACHED, End.REPLACED):
        print(file=sys.stderr)
        how = "goes on" if parting.end is End.DETACHED else "was attached to another terminal"
        warn(f"{plain.label(job)} {how}; come back with: spoolctl attach {job.key}")
        return 0 if connection.is_shell else NOT_ENDED
    # The user's next command should find the job ended, and the files of its snapshot in the project.
    job = _ended(client, job, None if job.snapshot else _RECORDED_WITHIN)
    for note in job.notes:
        if note not in told:
            warn(f"{plain.label(job)}: {note}")
    if parting.end is End.BROKEN:
        return _report_unseen_end(job)
    if parting.is_stopped or _has_crashed(parting):
        warn(plain.outcome(job) if job.state.is_final else f"{plain.label(job)} was stopped")
    return _exit_code(parting)


def _has_crashed(parting: Parting) -> bool:
    """Tells whether a signal killed the process, and is one that a shell would report."""
    return parting.code < 0 and -parting.code not in (signal.SIGINT, signal.SIGPIPE)


def _exit_code(parting: Parting) -> int:
    """Returns the code as a shell gives it, and never 0 after a stop. It raises for a process that Ctrl-C killed."""
    if parting.code == -signal.SIGINT:
        raise KeyboardInterrupt
    return 128 - parting.code if parting.code < 0 else parting.code or int(parting.is_stopped)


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


def _cancel(client: SpoolClient, ticket: str, is_dropped: bool) -> None:
    """Cancels a job at whatever stage it is. Unless ``is_dropped``, it may never have got into the inbox."""
    said = "nothing was queued"
    try:
        if not take_back(client.layout, ticket):
            (job,) = client.send(api.Kill(jobs=[ticket], grace=None)).jobs
            said = f"{plain.label(job)} is cancelled"
    except SpoolError as error:
        if is_dropped:
            said = f"the job is still queued: {error}, with spoolctl kill {ticket}"
    with contextlib.suppress(OSError):  # the terminal has hung up
        warn(said)
