"""Puts a job through the checks of a submit without queueing it, for ``submit --dry-run``."""

from spooler.daemon.control.caller_view import CallerView
from spooler.daemon.control.services import Services
from spooler.daemon.store.job_spec import JobSpec
from spooler.model import api
from spooler.model.errors import SpoolError
from spooler.model.options import parse_options
from spooler.model.slurm_job import SlurmJob
from spooler.model.states import ReasonCode
from spooler.model.status import incomplete, timestamp
from spooler.model.submission import Environment
from spooler.model.ulimits import Ulimits


async def dry_run(request: api.DryRun, caller: CallerView, daemon: Services) -> api.Jobs:
    """Returns the job as it would be accepted, with no id, or raises what it would be rejected with."""
    if caller.user.barred:
        raise SpoolError(caller.user.barred)
    spec = JobSpec(
        parse_options(request.options),
        environment=Environment.of(parse_options({"env": request.inherited}).env, {}),
        is_for_slurm=request.is_for_slurm,
        ulimits=Ulimits.from_json(request.ulimits),
        slurm=SlurmJob(exclusive=bool(request.header.get("exclusive")), mail_on=str(request.header.get("mail_on", ""))),
    )
    await daemon.admission.url_checks.check(caller.user.account, spec.options.notify)
    job = incomplete("dry run", caller.user.account.name, ReasonCode.ARRIVING, "")._replace(submitted=timestamp())
    return api.Jobs(jobs=[daemon.admission.tried(job, spec)])
