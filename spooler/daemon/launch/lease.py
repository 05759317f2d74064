"""Builds what a launcher is told of a lease, from the launch of its first task and without ``prepare`` for each."""

import json
import os
from collections.abc import Iterable, Mapping
from functools import cache

from spooler.daemon.store.job_spec import JobSpec
from spooler.daemon.store.outbox import Outbox
from spooler.executor.lease import Lease, LeasedTask
from spooler.executor.protocol import Launch
from spooler.model.directory import placeholder_values
from spooler.model.layout import Layout
from spooler.model.placeholders import fill, fill_command
from spooler.model.status import Status
from spooler.model.sweep import variable_of
from spooler.model.target import Key

_LEAST_TIME = 1.0
_MOST_INPUTS = 256 << 10
_HOLES = {
    "task": "%(task)d",
    "inputs": "%(inputs)s",
    "started": '"%(started)s"',
    "ended": '"%(ended)s"',
    "usage": '{"cpu_seconds": %(cpu_seconds)r, "peak_mem": %(peak_mem)d}',
}


def can_be_leased(task: Status, spec: JobSpec) -> bool:
    """Whether a sweep's tasks differ only in their folders, inputs and arguments, and need no care while short."""
    options = spec.options
    return not (
        task.booking.gpus
        or task.backend_group
        or task.preemptible
        or task.snapshot
        or (task.booking.time or _LEAST_TIME) < _LEAST_TIME
        or task.slurm is not None
        or spec.is_for_slurm
        or spec.cwd_pattern
        or options.output
        or options.error
        or options.signal
        or any(fill(text, placeholder_values("", task.id, 0, task.inputs)) != text for text in options.env.values())
    )


def lease_for(
    launch: Launch,
    completed: Status,
    spec: JobSpec,
    tasks: Iterable[tuple[int, Mapping[str, str] | None]],
    outbox: Outbox,
    layout: Layout,
    seconds: float,
) -> Lease | None:
    """The lease of these tasks, each with its inputs. ``completed`` is the first task as it would be on completing.

    It returns None if the launch is not what the lease would give for the first task.
    """
    bundle = outbox.boxes.folder(completed.name, completed.id).where
    first = placeholder_values(bundle, completed.id, completed.task, completed.inputs)
    # No argument has a NUL, so the parts between two of them are the names of placeholders.
    words = [word.split("\0") for word in fill_command(spec.words(), {name: f"\0{name}\0" for name in first})]
    program = launch.argv[: len(launch.argv) - len(words)]

    def argv_for(values: Mapping[str, str]) -> list[str]:
        return [*program, *(parts[0] if len(parts) == 1 else _filled(parts, values) for parts in words)]

    if argv_for(first) != launch.argv or any(first["dir"] in word for word in program):
        return None
    variables = [(variable_of(name), name) for name in first if name != "id"]
    leased, room = [], _MOST_INPUTS
    for number, inputs in tasks:
        values = placeholder_values(bundle, completed.id, number, inputs)
        env = {variable: values[name] for variable, name in variables}
        prefix = layout.launcher_socket_prefix(Key(completed.id, number), 1)
        argv, text = argv_for(values), json.dumps(inputs) if inputs else ""
        if (room := room - len(text) - sum(map(len, argv))) < 0:
            break
        leased.append(LeasedTask(number, values["dir"], argv, env, prefix, text))
    return Lease(seconds, first["dir"], leased, _format_of(completed), _own_umask())


def _filled(parts: list[str], values: Mapping[str, str]) -> str:
    return "".join(values[part] if index % 2 else part for index, part in enumerate(parts))


def _format_of(completed: Status) -> str:
    """The text of ``Status.encode``, with a hole for each value in which the tasks differ."""
    data = completed.to_json()
    text = json.dumps(data | {name: f"\0{name}" for name in _HOLES if name in data}).replace("%", "%%")
    for name, hole in _HOLES.items():
        text = text.replace(f'"{name}": "\\u0000{name}"', f'"{name}": {hole}')
    return f"{text}\n"


@cache
def _own_umask() -> int:
    """Reads it from /proc, since ``os.umask`` would change it for a moment, under the daemon's other threads too."""
    with open(f"/proc/{os.getpid()}/status", "rb") as file:
        return int(file.read().partition(b"\nUmask:")[2].split()[0], 8)
