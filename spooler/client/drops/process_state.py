"""Describes the settings of the submitter's process that a call should see, such as its logging.

``executor/call/submitter_state.py`` sets them in the job. A setting at its default is left out, and no library is
imported to ask for one.
"""

import contextlib
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from spooler.client.drops.code_survey import CodeSurvey
from spooler.executor.serialization.call_context import Context

_RECURSION_LIMIT = 1000
_PYTHONS_FILTERS = {
    ("default", None, DeprecationWarning, "__main__", 0),
    *(
        ("ignore", None, category, None, 0)
        for category in (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning)
    ),
}
_STYLES = {logging.PercentStyle: "%", logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}
_DECIMAL_FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
_NUMPY_DEFAULTS: dict[str, dict[str, object]] = {
    "seterr": {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
    "set_printoptions": {"precision": 8, "threshold": 1000, "edgeitems": 3, "linewidth": 75, "suppress": False},
}
_TORCH_DEFAULTS = {
    "dtype": "float32",
    "matmul_precision": "highest",
    "deterministic_mode": 0,
    "cudnn.enabled": True,
    "cudnn.benchmark": False,
    "cudnn.deterministic": False,
    "cudnn.allow_tf32": True,
}
_TORCH_DRAWS = re.compile(r"rand.*|normal_?|uniform_|bernoulli|multinomial|dropout|nn|DataLoader")
_OWN_SEED = re.compile(r"(?i:.*seed.*)|default_rng|RandomState|Generator")


def describe(survey: CodeSurvey) -> Context:
    """Returns the settings for a call with the surveyed code."""
    used = survey.packages | survey.names
    torch = _torch()
    may_use_torch = "torch" in used or survey.imports_library  # if not, the job sets it only where it gets imported
    return Context(
        argv=() if "ipykernel" in sys.modules else list(map(str, sys.argv)),  # a kernel's are not the user's
        imports=sorted(survey.submodules) + ["torch"] * bool(torch and may_use_torch),
        loggers=list(_loggers()),
        logging_disabled=logging.root.manager.disable,
        warning_filters=list(_warning_filters()),
        decimal=_decimal(),
        recursion_limit=0 if sys.getrecursionlimit() <= _RECURSION_LIMIT else sys.getrecursionlimit(),
        numpy=_numpy() if "numpy" in used else None,
        torch=torch,
    )


def lost_seed(survey: CodeSurvey) -> str | None:
    """Returns the call that seeded a global generator here, if the surveyed code seems to count on that seed."""
    used = survey.packages | survey.names
    if "numpy" in used and "random" in survey.names and _is_numpy_seeded():
        call = "numpy.random.seed"
    elif "torch" in used and _is_torch_seeded() and any(map(_TORCH_DRAWS.fullmatch, survey.names)):
        call = "torch.manual_seed"
    else:
        return None
    return None if any(map(_OWN_SEED.fullmatch, survey.names)) else call


def _is_numpy_seeded() -> bool:
    """Returns whether ``numpy.random.seed`` was called, which drops the generator's seed sequence."""
    generator = getattr(getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None), "_bit_generator", None)
    return getattr(generator, "_seed_seq", True) is None


def _is_torch_seeded() -> bool:
    """Returns whether PyTorch's seed is small enough for a person to have chosen it. Its own have 64 bits."""
    initial_seed = getattr(sys.modules.get("torch"), "initial_seed", None)
    return bool(initial_seed and initial_seed() < 1 << 32)


def _loggers() -> Iterator[dict[str, Any]]:
    """Yields a description of each logger that is not as ``getLogger`` made it."""
    root = logging.root
    for logger in (root, *list(root.manager.loggerDict.values())):
        if not isinstance(logger, logging.Logger):
            continue
        is_usual = logger.level == (logging.WARNING if logger is root else 0) and logger.propagate
        if is_usual and not logger.disabled and not logger.handlers:
            continue
        # A library or a module of the project adds its handlers again when the job imports it.
        is_modules = logger.name != "__main__" and logger.name.partition(".")[0] in sys.modules
        others = [each for each in logger.handlers if not type(each).__module__.endswith("executor.injob.joblog")]
        handlers = [] if is_modules else _handlers(logger, others)
        to_job_log = len(others) < len(logger.handlers)
        if handlers or to_job_log or logger.disabled or not is_usual:
            yield {
                "name": None if logger is root else logger.name,
                "level": logger.level,
                "propagate": logger.propagate,
                "disabled": logger.disabled,
                "handlers": handlers,
                "to_job_log": to_job_log,
            }


