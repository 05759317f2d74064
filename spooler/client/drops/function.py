"""Writes the drop for a Python call, or for a sweep of calls."""

import functools
import math
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from spooler.client.drops import definitions, process_state
from spooler.client.drops.code_survey import CodeSurvey
from spooler.client.drops.module_changes import ModuleChanges
from spooler.client.drops.own_sources import Project
from spooler.client.drops.write import commit_drop, new_drop, own_environment, with_absolute_paths
from spooler.client.job import Job
from spooler.client.subscriber import log
from spooler.executor import results
from spooler.executor.serialization import call_context, exceptions, pickles, sweep_inputs
from spooler.executor.serialization.call_context import Context
from spooler.executor.system import claims
from spooler.model.errors import SpoolError
from spooler.model.layout import JobFolder, Layout
from spooler.model.options import Options
from spooler.model.sweep import MAX_TASKS, parse_array

_project, _script, _module_changes = Project(), definitions.Script(), ModuleChanges()


def _reset_caches() -> None:
    """Starts the caches afresh in a forked process, since another thread may have held their locks."""
    for cache in (_project, _script, _module_changes):
        type(cache).__init__(cache)  # type: ignore[arg-type]


os.register_at_fork(after_in_child=_reset_caches)


@dataclass(frozen=True)
class Call:
    """A function with its arguments.

    For a sweep, ``axes`` has the values of each input that varies. They are combined in every way if ``is_grid``, and
    otherwise taken side by side, as by ``zip``. ``reducer`` may pickle some of the objects in its own way.
    """

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    axes: dict[str, Sequence[Any]] | None = None
    is_grid: bool = False
    reducer: pickles.Reducer | None = None

    @property
    def count(self) -> int:
        lengths = list(map(len, (self.axes or {}).values()))
        return math.prod(lengths if self.is_grid else lengths[:1])


class _CallPickler:
    """Pickles the parts of a call, and collects what the drop needs to know about them.

    ``jobs`` are the Jobs among the values, which become dependencies. ``survey`` is of the pickled code.
    """

    def __init__(self, layout: Layout, reducer: pickles.Reducer | None) -> None:
        self._reducer = reducer
        self.jobs: dict[str, None] = {}
        self.survey = CodeSurvey()
        self._last: object = None
        self._layout = layout

    def dump(self, value: object, file: BinaryIO, what: str) -> None:
        try:
            pickles.dump(value, file, parsl=False, reducer=self._reduce)
        except pickles.Unpicklable as error:
            cause = error.__cause__ or error
            if isinstance(cause, SpoolError) or not isinstance(cause, Exception):
                raise cause from None
            raise pickle.PicklingError(
                f"{what} cannot be pickled: {exceptions.summary(cause)}; {self._remedy()}"
            ) from cause

    def _remedy(self) -> str:
        """Says what to do about the object at which the pickling stopped, by its name if it is a global."""
        for function in self.survey.functions:
            for name in self.survey.globals & function.__globals__.keys():
                if function.__globals__[name] is self._last:
                    return f"create the global {name} inside the function that uses it, or in a module that you import"
        return "create that object inside the function, and pass what it is made from, such as a path or a list"

    def _reduce(self, found: object, usual: Callable[[object], Any]) -> Any:
        self._last = found
        if issubclass(type(found), Job):
            assert isinstance(found, Job)
            self.jobs[reference := found._reference_in(self._layout)] = None
            return results.result_of, (reference,)
        if self._reducer:
            return self._reducer(found, lambda found: self.survey.reduce(found, usual))
        return self.survey.reduce(found, usual)


