"""Writes the spool's state as Prometheus text. No label names a job, and what is not known has no sample."""

from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from spooler.model import api
from spooler.model.text import printable

_Samples = Iterable[tuple[Sequence[object], float | None]]

_HOURS = {
    "cpu_hours": ("cpu_booked", "CPU time that ended attempts had booked."),
    "cpu_hours_used": ("cpu_used", "CPU time that ended attempts used, where that was measured."),
    "cpu_hours_unmeasured": ("cpu_unmeasured", "Booked CPU time of ended attempts whose use is not known."),
    "gpu_hours": ("gpu_booked", "GPU time that ended attempts had booked."),
    "gpu_hours_used": ("gpu_used", "GPU time that ended attempts used, where that was measured."),
    "gpu_hours_idle": ("gpu_idle", "Booked GPU time that ended attempts were seen not to use."),
    "gpu_hours_unmeasured": ("gpu_unmeasured", "Booked GPU time of ended attempts whose use is not known."),
}


class _Families(Collector):
    """Hands the library metrics that are made already."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = [family for family in families if family.samples]

    def collect(self) -> Iterable[Metric]:
        return self._families


def _text(*families: Metric) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Families(families))
    return generate_latest(registry)


def text_while_down() -> bytes:
    return _text(_up(False))


def text_of(machine: api.MachineLoad, users: Sequence[api.UserLoad], measures: api.Measures) -> bytes:
    return _text(
        *(_up(True), *_health(machine, measures), *_machine(machine), *_cards(machine.cards)),
        *(*_users_now(users, measures.users), *_users_so_far(measures.users)),
    )


def _family(
    name: str,
    text: str,
    labels: Sequence[str],
    samples: _Samples,
    kind: type[GaugeMetricFamily | CounterMetricFamily] = GaugeMetricFamily,
) -> Metric:
    family = kind(f"spooler_{name}", text, labels=labels)
    for values, number in samples:
        if number is not None:
            family.add_metric([printable(str(value)) for value in values], number)
    return family


def _gauge(name: str, text: str, number: float | None) -> Metric:
    return _family(name, text, (), [((), number)])


def _up(is_up: bool) -> Metric:
    return _gauge("up", "Whether the daemon answered.", is_up)


def _health(machine: api.MachineLoad, found: api.Measures) -> Iterator[Metric]:
    yield _family("daemon_info", "The daemon's version.", ["version"], [([found.version], 1)])
    yield _gauge("daemon_start_time_seconds", "When the daemon started, since the epoch.", found.started)
    yield _gauge("daemon_memory_bytes", "The daemon's resident memory.", found.mem)
    yield _family("daemon_cpu_seconds", "The daemon's CPU time.", (), [((), found.cpu_seconds)], CounterMetricFamily)
    yield _gauge("problems", "How many problems spoolctl doctor --check reports.", found.problems)
    yield _gauge("paused", "Whether an admin has paused the spool.", found.is_paused)
    yield _gauge("blocked", "Whether a pause or a full disk keeps every job from starting.", bool(machine.blocker))
    yield _gauge("disk_free_bytes", "Free space on the disk of the job folders.", found.free_disk)
    yield _gauge("notifications_pending", "Messages and runs of on_end that are not done.", machine.notifications)


def _machine(machine: api.MachineLoad) -> Iterator[Metric]:
    yield _gauge("cpus", "CPUs that jobs can book.", machine.cpus[1])
    yield _gauge("cpus_booked", "CPUs that running jobs have booked.", machine.cpus[0])
    yield _gauge("memory_bytes", "Memory that jobs can book.", machine.mem[1])
    yield _gauge("memory_booked_bytes", "Memory that running jobs have booked.", machine.mem[0])
    yield _gauge("gpus", "GPUs that the spool has.", len(machine.cards))


def _cards(cards: Sequence[api.CardLoad]) -> Iterator[Metric]:
    def each(name: str, text: str, numbers: Iterable[float | None]) -> Metric:
        return _family(f"gpu_{name}", text, ["gpu"], zip(([card.index] for card in cards), numbers, strict=True))

    yield _family("gpu_info", "The card's model.", ["gpu", "model"], (([c.index, c.name or ""], 1) for c in cards))
    yield each("available", "Whether the card is in service and not held from outside.", (not c.note for c in cards))
    yield each("jobs", "Running jobs that were given the card.", (len(c.jobs) for c in cards))
    yield each("busy_ratio", "The card's load, from 0 to 1.", (c.busy and c.busy / 100 for c in cards))
    yield each("memory_bytes", "The card's memory.", (c.mem for c in cards))
    yield each("memory_used_bytes", "The card's memory that is in use.", (c.used for c in cards))


def _users_now(loads: Sequence[api.UserLoad], users: Sequence[api.UserMeasures]) -> Iterator[Metric]:
    by_name = {load.user: load for load in loads}

    def each(name: str, text: str, field: str) -> Metric:
        return _family(name, text, ["user"], (([user.user], getattr(user, field)) for user in users))

    def of_load(name: str, text: str, field: str) -> Metric:
        """A user who has no load has nothing booked, and no recent use."""
        return _family(name, text, ["user"], (([u.user], getattr(by_name.get(u.user), field, 0)) for u in users))

    states = (([user.user, state], getattr(user, state)) for user in users for state in ("queued", "held", "running"))
    yield _family("jobs", "Live jobs. Each task of a sweep counts as one.", ["user", "state"], states)
    yield each("longest_wait_seconds", "The longest that a queued job has been ready to start.", "longest_wait")
    yield of_load("user_cpus_booked", "CPUs that the user's running jobs have booked.", "cpus")
    yield each("user_cpus_used", "CPUs that the user's running jobs keep busy.", "cpus_used")
    yield of_load("user_memory_booked_bytes", "Memory that the user's running jobs have booked.", "mem")
    yield each("user_memory_used_bytes", "Memory that the user's running jobs use.", "mem_used")
    yield of_load("user_gpus_booked", "Cards that the user's running jobs have, whole or in part.", "gpus")
    yield of_load("user_fair_share_use_seconds", "The user's recent use, as fair share counts it.", "use")


def _users_so_far(users: Sequence[api.UserMeasures]) -> Iterator[Metric]:
    ends = (([user.user, outcome], getattr(user.ended, outcome)) for user in users for outcome in api.OUTCOMES)
    yield _family("attempts", "Attempts that have ended.", ["user", "outcome"], ends, CounterMetricFamily)
    waits = SummaryMetricFamily("spooler_wait_seconds", "How long ended attempts had waited.", labels=["user"])
    for user in users:
        waits.add_metric([printable(user.user)], user.waits, user.wait)
    yield waits
    for field, (name, text) in _HOURS.items():
        hours = ((user.user, getattr(user.ended, field)) for user in users)
        seconds = (([user], number and round(number * 3600, 3)) for user, number in hours)
        yield _family(f"user_{name}_seconds", text, ["user"], seconds, CounterMetricFamily)
