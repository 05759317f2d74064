"""Defines ``Spool``, the executor whose calls run as jobs.

Users' pickles name ``Spool``, ``reattach`` and ``_reopen``, so they must not be moved or renamed.
"""

import contextlib
import copy
import copyreg
import inspect
import math
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, KeysView, Sequence, Set, ValuesView
from concurrent import futures
from datetime import date, timedelta
from functools import partial
from typing import Any, ClassVar, Literal, TypeVar

from spooler.client.batching import SubmitBatcher
from spooler.client.defaults import completed, defaults_for, naming_in_refusal
from spooler.client.drops.function import Call, drop_call
from spooler.client.drops.own_sources import DEFAULT_CAP
from spooler.client.drops.write import drop_command
from spooler.client.job import Job, JobList
from spooler.client.preflight import warnings_for
from spooler.client.spool_client import SpoolClient
from spooler.client.subscriber import log
from spooler.client.sweep import Sweep, Task
from spooler.model.backports import Self
from spooler.model.errors import SpoolError, quote
from spooler.model.layout import find_spool
from spooler.model.options import Options, find_option, parse_options
from spooler.model.selector import parse_selector
from spooler.model.states import State
from spooler.model.status import Status
from spooler.model.units import parse_size

_RECHECK_AFTER = 1.0  # seconds; a loop that submits one command many times need not check it each time

_T = TypeVar("_T")


class _Scope:
    """The jobs that one executor's ``shutdown`` covers: its own, and those of executors made by its ``options``."""

    def __init__(self) -> None:
        self.is_shut = False
        self.live: set[Job[Any]] = set()
        self.submitting = 0


class SubmitHook:
    """Intercepts the submits and look-ups of every ``Spool`` in this process.

    This default changes nothing. A workflow's run installs its own as ``current``, to track its steps or to run them
    inline.
    """

    current: ClassVar["SubmitHook"]

    def submit(
        self, client: SpoolClient, options: Options, call: Call | None, submit_to_spool: Callable[[], Job[Any]]
    ) -> Job[Any]:
        """Returns the future for a submit. ``call`` is None for a command."""
        return submit_to_spool()

    def find(self, job: str) -> Job[Any] | None:
        """Returns a job that only the hook knows of, or None to have the spool asked."""
        return None


SubmitHook.current = SubmitHook()


