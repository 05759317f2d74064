"""The launcher's main loop, which runs one attempt at a time, each in a fresh process, and records how it ended.

The launcher has the rights of the job's owner and no more. It is a child subreaper, so every process of its job stays
its descendant, however the job forks. If the daemon goes away, the launcher supervises its attempt to the end and then
exits.
"""

from __future__ import annotations

import _socket
import contextlib
import ctypes
import gc
import os
import signal
import stat
import sys
from typing import TYPE_CHECKING, Callable

from .. import protocol
from ..dask_relay.ending import relayed_ending
from ..paths import job_pythonpath
from ..protocol import Launch
from ..system import cgroup, disk, fork_hooks, kernel_files, procfs
from . import channel, child, monitor, stale_variables, template
from .handover import Handover
from .interactive import InteractiveJob
from .monitor import Monitor
from .prefork import Prefork
from .runner import LeasedTasks, Runner
from .ulimits import InheritedLimits

if TYPE_CHECKING:
    from ..call.process import CallProcess
    from ..system.output_span import Doubt

_PREFORK_DELAY = 0.005  # until then the daemon, which is on our core, is still reporting the last call's end
_ONE = ctypes.c_ulong(1)
_TAIL = 1 << 14


def main(arguments: list[str]) -> None:
    """Runs the launcher.

    With no arguments it runs commands. Otherwise it runs functions, and the arguments are the folder of a cloudpickle
    to fall back on and the modules to preload. With ``AS_TEMPLATE`` it forks launchers of commands.
    """
    _reset_signals()
    own_name = kernel_files.read("/proc/self", "comm").encode()
    _become_launcher()
    is_template = arguments == [protocol.AS_TEMPLATE]
    if runs_functions := bool(arguments) and not is_template:
        fork_hooks.import_with_hooks_deferred()
        from ..call.process import prepare_launcher, run_dummy_call

        prepare_launcher(arguments[0], arguments[1:])
    launcher = _Launcher(run_dummy_call if runs_functions else None)
    gc.freeze()
    if is_template:
        template.serve(launcher.channel, is_stale=launcher.installation.has_changed)
        _become_launcher()
    work = launcher.serve()
    # Only a function's process or a lease's runner gets here, with none of the launcher's loop left on its stack.
    call = work.run() if isinstance(work, LeasedTasks) else work
    child.prctl(child.PR_SET_NAME, own_name)
    call.run()


def _become_launcher() -> None:
    if child.prctl(child.PR_SET_CHILD_SUBREAPER, _ONE):
        sys.exit(f"cannot become a subreaper: {os.strerror(ctypes.get_errno())}")
    kernel_files.try_write("/proc/self", "comm", protocol.LAUNCHER_NAME)


def _reset_signals() -> None:
    """Stops ignoring the signals that the parent ignored, such as nohup's SIGHUP, and blocks those that we wait for."""
    signal.pthread_sigmask(signal.SIG_SETMASK, monitor.SIGNALS)
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


