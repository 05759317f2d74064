"""Reads a job's processes from /proc as a tree, with what each would do about a signal.

It reads nothing of a process's memory, such as its command line, since that can hang.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import signal
from collections.abc import Iterable

from .. import term_mark
from . import procfs, step_mark

_SHELLS = re.compile(r"(ba|da|a|k|mk|z|c|tc|fi)?sh[\d.-]*|busybox")
_PYTHONS = re.compile(r"(platform-)?python|pypy")
_LOADER_WORKER = "pt_data_worker"


class Node:
    """One process, as it was when the tree was read."""

    def __init__(self, facts: procfs.Facts, status: dict[str, str], program: str) -> None:
        self.process = facts.process
        self.pid = facts.process.pid
        self.parent = facts.parent
        self.children: list[Node] = []
        self.is_fork = facts.is_fork
        self.leads_group = facts.group == self.pid
        self.has_threads = status["Threads"] != "1"
        self.caught = _signals_in(status["SigCgt"])
        self.ignored = _signals_in(status["SigIgn"]) - _signals_in(status["SigBlk"])
        self.is_shell = bool(_SHELLS.fullmatch(program))
        self.is_interactive_shell = self.is_shell and facts.has_terminal and signal.SIGTTOU in self.ignored
        """Whether it is a shell with job control. That ignores SIGTERM, and ends on SIGHUP, which it passes on.

        A batch script under ``bash -i`` has no terminal, and is none: it may have a trap for SIGTERM.
        """
        self.is_python = bool(_PYTHONS.match(program))
        self.is_loader_worker = status["Name"] == _LOADER_WORKER
        """Whether it is a worker of PyTorch's DataLoader, which catches SIGTERM only to die of it."""
        self.is_srun = status["Name"] == step_mark.NAME and not self.is_fork
        """Whether it is our ``srun``, whose children are its tasks, but for a helper."""
        self.is_srun_helper = status["Name"] == step_mark.HELPER
        self.listens = signal.SIGTERM in self.caught and not self.is_loader_worker
        self.reads_stopping = self.listens and term_mark.is_in(self.caught)
        self.listeners_beneath: list[Node] = []
        """The listeners among its descendants that have no other listener between it and them."""
        self.has_python_beneath = False
        """Whether a Python process listens somewhere beneath it, other than a fork of a listener."""
        self.has_reader_beneath = False
        """Whether a process beneath it reads ``stopping``."""

    @property
    def has_listener(self) -> bool:
        return self.listens or bool(self.listeners_beneath)

    @property
    def tasks(self) -> list[Node]:
        """The tasks of an ``srun``. Any other process has none."""
        return [child for child in self.children if not child.is_srun_helper] if self.is_srun else []

    @property
    def is_in_background(self) -> bool:
        """Whether a shell script has started it with ``&``, which makes it ignore SIGQUIT."""
        return signal.SIGQUIT in self.ignored

    def _take_in(self, child: Node) -> None:
        self.children.append(child)
        self.listeners_beneath += [child] if child.listens else child.listeners_beneath
        is_python = child.reads_stopping or (child.listens and child.is_python and not (child.is_fork and self.listens))
        self.has_python_beneath |= is_python or child.has_python_beneath
        self.has_reader_beneath |= child.reads_stopping or child.has_reader_beneath


def read(pids: Iterable[int]) -> list[Node]:
    """Returns the roots of the tree that those of these processes make which still exist."""
    nodes = {node.pid: node for node in map(_read_one, pids) if node}
    children: dict[int, list[Node]] = {}
    for node in nodes.values():
        children.setdefault(node.parent, []).append(node)
    roots = [node for node in nodes.values() if node.parent not in nodes]
    top_down = list(roots)
    for node in top_down:
        top_down += children.get(node.pid, ())
    for node in reversed(top_down[len(roots) :]):
        nodes[node.parent]._take_in(node)
    return roots


def _read_one(pid: int) -> Node | None:
    if not (facts := procfs.facts_of(pid)):
        return None
    try:
        with open(f"/proc/{pid}/status", errors="replace") as file:
            status = {key: value.strip() for key, _, value in (line.partition(":") for line in file)}
        program = status["Name"]  # for a script this is the script's name, so it is the second choice
        with contextlib.suppress(OSError):
            program = os.path.basename(os.readlink(f"/proc/{pid}/exe")).removesuffix(" (deleted)")
        return Node(facts, status, program)
    except (OSError, KeyError):
        return None


@functools.lru_cache(maxsize=64)
def _signals_in(mask: str) -> frozenset[int]:
    bits = int(mask, 16)
    return frozenset(number + 1 for number in range(bits.bit_length()) if bits >> number & 1)