class Spool(futures.Executor):
    """A ``concurrent.futures.Executor`` that runs Python calls, and commands, as jobs on a spool.

        spool = Spool().options(cpus=4, mem="8G", time="2h")
        job = spool.submit(train, lr=0.1)
        print(job.id, job.result())

    The jobs go on when this process ends, and ``job`` finds them again from any other.

    ``path`` is the spool's folder. The default is $SPOOL_DIR, or else the shared spool, or else your personal one.

    ``max_workers`` is how many of this executor's jobs and tasks may run at once.

    ``snapshot`` is whether your project's own modules are copied at each submit, so that later edits do not reach jobs
    that wait. A size such as "200M" also sets the most that the copy may come to.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None = None, *, max_workers: int | None = None, snapshot: bool | str = True
    ) -> None:
        if max_workers is not None and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        self._pool = (os.urandom(8).hex(), min(int(max_workers), 1_000_000)) if max_workers else None
        self._client = SpoolClient(find_spool(os.fspath(path or "")), partial(log.warning, "%s"))
        self._given_path = os.fspath(path) if path else None
        self._last_check: tuple[Options | None, float] = None, 0
        self._warned: set[str] = set()
        self._batcher = SubmitBatcher(self._client)
        self._options = Options()
        self._scopes: tuple[_Scope, ...] = (_Scope(),)
        self._changed = threading.Condition()
        try:
            self._snapshot_cap = (
                (DEFAULT_CAP if snapshot else None) if isinstance(snapshot, bool) else parse_size(snapshot)
            )
        except ValueError as error:
            raise SpoolError(f"snapshot = {quote(snapshot)} {error}") from None

    def options(self, **options: Any) -> Self:
        """Returns an executor on the same spool whose jobs also have these options. This one is not changed.

        The options are those of ``spoolctl submit``, such as ``name``, ``cpus``, ``mem``, ``gpus``, ``time`` and
        ``retries``. ``after`` and ``after_any`` also take Job objects. A value of None removes an option.
        What they leave open is taken from your defaults.toml, apart from what ``no_default`` names.
        """
        for key in options.keys() & {"after", "after_any"}:
            jobs = options[key] if isinstance(options[key], list | tuple | set) else [options[key]]
            options[key] = [
                j._reference_in(self._client.layout) if isinstance(j, Job) else j for j in jobs if j
            ] or None
        kept = self._options.given()
        for key in options:
            if options[key] is None:
                kept.pop(find_option(key), None)
        other = copy.copy(self)
        other._options = Options(**kept).overridden_by(
            parse_options({k: v for k, v in options.items() if v is not None})
        )
        other._scopes = (*self._scopes, _Scope())
        return other

    def submit(self, fn: Callable[..., _T] | None = None, /, *args: Any, **kwargs: Any) -> Job[_T]:
        """Queues the call ``fn(*args, **kwargs)``, and returns its Job once that is safe on the disk.

        A Job among the arguments is replaced by its result, and the new job waits for it. To run a command instead, set
        the option ``command`` and pass no arguments.
        """
        if fn is None and not args and not kwargs and self._options.command:
            defaults = defaults_for(self._options, self._client)
            return self._submit_drop(partial(self._drop_command, defaults), self._options, defaults)
        if self._options.chunksize:
            raise SpoolError("chunksize is for map and sweep; submit makes a single call")
        return self._call(self._options, Call(self._checked(fn), args, kwargs))

    def sweep(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Sweep:
        """Queues one job that calls ``fn`` for each combination of the keywords that list values.

        ``sweep(train, data, lr=[0.1, 0.01], seed=range(3))`` makes six calls. The other arguments go to every call as
        they are. Strings, dicts, tables and matrices count as single values.
        """
        axes = {name: _listed(values) for name, values in kwargs.items() if _is_axis(values)}
        if not axes:
            raise TypeError("sweep() needs a keyword with a list of values, such as lr=[0.1, 0.01]")
        if empty := [name for name, values in axes.items() if not values]:
            raise ValueError(f"{empty[0]} has no values, so there is nothing to run")
        if signature := _signature(self._checked(fn)):
            signature.bind(*args, **kwargs)  # one error now, and not one in each task
        _warn_of_data_as_axis(args, kwargs, axes)
        same = {name: value for name, value in kwargs.items() if name not in axes}
        sweep = self._call(self._options, Call(fn, args, same, axes, is_grid=True))
        assert isinstance(sweep, Sweep)
        return sweep

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | Literal["auto"] | None = None,
        buffersize: int | None = None,
    ) -> Iterator[_T]:
        """Queues one sweep that calls ``fn`` on the items of the iterables, and returns its values in order.

        ``chunksize`` is how many calls each task makes, and with "auto" that goes by how long they take. ``timeout`` is
        in seconds from now, for all the values. ``buffersize`` has no effect, since the sweep is submitted whole. The
        sweep goes on if the iterator is dropped or raises.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        if isinstance(chunksize, str):
            chunksize = parse_options({"chunksize": chunksize}).chunksize
        elif chunksize is not None and chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        chunksize = chunksize or self._options.chunksize or defaults_for(self._options, self._client, True).chunksize
        options = self._options._replace(chunksize=chunksize)
        columns = (
            [_listed(iterables[0])] if len(iterables) == 1 else list(zip(*zip(*iterables, strict=False), strict=True))
        )
        if not columns or not columns[0]:
            with self._submitting():
                return iter(())
        axes = dict(zip(_parameter_names(self._checked(fn), len(columns)), columns, strict=True))
        sweep = self._call(options, Call(fn, (), {}, axes))
        assert isinstance(sweep, Sweep)
        return sweep._values(len(columns[0]), options.chunksize or 1, deadline)

    def job(self, job: int | str, /) -> Job[Any]:
        """Returns the future of an existing job, named by its id, "ID.TASK", ticket or name.

        A name means your newest job of that name. A sweep comes as a Sweep.
        """
        if isinstance(job, float):
            raise TypeError(f'write a task as text, "{job}", since 17.10 would be 17.1')
        if found := SubmitHook.current.find(str(job)):
            return found
        self._batcher.catch_up()
        (status,) = self._client.find([str(job)])
        return self._future(status, bool(status.tasks))

    def jobs(
        self,
        *,
        name: str | None = None,
        state: str | Iterable[str] = (),
        since: str | date | timedelta | None = None,
        until: str | date | timedelta | None = None,
        user: str | None = None,
        mine: bool = False,
    ) -> list[Job[Any]]:
        """Returns the futures of your jobs that match, however old, in order of id.

        The keywords are the selectors of ``spoolctl``, as in ``jobs(name="lr-*", state="failed", since="tuesday")``.
        ``user`` reaches another user's jobs. Root on a shared spool gets everyone's.
        """
        where = parse_selector(user, mine, name, [state] if isinstance(state, str) else state, since, until)
        self._batcher.catch_up()
        return JobList(self._future(job, bool(job.tasks)) for job in self._client.select(where, list(State)))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuses further submits, and with ``wait`` waits for the jobs to end.

        ``cancel_futures`` first cancels the jobs and tasks that have not started. All this covers the jobs submitted
        through this executor, or through one that its ``options`` made.
        """
        scope = self._scopes[-1]
        with self._changed:
            scope.is_shut = True
            self._changed.wait_for(lambda: not scope.submitting)
            live = list(scope.live)
        for job in sorted(live, key=lambda job: job._status.id or math.inf, reverse=True) if cancel_futures else ():
            if isinstance(job, Sweep):
                job._cancel_what_waits()
            else:
                job.cancel()
        if wait:
            futures.wait(live)

    def __repr__(self) -> str:
        return f"<Spool {self._client.layout.root}>"

    def __reduce__(self) -> Any:
        return _reopen, (str(self._client.layout.root), self._snapshot_cap, self._pool, self._options.spelled())

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def _checked(self, fn: Callable[..., _T] | None) -> Callable[..., _T]:
        """Returns ``fn`` after checking that it is callable and that the options suit a function."""
        if not callable(fn):
            raise TypeError(f"the first argument must be a function, not {type(fn).__name__}")
        if name := self._options.inapplicable(is_function=True):
            if name == "snapshot":
                raise SpoolError("the option snapshot is for commands; a function's modules are saved without it")
            raise SpoolError(f"the option {name} is for commands; give submit() no function, or use sweep()")
        return fn

    def _drop_command(self, defaults: Options) -> str:
        """Writes the drop for the option ``command``, and gives each of ``spoolctl submit``'s warnings once."""
        found: list[str] = []
        options, when = self._last_check
        if options is not self._options or time.monotonic() - when > _RECHECK_AFTER:
            self._last_check = self._options, time.monotonic()
            # Before the job can start and change its files.
            found = warnings_for(self._options, spool=self._given_path, defaults=defaults)
        ticket = drop_command(self._client.layout, completed(self._options, defaults), self._pool)
        for warning in found:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("%s", warning)
        return ticket

    def _call(self, own: Options, call: Call) -> Job[Any]:
        defaults = defaults_for(own, self._client, is_function=True, passed_over=() if call.axes else ["chunksize"])
        options = completed(own, defaults)
        return self._submit_drop(
            lambda: drop_call(self._client.layout, options, call, self._snapshot_cap, self._pool), own, defaults, call
        )

    @contextlib.contextmanager
    def _submitting(self) -> Iterator[None]:
        """Counts a submit as under way, so that ``shutdown`` waits for it. Raises after a shutdown."""
        with self._changed:
            if any(scope.is_shut for scope in self._scopes):
                raise RuntimeError("cannot schedule new futures after shutdown")
            for scope in self._scopes:
                scope.submitting += 1
        try:
            yield
        finally:
            with self._changed:
                for scope in self._scopes:
                    scope.submitting -= 1
                self._changed.notify_all()

    def _submit_drop(
        self, drop: Callable[[], str], own: Options, defaults: Options, call: Call | None = None
    ) -> Job[Any]:
        """Submits a job through the hook and keeps its future for ``shutdown``. ``drop`` writes the drop."""
        options = completed(own, defaults)

        def submit_to_spool() -> Job[Any]:
            ticket = drop()
            with naming_in_refusal(defaults):
                if options.is_sweep or (call and call.axes):
                    return self._future(self._client.submitted(ticket), is_sweep=True)
                status, is_deferred = self._batcher.submitted(ticket, options)
            return Job(self._client, status, is_deferred)

        with self._submitting():
            job = SubmitHook.current.submit(self._client, options, call, submit_to_spool)
            for scope in self._scopes:
                scope.live.add(job)
                job.add_done_callback(scope.live.discard)
            return job

    def _future(self, status: Status, is_sweep: bool) -> Job[Any]:
        return (Sweep if is_sweep else Job if status.task is None else Task)(self._client, status)


