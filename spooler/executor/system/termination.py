"""Gives a job's processes SIGTERM in an order that lets the job save its work first.

A **listener** is a process that catches SIGTERM. The outermost listeners are told first. Their helpers, such as data
loaders or a ``tee``, are told when those have gone. Without a listener, every process is told at once.

A **wrapper** is a process that only runs a listener: a shell, ``torchrun`` or ``mpirun``. Told first, it would die or
pass the signal on to the helpers. Left alone, it would go on to its next command once the listener exits. So it is
suspended, and told last. So is an interactive shell that runs anything, and it is told by SIGHUP. ``srun`` is
a wrapper too, but it runs on, since it carries its tasks' output. Each of its tasks is stopped as a job of its own is.

Whoever supervises the job runs this, be it the launcher or the daemon, and sends SIGKILL at the end of the grace.
"""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable, Iterable

from ..protocol import Process
from . import process_tree, procfs, step_mark
from .process_tree import Node

_LINGER = 0.1  # lets a "tee" write out what the listener printed last
_POLL, _FAST_POLL = 0.05, 0.005
_PATIENCE = 0.8
"""The part of the grace after which the programs that a listener runs are told too, in case it waits for them."""


class Termination:
    """One stop of one job. Call ``advance`` at ``due``, which is on the monotonic clock."""

    def __init__(self, find_processes: Callable[[], Iterable[int]]) -> None:
        self.due = 0.0
        self.was_noticed = False
        """False for as long as every process that was told ignores SIGTERM."""
        self._find_processes = find_processes
        self._began = time.monotonic()
        self._read_at = 0.0
        self._is_patient = True
        self._told: set[Process] = set()
        self._released: set[Process] = set()
        """The children that need not wait until their parent, which has been told, is gone."""
        self._watched: list[Process] = []
        """The processes that have been told, and whose end may be another's turn."""
        self._running_wrappers: dict[Process, list[Process]] = {}
        """The wrappers that are not suspended yet, with the listeners beneath each."""

    def advance(self, kill_at: float) -> None:
        """Tells the processes whose turn it is."""
        now = time.monotonic()
        for wrapper, listeners in list(self._running_wrappers.items()):
            if any(map(procfs.is_exiting, listeners)):
                del self._running_wrappers[wrapper]
                _send(wrapper, signal.SIGSTOP)
        if self._is_patient and now >= self._began + (kill_at - self._began) * _PATIENCE:
            self._is_patient, self._read_at = False, now
        if self._read_at == math.inf and not all(map(procfs.is_alive, self._watched)):
            self._read_at = now + _LINGER
        if now >= self._read_at:
            self._tell_next(process_tree.read(self._find_processes()))
        self.due = time.monotonic() + (_FAST_POLL if self._running_wrappers else _POLL)

    def _tell_next(self, roots: list[Node]) -> None:
        self._watched, self._running_wrappers = [], {}
        groups = [roots]
        for siblings in groups:
            for node in [node for node in siblings if node.has_listener] or siblings:
                if node.tasks:
                    _send(node.process, step_mark.JOB_IS_STOPPING)
                    groups += [[task] for task in node.tasks]
                    self._watched.append(node.process)
                elif node.process not in self._told and _is_wrapper(node):
                    self._hold(node)
                    groups.append(node.children)
                else:
                    self._tell(node)
                    groups.append([child for child in node.children if self._is_released(child)])
        self._read_at = math.inf if self._watched else time.monotonic() + _LINGER

    def _hold(self, wrapper: Node) -> None:
        """Suspends a wrapper. One that may serve its listeners, as torchrun's store does, runs until one exits."""
        listeners = [node.process for node in wrapper.listeners_beneath]
        if wrapper.listens and not wrapper.is_interactive_shell and (wrapper.has_threads or wrapper.is_python):
            self._running_wrappers[wrapper.process] = listeners
        else:
            _send(wrapper.process, signal.SIGSTOP)

    def _tell(self, node: Node) -> None:
        self._watched.append(node.process)
        if node.process not in self._told:
            self._told.add(node.process)
            self._released.update(child.process for child in _not_helpers(node))
            number = signal.SIGHUP if node.is_interactive_shell else signal.SIGTERM
            self.was_noticed |= number not in node.ignored
            _send(node.process, number, signal.SIGCONT)  # a suspended process cannot act on it

    def _is_released(self, child: Node) -> bool:
        is_program = not (child.is_fork or child.is_loader_worker)
        is_overdue = not self._is_patient and is_program and procfs.started_at(child.process) < self._began
        if is_overdue or child.reads_stopping or child.has_reader_beneath:
            self._released.add(child.process)
        return child.process in self._released


def _send(process: Process, *signals: int) -> None:
    if procfs.is_alive(process):
        procfs.send([process.pid], *signals)


def _is_wrapper(node: Node) -> bool:
    """Tells whether a process is there only to run a listener.

    This is asked only above Python code. Many servers catch SIGTERM too, and some then wait for their parent to go.
    """
    if node.is_interactive_shell:
        return bool(node.children)
    if not node.has_python_beneath or node.reads_stopping:
        return False
    if not node.listens:
        return True
    if node.is_shell:  # a trap waits for the foreground anyway, and may be how the background gets to hear of the stop
        return any(child.has_listener and not child.is_in_background for child in node.children)
    passes_signals_on = signal.SIGHUP in node.caught or signal.SIGQUIT in node.caught
    return passes_signals_on or any(child.leads_group and child.reads_stopping for child in node.children)


def _not_helpers(node: Node) -> list[Node]:
    """Returns the children that are told along with a process: for a listener, only those that it is waiting for."""
    if not node.listens:
        return node.children
    if node.is_shell:
        return [child for child in node.children if child.has_listener or not child.is_in_background]
    waited_for = procfs.child_waited_for(node.pid)
    awaited = [child for child in node.children if child.pid == waited_for]
    if awaited and awaited[0].has_listener:  # it is likely to wait for the others in turn
        return [child for child in node.children if child.has_listener]
    return awaited