class _Launcher:
    """Receives launches from the daemon on descriptor 0, and runs them one after another."""

    def __init__(self, run_dummy_call: Callable[[], object] | None) -> None:
        self.installation = _Installation()
        self.channel = _socket.socket(fileno=0)
        self._limits = InheritedLimits()
        self._cores = list(os.sched_getaffinity(0))
        self._run_dummy_call = run_dummy_call
        self._prefork = Prefork()
        self._environment = dict(os.environ)

    def serve(self) -> CallProcess | LeasedTasks:
        """Runs attempts until the daemon goes away, and then exits.

        It returns only in the forked process of a function or in a lease's runner, with what is to run there. Likewise,
        ``_supervise`` and ``_prefork_next_call`` return None in the launcher.
        """
        # These two are this process's own, whereas a template may have made the rest.
        self._launcher_line = protocol.line(launcher=procfs.identify(os.getpid()), follows_limit=True)
        self._handover = Handover()
        while message := channel.receive(self.channel):
            if self.installation.has_changed():
                self._prefork.discard()
                sys.exit("packages were installed after this launcher started")  # the daemon starts another
            if work := self._supervise(*message):
                self.channel.detach()
                return work
        self._prefork.discard()
        sys.exit(0)

    def _supervise(self, line: bytes, record: int) -> CallProcess | LeasedTasks | None:
        """Starts one attempt, waits until it is over, records its ending, and tells the daemon."""
        with contextlib.suppress(OSError):  # the daemon knows only what it started, which may be a wrapper
            os.write(record, self._launcher_line)
        may_start = not protocol.orders_in(record).stop
        launch = channel.parse_launch(line)
        if launch.lease:
            self._prefork.discard()
        preforked = self._prefork.hand_over(line, record) if may_start else None
        ending, doubts = self._wait(preforked, record, launch) if preforked else (None, {})
        if ending and not ending.stopped and not protocol.read(record).started:
            ending = None  # the preforked process died before anything of the user's ran, so nothing can run twice
        if may_start and launch.lease:
            call = self._prepare(launch)
            runner = Runner(launch, record)
            if tasks := runner.fork(call, self._handover.close):
                return tasks
            launch, ending = self._wait_for_lease(runner, record, launch)
        elif may_start and not ending:
            call = self._prepare(launch)
            interactive = InteractiveJob(launch) if launch.interactive else None
            if not (pid := os.fork()):
                child.become_job(launch, record, self._handover, interactive)
                return call
            ending, doubts = self._wait(pid, record, launch, interactive)
        if ending:
            _record_ending(launch, record, ending, doubts)
        if ending and launch.snapshot:
            _deliver(protocol.SnapshotLaunch(*launch.snapshot), record, ending)
        if launch.cgroup:
            cgroup.remove(launch.cgroup)
        os.close(record)
        try:
            os.write(0, protocol.DONE)
        except OSError:
            self._prefork.discard()
            sys.exit(0)
        return self._prefork_next_call(line) if launch.is_lone else None

    def _wait(
        self, pid: int, record: int, launch: Launch, interactive: InteractiveJob | None = None
    ) -> tuple[protocol.Ending, dict[str, Doubt | None]]:
        """Supervises the job's processes to their end. It also returns the doubt of each log that has a span."""
        supervisor = Monitor(pid, record, launch, self._cores, self._environment, interactive)
        if not (launch.output or launch.error):
            return supervisor.wait(), {}
        from .output_watch import OutputWatch  # other jobs do not pay for importing threads and sockets

        sys.path_importer_cache.clear()  # as prepare_launcher left it, so that later calls read folders anew
        fork_hooks.register()
        watch = OutputWatch(launch, self._handover)
        return supervisor.wait(), watch.finish()

    def _wait_for_lease(self, runner: Runner, record: int, first: Launch) -> tuple[Launch, protocol.Ending | None]:
        """Supervises the last task of a lease to its end, and returns its launch too.

        If that task has not begun, it has no ending. The daemon then sends it again, once its start is in the ledger.
        """
        with contextlib.closing(runner):
            if last := runner.wait():
                return last, Monitor(runner, record, last, self._cores, self._environment, None).wait()
        disk.when_there_is_room(lambda: protocol.append(record, started=None, earlier_use=None))
        return first, None

    def _prefork_next_call(self, last_line: bytes) -> CallProcess | None:
        if not (run_dummy_call := self._run_dummy_call) or not channel.stays_idle(self.channel, _PREFORK_DELAY):
            return None
        from ..call.process import CallProcess

        def warm_up() -> None:
            """Prepares the last launch again, without starting it, so that the next finds its pages copied."""
            if (last := channel.parse_launch(last_line)).call:
                CallProcess(last)
            protocol.started(procfs.identify(os.getpid()) or protocol.Process(0, 0))
            run_dummy_call()

        if not (message := self._prefork.fork(warm_up)):
            return None
        line, record = message
        call = self._prepare(launch := channel.parse_launch(line))
        child.become_job(launch, record, self._handover)
        return call

    def _prepare(self, launch: Launch) -> CallProcess | None:
        """Sets up in this process what the job will inherit. For a function, it returns the call to run."""
        self._limits.set_for(launch)
        monitor.move_to_cores(launch.cores or self._cores)  # a short job is then over without a change of core
        stale_variables.mend(launch)
        # A function with no PYTHONPATH here has its launcher's.
        if launch.adds_to_pythonpath and (launch.argv or "PYTHONPATH" in launch.env):
            launch.env["PYTHONPATH"] = job_pythonpath(launch.env.get("PYTHONPATH", ""))
        if launch.snapshot:
            from ..snapshot import unpack  # noqa: F401  # once, and not in each job's process
        if not launch.call:
            return None
        from ..call.process import CallProcess  # a launcher of commands never imports this

        _remove_verdict_file(launch)
        return CallProcess(launch)


