"""What holds up the spool, for ``spoolctl status``, and what needs an admin, for ``spoolctl doctor``."""

from spooler.daemon import doctor
from spooler.daemon.control.services import Services
from spooler.daemon.scheduling.bookings import why_unavailable
from spooler.daemon.spool_kinds import reread_settings
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.states import ReasonCode
from spooler.model.units import format_duration


def notices(daemon: Services) -> list[str]:
    blocker, maintenance = daemon.dispatcher.blocker(), daemon.dispatcher.maintenance
    resources = daemon.context.resources
    cards = *map(why_unavailable, resources.capacity().cards), resources.visible_devices_warning(), _idle_tasks(daemon)
    pauses = blocker and blocker.reason, maintenance and maintenance.notice
    return list(filter(None, (*_faults(daemon), daemon.settings_fault(), *pauses, *cards)))


def _idle_tasks(daemon: Services) -> str | None:
    """A job's own row shows that its cards are idle, but a task has no row."""
    tasks = (attempt.status for key, attempt in daemon.dispatcher.attempts.items() if key.is_task)
    if not (idle := [str(task.key) for task in tasks if task.reason_code == ReasonCode.GPU_IDLE]):
        return None
    time = format_duration(daemon.context.resources.settings.gpus_idle_after)
    return f"tasks whose GPUs have been idle for over {time}: {', '.join(idle)}"


def findings(daemon: Services) -> api.Findings:
    context = daemon.context
    found = doctor.examine(context.layout, context.resources, context.job_cgroups, daemon.dispatcher.blocker())
    found.problems = (
        list(filter(None, (*_faults(daemon), _bad_settings(daemon), *context.users.warnings))) + found.problems
    )
    return found


def _faults(daemon: Services) -> list[str | None]:
    return [daemon.context.store.fault.notice, daemon.dispatcher.fault.notice]


def _bad_settings(daemon: Services) -> str | None:
    """Reads the file as it is now, since that is what the next start will do."""
    try:
        reread_settings(daemon.context.layout, daemon.context.kind)
    except SpoolError as error:
        return f"{error} (the daemon has its old settings, and could not start again with these)"
    return daemon.settings_fault() and "the settings were mended after a failed reload; run spoolctl reload"
