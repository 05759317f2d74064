"""The backend that runs a job on this machine."""

from spooler.daemon.context import Context
from spooler.daemon.launch.launcher_pool import LauncherKey
from spooler.daemon.launch.prepare import Prepared
from spooler.daemon.launch.pythonpath import with_pythonpath_as_at_prompt
from spooler.daemon.launch.shell_functions import with_shell_functions
from spooler.executor.protocol import Launch
from spooler.model.events import Change, Event
from spooler.model.options import Options
from spooler.model.status import Status


class Backend:
    """Runs a job here. A backend for other machines overrides each member, and still has a process here."""

    start = Change(Event.START)
    """The change that starts an attempt."""
    is_measured_here = True
    """Whether the memory and CPU time of the attempt's processes on this machine are the job's own."""
    time_to_finish = 0.0
    """How many seconds the process here may need after the job has been killed."""
    why_limit_is_fixed: str | None = None
    """Why a running job's time limit cannot be changed, in words that follow the job's name."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def with_request(self, job: Status, options: Options) -> Status:
        """A new job with the resources that its options ask for. Raises a SpoolError if they do not work here."""
        return job._replace(request=self._context.resources.resolve(options, job))

    def launch(self, job: Status, options: Options, prepared: Prepared) -> tuple[LauncherKey, Launch]:
        """Which launcher the attempt needs, and what that is told. It is called with the owner's rights."""
        is_lone = job.task is None and not self._context.store.waiting[job.user]
        launch = prepared.launch._replace(is_lone=True) if is_lone else prepared.launch
        if launch.argv:
            launch = with_pythonpath_as_at_prompt(launch, prepared.shell_calls)
            return LauncherKey.for_commands(), with_shell_functions(launch, prepared.shell_calls)
        return LauncherKey.for_functions(prepared.python, prepared.env, options.preload), launch

    def on_running(self, job: Status) -> None:
        """Called once an attempt's start is committed, and again by each daemon that adopts it."""