def _handlers(logger: logging.Logger, handlers: list[logging.Handler]) -> list[dict[str, Any]]:
    """Describes the handlers that write to the console or a plain file.

    If the logger lets more than warnings through and none of that reaches the console, the job's stderr gets it.
    """
    handlers = [handler for handler in handlers if not isinstance(handler, logging.NullHandler)]
    described = []
    for handler in handlers:
        if stream := _console_stream(handler):
            described.append(_level_and_format(handler) | {"stream": stream})
        elif type(handler) is logging.FileHandler:
            described.append(_level_and_format(handler) | {"file": handler.baseFilename, "encoding": handler.encoding})
    if handlers and logger.getEffectiveLevel() < logging.WARNING and not _is_shown(logger):
        described.append(_level_and_format(handlers[0]) | {"stream": "stderr"})
    return described


def _is_shown(logger: logging.Logger) -> bool:
    """Returns whether the job's console gets a logger's lines without a handler being added for that."""
    if any(map(_console_stream, logger.handlers)):
        return True
    parent = logger.parent if logger.propagate else None
    if parent and parent.handlers and parent.getEffectiveLevel() < logging.WARNING:
        return True
    return bool(parent and _is_shown(parent))


def _console_stream(handler: logging.Handler) -> str | None:
    stream = getattr(handler, "stream", None) if isinstance(handler, logging.StreamHandler) else None
    for name in ("stderr", "stdout") if stream else ():
        if stream is getattr(sys, name) or stream is getattr(sys, f"__{name}__"):
            return name
    return None


def _level_and_format(handler: logging.Handler) -> dict[str, Any]:
    formatter = handler.formatter
    arguments: tuple[str | None, ...] = ()
    if type(formatter) is logging.Formatter and not handler.filters:
        arguments = formatter._fmt, formatter.datefmt, _STYLES.get(type(formatter._style), "%")
    elif formatter:  # its format may have fields that only its class or a filter supplies
        arguments = (logging.BASIC_FORMAT,)
    return {"level": handler.level, "format": arguments}


def _warning_filters() -> Iterator[tuple[str, str, tuple[str, str], str, int]]:
    for entry in list(warnings.filters):
        if entry not in _PYTHONS_FILTERS:
            action, message, category, module, line = entry
            if isinstance(category, type):
                yield action, _pattern(message), (category.__module__, category.__name__), _pattern(module), line


def _pattern(matcher: re.Pattern[str] | str | None) -> str:
    return rf"{re.escape(matcher)}\Z" if isinstance(matcher, str) else matcher.pattern if matcher else ""


def _decimal() -> dict[str, Any] | None:
    if not (decimal := sys.modules.get("decimal")):
        return None
    now, default = (
        {name: getattr(context, name) for name in _DECIMAL_FIELDS}
        | {"traps": [signal.__name__ for signal, is_set in context.traps.items() if is_set]}
        for context in (decimal.getcontext(), decimal.DefaultContext)
    )
    return None if now == default else now


def _numpy() -> dict[str, dict[str, Any]] | None:
    if not (numpy := sys.modules.get("numpy")):
        return None
    changed: dict[str, dict[str, Any]] = {}
    for function, now in (("seterr", numpy.geterr()), ("set_printoptions", numpy.get_printoptions())):
        for key, default in _NUMPY_DEFAULTS[function].items():
            if now[key] != default and now[key] not in ("call", "log") and type(now[key]).__module__ == "builtins":
                changed.setdefault(function, {})[key] = now[key]
    return changed


def _torch() -> dict[str, Any]:
    """Returns those of PyTorch's settings that change a computation's numbers, and are not at their defaults."""
    torch: Any = sys.modules.get("torch")
    changed = {}
    for name, default in _TORCH_DEFAULTS.items() if torch else ():
        # An older release lacks some, and a newer one refuses the TF32 flags once fp32_precision has been set.
        with contextlib.suppress(AttributeError, RuntimeError):
            if (value := _torch_setting(torch, name)) != default:
                changed[name] = value
    return changed


def _torch_setting(torch: Any, name: str) -> object:
    match name:
        case "dtype":
            return str(torch.get_default_dtype()).removeprefix("torch.")
        case "matmul_precision":
            return torch.get_float32_matmul_precision()
        case "deterministic_mode":
            return torch.get_deterministic_debug_mode()
    return getattr(torch.backends.cudnn, name.removeprefix("cudnn."))