def reattach(path: str, job: int | str) -> Job[Any]:
    """Rebuilds a pickled Job. Users' pickles name this function, so it must not be moved or renamed."""
    return Spool(path).job(job)


def pickle_by_id(*classes: type[Job[Any]]) -> None:
    """Makes instances of these classes pickle, and copy, as a call of ``reattach``. Every release can load that.

    ``Job.__reduce__`` cannot do this, because ``reattach`` needs Spool and Spool needs Job. ``copyreg`` goes by the
    exact class, so each subclass of Job that users can get hold of must be passed here.
    """
    for each in classes:
        copyreg.pickle(each, lambda job: (reattach, (str(job._client.layout.root), job.id)))


pickle_by_id(Job, Sweep, Task)


def _reopen(path: str, snapshot_cap: int | None, pool: tuple[str, int] | None, options: dict[str, Any]) -> Spool:
    """Rebuilds a pickled Spool. Users' pickles name this function, so it must not be moved or renamed."""
    spool = Spool(path).options(**options)
    spool._snapshot_cap, spool._pool = snapshot_cap, pool
    return spool


def _is_axis(value: object) -> bool:
    """Returns whether a sweep goes through this value's items. A table or a matrix counts as a single value."""
    is_listing = isinstance(value, Sequence | Set | KeysView | ValuesView | Iterator)
    return (is_listing and not isinstance(value, str | bytes | bytearray)) or getattr(value, "ndim", None) == 1


