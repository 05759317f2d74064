"""The parts that all stages of a running daemon share."""

from dataclasses import dataclass
from functools import partial

from spooler.daemon.resources.capacity import Resources
from spooler.daemon.resources.job_cgroups import Confinement
from spooler.daemon.store.job_spec import Plan
from spooler.daemon.store.jobs import Books
from spooler.daemon.users import User, Users
from spooler.host.login import Login
from spooler.model.errors import Refused
from spooler.model.layout import Layout


@dataclass(frozen=True)
class Site:
    layout: Layout
    books: Books
    users: Users
    resources: Resources
    confinement: Confinement

    async def login_for(self, user: User, plan: Plan) -> Login:
        if plan.obstacle:
            raise Refused("cannot_start", plan.obstacle)
        if plan.environment is None:
            return await user.logins.get(user.account, partial(self.confinement.placer, user.account))
        return Login(plan.environment.inherited, plan.umask or 0)
