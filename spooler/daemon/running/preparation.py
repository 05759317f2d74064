"""Works out what an attempt's launcher is told, and makes the attempt's folders and cgroup. It changes no status."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from spooler.daemon.backends import Backend
from spooler.daemon.context import Context
from spooler.daemon.launch.commit_note import notes_on_commit
from spooler.daemon.launch.gpu_env import GivenCards
from spooler.daemon.launch.launcher_pool import LauncherKey
from spooler.daemon.launch.lease import lease_for
from spooler.daemon.launch.prepare import LaunchContext, Setup, clean_script, prepare
from spooler.daemon.running import leases
from spooler.daemon.store.attempt_record import AttemptRecord
from spooler.daemon.store.job_spec import JobSpec
from spooler.daemon.users import User
from spooler.executor.lease import Lease
from spooler.executor.protocol import Launch
from spooler.host.gpus import Card
from spooler.model.status import Status
from spooler.model.target import Key


class Findings(NamedTuple):
    """What had to be read before a launch can be built."""

    spec: JobSpec
    setup: Setup
    cleaned_script: str | None
    notes: tuple[str, ...]
    """What the job's owner should know of those."""


class Preparation:
    """The steps before an attempt is sent: ``look_up``, ``launch``, ``lease`` if it has one, and ``confined``.

    Only the first one waits. Each takes the job's status anew, since that may have changed meanwhile.
    """

    def __init__(self, context: Context, backend: Backend, user: User, has_scratch: bool) -> None:
        self._context = context
        self._store = context.store
        self._backend = backend
        self._user = user
        self._has_scratch = has_scratch

    async def look_up(self, job: Status, on_wait: Callable[[str], None]) -> Findings:
        """Finds what the job needs in its owner's files. ``on_wait`` gets the reason if a mount is slow to answer."""
        context, outbox, cleaned = self._context, self._user.outbox, None
        if context.job_cgroups.renew_scope():
            context.launchers.dismiss_idle()
        spec = self._store.ledger.spec(job.id)
        if (whole := self._store.live[Key(job.id)]).renamed_from:
            outbox.follow_rename(whole)
        setup = await context.logins.for_job(job, spec, outbox, on_wait)
        if spec.script:
            script = f"{outbox.boxes.folder(job.name, job.id).where}/{spec.script[0]}"
            cleaned = await context.paths.call(outbox.account, on_wait, clean_script, script)
        notes = await notes_on_commit(job, spec, context.paths, outbox.account, on_wait)
        return Findings(spec, setup, cleaned, (*setup.login.notes, *notes))

    def launch(self, job: Status, found: Findings) -> tuple[LauncherKey, Launch]:
        """Readies the job's folder, and returns which launcher it needs, and a launch that has no cgroup yet."""
        context, user, cards = self._context, self._user, self._cards(job)
        launch_context = LaunchContext(
            spool=context.layout.root,
            max_output=context.resources.settings.limits_output,
            cards=GivenCards(cards, context.job_cgroups.cards_as_seen(cards)),
            dependency_folders=self._dependency_folders(job),
            shape=None if job.task is None else self._store.sweep_tasks(job.id).shape,
            cleaned_script=found.cleaned_script,
            socket_prefix=context.layout.launcher_socket_prefix(job.key, job.attempt),
            scratch=context.scratch.make(job, user.outbox) if self._has_scratch else None,
            tasks=self._store.live[Key(job.id)].tasks or {},
        )
        with user.account.acting():
            prepared = prepare(job, found.spec, found.setup, user.outbox, launch_context)
            key, launch = self._backend.launch(job, found.spec.options, prepared)
        if job.attempt > 1:
            user.outbox.put_away_last_attempt(job)
        return key, launch

    def lease(self, first: Status, spec: JobSpec, launch: Launch, leased: Sequence[int]) -> Lease | None:
        """Returns None if the launches of these tasks cannot be derived from that of the first."""
        sweep_tasks, completed = self._store.sweep_tasks(first.id), leases.as_completed(first)
        tasks = ((number, sweep_tasks.inputs_of(number)) for number in leased)
        return lease_for(launch, completed, spec, tasks, self._user.outbox, self._context.layout, leases.LASTS)

    def confined(self, job: Status, launch: Launch, record: AttemptRecord, lease: Lease | None) -> Launch:
        """Makes the attempt's cgroup, and returns the launch with it. Without a cgroup it gets no lease."""
        group = self._context.job_cgroups.create_for(job, self._user.account, record, self._cards(job), bool(lease))
        oom_score = self._context.resources.oom_score(job.booking.mem)
        return launch._replace(cgroup=group, oom_score=oom_score, lease=lease if group else None)

    def joiner_for(self, job: Status, launch: Launch) -> Callable[[int], None] | None:
        """A launcher that preloads has the attempt's cards while that lasts, since a library may look as it loads."""
        job_cgroups, account = self._context.job_cgroups, self._user.account
        if launch.preload and (cards := self._cards(job)):
            return job_cgroups.joiner_with_cards(account, job, cards)
        return job_cgroups.joiner_for(account)

    def _cards(self, job: Status) -> list[Card]:
        return list(map(self._card, job.allocation.gpus))

    def _card(self, index: int) -> Card:
        return next((card for card in self._context.resources.capacity().cards if card.index == index), Card(index))

    def _dependency_folders(self, job: Status) -> dict[str, str]:
        """The folders of the jobs whose results a function may be given, by id and by ticket.

        A job with a snapshot gets those of all its dependencies, whose files it may need.
        """
        whole = self._store.live[Key(job.id)]
        if whole.snapshot:
            earlier = filter(None, (self._store.get(Key(key.id)) for key in whole.dependencies))
            return {str(other.id): self._user.outbox.folder(other).where for other in earlier}
        if not whole.after:
            return {}
        sweep_tasks = self._store.sweep_tasks(whole.id) if whole.tasks else None
        if sweep_tasks and sweep_tasks.dependency_folders is not None:
            return sweep_tasks.dependency_folders
        others = filter(None, (self._store.get(Key.of(other)) for other in whole.after if whole.kind == "function"))
        folders = {
            name: str(self._user.outbox.folder(other).path)
            for other in others
            for name in (str(other.key), *[other.drop] * (other.task is None))
        }
        if sweep_tasks:
            sweep_tasks.dependency_folders = folders
        return folders