def _warn_of_data_as_axis(args: Sequence[Any], kwargs: dict[str, Any], axes: dict[str, Sequence[Any]]) -> None:
    """Warns of an axis that looks like one column of a data set, such as the labels beside a matrix of samples."""
    given = {f"argument {number}": value for number, value in enumerate(args, 1)} | kwargs
    for name, values in axes.items():
        is_array = hasattr(kwargs[name], "ndim")
        for other, value in given.items() if len(values) > 1 and (is_array or type(kwargs[name]) is list) else ():
            if other != name and _rows_in(value) == len(values) and (is_array or getattr(value, "ndim", 0) > 1):
                warnings.warn(
                    f"sweep() makes a call for each of the {len(values)} values of {name}, and {other} has as many; "
                    f"write {name}=[{name}] to pass it whole, or {name}=iter({name}) if you mean to sweep over it",
                    stacklevel=3,
                )
                break


def _rows_in(value: object) -> int | None:
    """Returns the length of an array, a table or a list. A sparse matrix has a shape, but refuses ``len``."""
    if isinstance(shape := getattr(value, "shape", None), tuple):
        return shape[0] if shape else None
    return len(value) if isinstance(value, list | tuple) else None


def _listed(values: Iterable[Any]) -> Sequence[Any]:
    return values if isinstance(values, range) else list(values)


def _signature(fn: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(fn, follow_wrapped=False)
    except (ValueError, TypeError):
        return None


def _parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    """Returns names for the first ``count`` positional arguments of ``fn``, to label the inputs of a map."""
    parameters = signature.parameters.values() if (signature := _signature(fn)) else ()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return names[:count] if len(names) >= count else [f"arg{index}" for index in range(count)]
