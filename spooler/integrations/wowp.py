"""Runs a WOW:-P workflow, with each firing (one run of an actor) as a job."""

import sys
import threading
import types
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from spooler.client.spool import Spool
from spooler.model.errors import SpoolError, quote, suggest
from spooler.model.extras import needs

# wowp imports each back end that it finds and warns of the others. Importing mpi4py starts MPI in this process.
_hidden = [name for name in ("distributed", "ipyparallel", "mpi4py") if name not in sys.modules]
try:
    sys.modules.update(dict.fromkeys(_hidden))  # type: ignore[arg-type]
    with needs("workflow"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from wowp.actors.mapreduce import Map
        from wowp.components import Component
        from wowp.schedulers import LinearizedScheduler
finally:
    for _name in _hidden:
        del sys.modules[_name]


def fire(workflow: Any, inputs: Mapping[str, Any], spool: Spool, in_threads: bool) -> dict[str, deque[Any]]:
    """Runs the workflow on these inputs, and returns the values that reached each of its output ports."""
    ports, scheduler = workflow.inports, _Scheduler(spool, in_threads)
    if unknown := [name for name in inputs if name not in ports]:
        raise SpoolError(f"WORKFLOW has no input {quote(unknown[0])}; {suggest(unknown[0], ports.keys())}")
    for name, port in ports.items():
        is_needed = type(port.owner).can_run is Component.can_run and port.isempty() and not port.isconnected()
        if name in inputs:
            scheduler.put_value(port, inputs[name])
        elif is_needed:
            raise SpoolError(f"WORKFLOW lacks the input {name}; give it with -a {name} VALUE")
    scheduler.execute()
    return {port.name: port.pop_all() for port in workflow.outports}


class _Scheduler(LinearizedScheduler):  # type: ignore[misc]
    """A wowp scheduler that fires different actors side by side.

    Each actor takes its values in order, one firing at a time.
    """

    def __init__(self, spool: Spool, in_threads: bool) -> None:
        super().__init__()
        self._spool, self._in_threads = spool, in_threads

    def copy(self) -> "_Scheduler":
        return _Scheduler(self._spool, self._in_threads)

    def execute(self) -> None:
        firing: dict[Future[Any], Any] = {}
        busy: set[Any] = set()
        pending: defaultdict[Any, deque[Any]] = defaultdict(deque)
        ended: SimpleQueue[Future[Any]] = SimpleQueue()

        def deliver(actor: Any) -> None:
            while pending[actor] and actor not in busy:
                port, value = pending[actor].popleft()
                if port.put(value):
                    future = self._fire(actor)
                    firing[future] = actor
                    busy.add(actor)
                    future.add_done_callback(ended.put)

        while self.execution_queue or firing:
            if self.execution_queue:
                port, value = self.execution_queue.pop()
                actor = port.owner
                pending[actor].append((port, value))
            else:
                future = ended.get()
                actor = firing.pop(future)
                busy.remove(actor)
                self._pass_on(actor, future.result())
            deliver(actor)

    def _fire(self, actor: Any) -> Future[Any]:
        """Starts one firing: as a job, or in this process for a system actor or one that may keep state."""
        actor.scheduler = self
        args, kwargs = actor.get_run_args()
        # An ordinary method may keep state in its actor, which lives in this process, so it cannot be a job.
        if not actor.system_actor and getattr(actor.run, "__self__", None) is not actor:
            return self._spool.options(name=str(actor.name)).submit(_portable(actor.run), *args, **kwargs)
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(actor.run(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        if self._in_threads and isinstance(actor, Map):  # it waits for the jobs of its items
            threading.Thread(target=run, daemon=True).start()
        else:
            future.set_result(actor.run(*args, **kwargs))
        return future

    def _pass_on(self, actor: Any, outputs: Any) -> None:
        """Puts the values that an actor returned on its output ports."""
        if outputs and not hasattr(outputs, "items"):
            raise SpoolError(f"the actor {actor.name} returned a {type(outputs).__name__}; return {{port: value}}")
        for name, value in outputs.items() if outputs else ():
            if name not in actor.outports:
                advice = suggest(str(name), actor.outports.keys())
                raise SpoolError(f"the actor {actor.name} has no output port {quote(name)}; {advice}")
            actor.outports[name].put(value)
            self.on_outport_put_value(actor.outports[name])


def _portable(run: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a copy of one of wowp's own functions, and any other function as it is.

    The copy is pickled by value, which spares each job the import of wowp.
    """
    if isinstance(run, types.FunctionType) and run.__module__.startswith("wowp."):
        return types.FunctionType(run.__code__, run.__globals__, None, run.__defaults__, run.__closure__)
    return run
