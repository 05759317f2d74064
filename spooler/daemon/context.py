"""The parts that all stages of a running daemon share."""

from dataclasses import dataclass
from functools import partial

from spooler.daemon.resources.capacity import Resources
from spooler.daemon.resources.job_cgroups import JobCgroups
from spooler.daemon.store.job_spec import JobSpec
from spooler.daemon.store.jobs import JobStore
from spooler.daemon.users import User, Users
from spooler.host.login import Login
from spooler.model.errors import Refused
from spooler.model.layout import Layout


@dataclass(frozen=True)
class Context:
    layout: Layout
    store: JobStore
    users: Users
    resources: Resources
    job_cgroups: JobCgroups

    async def login_for(self, user: User, spec: JobSpec) -> Login:
        if spec.obstacle:
            raise Refused("cannot_start", spec.obstacle)
        if spec.environment is None:
            return await user.logins.get(user.account, partial(self.job_cgroups.placer, user.account))
        return Login(spec.environment.inherited, spec.umask or 0)