def drop_call(
    layout: Layout, options: Options, call: Call, snapshot_cap: int | None, pool: tuple[str, int] | None
) -> str:
    """Writes the drop for a call, and returns its ticket once it is safe on the disk."""
    options = with_absolute_paths(options._replace(name=options.name or name_of(call.function)))
    chunksize = None if options.chunksize == "auto" else options.chunksize or 1
    pickler = _CallPickler(layout, call.reducer)
    if call.axes:
        options = options._replace(array=_array(options, math.ceil(call.count / (chunksize or 1))))
    with new_drop(layout) as folder:
        argument = {"args": list(call.args), "kwargs": dict(call.kwargs)}
        with open(folder.at(JobFolder.function), "xb", opener=_open_private) as function_file:
            pickler.dump(call.function, function_file, "the function")
            with open(folder.at(JobFolder.argument), "xb") as file:
                pickler.dump(argument, file, "an argument")
            if call.axes:
                with open(folder.inputs, "xb") as file:
                    dump = functools.partial(pickler.dump, file=file, what="an input")
                    sweep_inputs.write(file, call.axes, call.is_grid, chunksize, dump)
                if not chunksize:
                    claims.create(folder.where, call.count)
            function_file.write(call_context.encode(_context_for(pickler.survey)))
        sources = _project.save(pickler.survey.names, pickler.survey.origins, snapshot_cap)
        sources.put(folder.at(JobFolder.sources), 0o400)
        options = options._replace(after=(*options.after, *pickler.jobs))
        return commit_drop(layout, folder, options, own_environment(), sys.executable, pool=pool, is_one_of_many=True)


def _open_private(path: str, flags: int) -> int:
    """Creates a file for its owner alone. A call's context has globals that the user did not choose to send."""
    return os.open(path, flags, 0o600)


def _context_for(survey: CodeSurvey) -> Context:
    """Returns the context of a call with the surveyed code, and warns of the state that the job will lack."""
    attributes = _changed_attributes()
    if seed := process_state.lost_seed(survey):
        _warn_once(
            f"{seed}() was called in this process, but each job draws from a new seed; "
            "for the same numbers on each run, call it inside the function"
        )
    names = definitions.names_looked_up(survey)
    context = process_state.describe(survey)._replace(names=names, attributes=attributes)
    context = _script.add_to(context, [*names, *(name for *_, needs in attributes for name in needs)])
    for name, reason in (context.left_out or {}).items() if names else ():
        if name in names and survey.has_only_as_text(name):
            _warn_once(
                f"the function may look up the script's {name} as text, but that is not sent since {reason}; "
                "to send it, use it as a variable in the function"
            )
    return context


def _changed_attributes() -> list[tuple[str, tuple[str, ...], bytes, tuple[str, ...]]]:
    """Pickles what was changed in the project's modules, and warns of each value that cannot be sent."""
    attributes, incomplete = [], set()
    for (module, path), value in _module_changes.find().items():
        try:
            attributes.append((module, path, *definitions.pickle_part(path[-1], value, CodeSurvey())))
        except definitions.LeftOut as reason:
            incomplete.add(module)
            _warn_once(
                f"{module}.{'.'.join(path)} was changed after its import, but jobs get the value from the module's "
                f"file, since {reason}; if they need it, set it inside the function or pass it as an argument"
            )
    # A module's private names may belong together, as a model and the name that it was loaded by do.
    return [each for each in attributes if each[0] not in incomplete or not each[1][0].startswith("_")]


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _array(options: Options, tasks: int) -> str:
    """Returns the ``array`` option for a sweep of so many tasks, keeping the user's limit on how many run at once."""
    given = parse_array(options.array) if options.array else None
    if given and given.numbers:
        raise SpoolError('the inputs number the tasks, so array can only limit them; write array="%4"')
    if tasks > MAX_TASKS and options.has_auto_chunks:
        raise SpoolError(f'chunksize = "auto" takes at most {MAX_TASKS} calls; give a number')
    if tasks > MAX_TASKS:
        raise SpoolError(f"the sweep has more than {MAX_TASKS} tasks; give it a chunksize")
    return f"0-{tasks - 1}" + (f"%{given.at_once}" if given else "")


def name_of(function: object) -> str:
    """Returns the default name for a job that calls this function."""
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")[:200] or "call"
