"""Pickles a job's exception so that its reader can load it, with or without Spooler installed."""

from __future__ import annotations

import contextlib
import copyreg
import importlib
import io
import operator
import pickle
import sys
import traceback
from typing import Any, Callable

from ..paths import EXECUTOR_FOLDER
from ..protocol import Verdict
from . import pickles
from .version_check import ForeignCode

_PARSL_ERRORS = "parsl.app.errors"
_WRAPPER = "RemoteExceptionWrapper"


def is_parsl_wrapper(value: object) -> bool:
    return (type(value).__module__, type(value).__name__) == (_PARSL_ERRORS, _WRAPPER)


def summary(error: BaseException) -> str:
    """Returns the exception's type and message, on one line of at most 500 characters."""
    message = " ".join(_message(error).split())
    text = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return text if len(text) <= 500 else text[:497] + "..."


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<a message that cannot be shown>"


def unpicklable(error: pickles.Unpicklable) -> tuple[Verdict, Exception]:
    """Returns the verdict and the exception to report for a result that cannot be pickled."""
    reason = f"the function's result cannot be pickled: {summary(error.__cause__ or error)}"
    return Verdict(False, "unpicklable_result", reason), pickle.PicklingError(reason)


def report(error: Any, parsl: bool, is_reported: bool = False) -> tuple[bytes, str | None]:
    """Prints the traceback, unless ``is_reported`` says that this was done, and pickles the exception.

    It returns the pickle and None. If a RuntimeError had to take the exception's place, it returns the reason in place
    of None.
    """
    if is_parsl_wrapper(error):
        error = error.get_exception()
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(f"{EXECUTOR_FOLDER}/"):
        frames = frames.tb_next
    if isinstance(error, ForeignCode):  # a class that the reader does not have
        error = RuntimeError(str(error))
    text = error.remote_traceback if is_reported else "".join(traceback.format_exception(type(error), error, frames))
    with contextlib.suppress(Exception):  # the job may have closed it
        sys.stderr.write("" if is_reported else text)
    try:
        return _pickle(error, text, frames, parsl), None
    except Exception as problem:
        trouble = f"cannot be pickled and loaded again: {summary(problem.__cause__ or problem)}"
        return _pickle(RuntimeError(f"{summary(error)} (the exception {trouble})"), text, frames, parsl), trouble


def _pickle(error: BaseException, text: str, frames: Any, parsl: bool) -> bytes:
    """Pickles an exception in the usual way if that loads back unchanged, and otherwise field by field."""
    vars(error)["remote_traceback"] = text

    def round_trip(reducer: Any) -> tuple[bytes, Any]:
        buffer = io.BytesIO()
        pickles.dump(error, buffer, parsl, reducer)
        buffer.seek(0)
        copy = pickles.load_from(buffer)
        if parsl:
            buffer = io.BytesIO()
            pickles.dump(_ParslWrapper(error, frames), buffer, parsl, reducer)
        return buffer.getvalue(), copy

    with contextlib.suppress(Exception):
        data, copy = round_trip(None)
        if type(copy).__name__ == type(error).__name__ and str(copy) == str(error) and copy.remote_traceback == text:
            return data
    return round_trip(_field_by_field)[0]


def _field_by_field(found: object, usual: Callable[[object], Any]) -> Any:
    """Reduces an exception so that it loads without its ``__init__``, whose arguments are often not its ``args``."""
    if not isinstance(found, BaseException):
        return usual(found)
    # An open file (HTTPError has one) means nothing in another process.
    state = {key: value for key, value in vars(found).items() if not _holds_file(value)}
    state["args"] = found.args
    for kind in type(found).__mro__[:-2]:  # fields kept outside __dict__, such as errno
        for name, member in vars(kind).items():
            value = getattr(found, name, None) if type(member).__name__ == "member_descriptor" else None
            if value is not None and not name.startswith("__") and kind.__name__ != "BaseExceptionGroup":
                state[name] = value
    return copyreg.__newobj__, (type(found), *found.args), state  # type: ignore[attr-defined]


def _holds_file(value: object) -> bool:
    return isinstance(value, io.IOBase) or isinstance(getattr(value, "file", None), io.IOBase)


class _ParslWrapper:
    """An object that unpickles as Parsl's ``RemoteExceptionWrapper``, even if it was pickled without Parsl."""

    def __init__(self, error: BaseException, frames: Any) -> None:
        self._error, self._frames = error, frames

    def __reduce__(self) -> Any:
        try:
            wrapper = getattr(importlib.import_module(_PARSL_ERRORS), _WRAPPER)
        except ImportError:
            return operator.methodcaller(_WRAPPER, type(self._error), self._error, None), (_ParslErrors(),)
        state = vars(wrapper(type(self._error), self._error, self._frames))
        if state.get("cause") and not _loads_again(state["cause"]):
            state["cause"] = None
        return object.__new__, (wrapper,), state


class _ParslErrors:
    """An object that unpickles as the module ``parsl.app.errors``."""

    def __reduce__(self) -> Any:
        return importlib.import_module, (_PARSL_ERRORS,)


def _loads_again(value: object) -> bool:
    buffer = io.BytesIO()
    try:
        pickles.dump(value, buffer, parsl=True)
        buffer.seek(0)
        pickles.load_from(buffer)
    except Exception:
        return False
    return True
