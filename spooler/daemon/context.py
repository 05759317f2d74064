"""The services that all stages of a running daemon share."""

from dataclasses import dataclass

from spooler.daemon.launch.launcher_pool import LauncherPool
from spooler.daemon.launch.login_cache import LoginCache
from spooler.daemon.launch.scratch import ScratchFolders
from spooler.daemon.launch.user_paths import UserPaths
from spooler.daemon.resources.capacity import Resources
from spooler.daemon.resources.job_cgroups import JobCgroups
from spooler.daemon.spool_kinds import SpoolKind
from spooler.daemon.store.jobs import JobStore
from spooler.daemon.users import Users
from spooler.model.layout import Layout


@dataclass(frozen=True)
class Context:
    """What a stage is given when it is made. It lasts as long as one ledger is open."""

    layout: Layout
    kind: SpoolKind
    store: JobStore
    users: Users
    resources: Resources
    job_cgroups: JobCgroups
    launchers: LauncherPool
    logins: LoginCache
    paths: UserPaths
    scratch: ScratchFolders
