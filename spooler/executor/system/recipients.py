"""Chooses which of a job's processes get a signal that is not a stop: its ``signal`` option, or one from its owner."""

from __future__ import annotations

import signal
from collections.abc import Iterable

from . import process_tree
from .process_tree import Node

CATCHERS = ""
"""The job's first process. If that would only die of the signal, the outermost ones that catch it."""
SCRIPT = "script"
"""The job's first process, and no other."""
SRUN = "srun"
"""Each task of ``srun``, with the same regard for what catches the signal. A job that runs none gets nothing."""
ALL = "all"
"""Every process but ``srun``, which would pass the signal on a second time."""


def choose(to: str, number: int, pids: Iterable[int], first: int) -> list[int]:
    """Returns the processes that are to get signal ``number``. ``pids`` are all of the job's."""
    if to == SCRIPT:
        return [first]
    nodes = process_tree.read(pids)
    if to == CATCHERS:
        return [pid for node in nodes if node.pid == first for pid in _catchers(node, number)] or [first]
    for node in nodes:
        nodes += node.tasks if node.is_srun else node.children
    if to == ALL:
        return [node.pid for node in nodes if not node.is_srun]
    tasks = [task for node in nodes for task in node.tasks if not task.is_srun]
    return list(dict.fromkeys(pid for task in tasks for pid in _catchers(task, number) or [task.pid]))


def _catchers(top: Node, number: int) -> list[int]:
    """Returns the outermost processes that catch a signal, from ``top`` down."""
    catchers, nodes = [], [top]
    for node in nodes:
        # For a trap on EXIT, bash catches every fatal signal, SIGVTALRM among them, and then dies of it.
        may_die = node.is_shell and signal.SIGVTALRM in node.caught
        if node.is_srun:
            catchers += [pid for task in node.tasks for pid in _catchers(task, number) or [task.pid]]
        elif number in node.caught and not may_die:
            catchers.append(node.pid)
        else:
            nodes += node.children
    return catchers