class _Installation:
    """This interpreter and its packages, as they were when this was made."""

    def __init__(self) -> None:
        self._paths = [sys.executable, *(path for path in sys.path if path.endswith("-packages"))]
        self._times = _change_times(self._paths)

    def has_changed(self) -> bool:
        return _change_times(self._paths) != self._times


def _change_times(paths: list[str]) -> list[int]:
    """Returns the paths' ctimes, which change when a new interpreter might see other packages than this one does."""
    try:
        return [os.stat(path).st_ctime_ns for path in paths]
    except OSError:
        return _change_times(list(filter(os.path.exists, paths)))


def _record_ending(launch: Launch, record: int, ending: protocol.Ending, doubts: dict[str, Doubt | None]) -> None:
    """Syncs the job's logs, and appends the attempt's ending and its verdict, if any, to the record."""
    for path in (launch.stdout, launch.stderr):
        disk.sync(path)
    keys = {launch.stdout: "output_doubt", launch.stderr: "error_doubt"}
    fields: dict[str, object] = {keys[log]: doubt.value for log, doubt in doubts.items() if doubt}
    reported = protocol.parse_verdict(_tail(launch.verdict)) if launch.call else protocol.Record()
    verdict = reported.verdict
    if launch.relay:
        ending, verdict = relayed_ending(ending, reported)
    if verdict:
        fields["verdict"] = verdict
    elif ending.exit_code and not doubts.get(errors := _log_of_errors(launch)):  # or it could be another job's line
        last_line = (_own_tail(errors) if errors in doubts else _tail(errors)).rstrip().rpartition(b"\n")[2]
        ending = ending._replace(last_words=last_line.decode("utf-8", "replace")[:300])
    disk.when_there_is_room(lambda: protocol.append(record, **fields, ending=ending))
    if not monitor.is_daemon_connected():
        os.fsync(record)  # otherwise the ledger is about to make it durable
    if launch.call:
        _remove_verdict_file(launch)


def _deliver(plan: protocol.SnapshotLaunch, record: int, ending: protocol.Ending) -> None:
    """Moves the job's files from its copy to the project. The ending is recorded first, since this may take long."""
    from ..snapshot import delivery

    if done := delivery.deliver(plan._replace(leaves_spare=False) if ending.stopped else plan):
        disk.when_there_is_room(lambda: protocol.append(record, delivery=done))
        if not monitor.is_daemon_connected():
            os.fsync(record)


def _remove_verdict_file(launch: Launch) -> None:
    with contextlib.suppress(OSError):
        os.unlink(launch.verdict)


def _log_of_errors(launch: Launch) -> str:
    """Returns the log that has the job's stderr. An ``error`` that names the ``output`` file has made no link."""
    return launch.stdout if launch.output and not os.path.islink(launch.stderr) else launch.stderr


def _own_tail(log: str) -> bytes:
    """Returns the last 16K that the job wrote to its ``output`` or ``error`` file. It returns no bytes on any error."""
    from ..system import output_span

    with contextlib.suppress(OSError):
        end = output_span.piece(log, 0, 0, is_over=True)[2]
        return output_span.piece(log, max(0, end - _TAIL), _TAIL, is_over=True)[1]
    return b""


def _tail(path: str) -> bytes:
    """Returns the last 16K of a regular file. It returns no bytes on any error."""
    with contextlib.suppress(OSError):
        found = os.stat(path)
        if stat.S_ISREG(found.st_mode):
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                return os.pread(descriptor, _TAIL, max(0, found.st_size - _TAIL))
            finally:
                os.close(descriptor)
    return b""
