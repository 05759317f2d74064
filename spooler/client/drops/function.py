"""Writes the drop for a Python call, or for a sweep of calls."""

import functools
import math
import os
import pickle
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import cloudpickle

from spooler.client.drops.snapshot import Project
from spooler.client.drops.write import commit_drop, new_drop, own_environment, with_absolute_paths
from spooler.client.job import Job
from spooler.executor import results
from spooler.executor.serialization import exceptions, pickles, sweep_inputs
from spooler.model.errors import SpoolError
from spooler.model.layout import Layout
from spooler.model.options import Options
from spooler.model.sweep import MAX_TASKS, parse_array

_NO_FILE = "<dynamic-code>"  # what cloudpickle puts for a file's name, which leaves tracebacks without their lines

_project = Project()
os.register_at_fork(after_in_child=lambda: Project.__init__(_project))  # another thread may have held its lock


@dataclass(frozen=True)
class Call:
    """A function with its arguments.

    For a sweep, ``axes`` has the values of each input that varies. They are combined in every way if ``is_grid``, and
    otherwise taken side by side, as by ``zip``.
    """

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    axes: dict[str, Sequence[Any]] | None = None
    is_grid: bool = False

    @property
    def count(self) -> int:
        lengths = list(map(len, (self.axes or {}).values()))
        return math.prod(lengths if self.is_grid else lengths[:1])


class _CallPickler:
    """Pickles the parts of a call, and collects what the drop needs to know about them.

    ``jobs`` are the Jobs among the values, which become dependencies. ``names`` and ``origins`` are the names that the
    pickled code uses and the files that it comes from, which decide what goes into the snapshot.
    """

    def __init__(self, layout: Layout) -> None:
        self.jobs: dict[str, None] = {}
        self.names: set[str] = set()
        self.origins: set[str] = set()
        self._layout = layout

    def dump(self, value: object, file: BinaryIO, what: str) -> None:
        try:
            pickles.dump(value, file, parsl=False, reducer=self._reduce)
        except pickles.Unpicklable as error:
            cause = error.__cause__ or error
            if isinstance(cause, SpoolError) or not isinstance(cause, Exception):
                raise cause from None
            raise pickle.PicklingError(f"{what} cannot be pickled: {exceptions.summary(cause)}") from cause

    def _reduce(self, found: object) -> Any:
        if issubclass(type(found), Job):
            assert isinstance(found, Job)
            self.jobs[reference := found._reference_in(self._layout)] = None
            return results.result_of, (reference,)
        if type(found) is types.CodeType:
            texts = (*found.co_names, *(text for text in found.co_consts if isinstance(text, str) and len(text) < 200))
            self.names.update(part for text in texts for part in text.split("."))
            self.origins.add(found.co_filename)
            make, fields = cloudpickle.Pickler.dispatch_table[types.CodeType](found)
            return make, tuple(
                found.co_filename if isinstance(field, str) and field == _NO_FILE else field for field in fields
            )
        return None


def drop_call(
    layout: Layout, options: Options, call: Call, snapshot_cap: int | None, pool: tuple[str, int] | None
) -> str:
    """Writes the drop for a call, and returns its ticket once it is safe on the disk."""
    options = with_absolute_paths(options._replace(name=options.name or name_of(call.function)))
    chunksize, pickler = options.chunksize or 1, _CallPickler(layout)
    if call.axes:
        options = options._replace(array=_array(options, math.ceil(call.count / chunksize)))
    with new_drop(layout) as folder:
        argument = {"args": list(call.args), "kwargs": dict(call.kwargs)}
        with open(folder.function, "xb") as file:
            pickler.dump(call.function, file, "the function")
        with open(folder.argument, "xb") as file:
            pickler.dump(argument, file, "an argument")
        if call.axes:
            with open(folder.inputs, "xb") as file:
                sweep_inputs.write(
                    file, call.axes, call.is_grid, chunksize, lambda part: pickler.dump(part, file, "an input")
                )
        _project.snapshot(pickler.names, pickler.origins, snapshot_cap).put(folder.sources, 0o400)
        options = options._replace(after=(*options.after, *pickler.jobs))
        return commit_drop(folder, options, own_environment(), sys.executable, pool=pool, is_one_of_many=True)


def _array(options: Options, tasks: int) -> str:
    """Returns the ``array`` option for a sweep of so many tasks, keeping the user's limit on how many run at once."""
    given = parse_array(options.array) if options.array else None
    if given and given.numbers:
        raise SpoolError('the inputs number the tasks, so array can only limit them; write array="%4"')
    if tasks > MAX_TASKS:
        raise SpoolError(f"the sweep has more than {MAX_TASKS} tasks; give it a chunksize")
    return f"0-{tasks - 1}" + (f"%{given.at_once}" if given else "")


def name_of(function: object) -> str:
    """Returns the default name for a job that calls this function."""
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")[:200] or "call"
