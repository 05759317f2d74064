"""Gives a call's process the settings that its submitter had, from the call's context.

It runs after the function and the arguments are loaded, just as a script changes settings after its imports. It imports
nothing for a setting that the submitter left alone.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import warnings
from typing import Any

from ..serialization import exceptions
from ..serialization.call_context import Context, Part
from ..system import disk
from . import main_module


def restore(context: Context) -> None:
    if context.recursion_limit:
        sys.setrecursionlimit(context.recursion_limit)
    for name in context.imports:
        with contextlib.suppress(ImportError):  # if the call does use it, it fails there
            importlib.import_module(name)
    if context.names:
        main_module.define(context.names)
    for module, path, data, needs in context.attributes:
        try:
            _set_attribute(module, path, main_module.load_part(Part(data, needs)))
        except Exception as error:  # the call may have no use for that module
            disk.warn(f"{module}.{'.'.join(path)} cannot be set as it was at the submit: {exceptions.summary(error)}")
    if context.decimal:
        _restore_decimal(context.decimal)
    for function, keywords in (context.numpy or {}).items():
        with contextlib.suppress(ImportError):  # the job has another Python
            getattr(importlib.import_module("numpy"), function)(**keywords)
    if context.torch and "torch" in sys.modules:
        _restore_torch(sys.modules["torch"], context.torch)
    if context.loggers or context.logging_disabled:
        _restore_logging(context)
    for action, message, (module, name), where, line in reversed(context.warning_filters):
        if category := getattr(sys.modules.get(module), name, None):
            warnings.filterwarnings(action, message, category, where, line)  # type: ignore[arg-type]


def _set_attribute(module: str, path: tuple[str, ...], value: Any) -> None:
    """Sets an attribute. A container is changed in place, since other modules may have imported it by name."""
    owner = functools.reduce(getattr, path[:-1], importlib.import_module(module))
    old: Any = getattr(owner, path[-1], None)
    if old is value:
        return
    if type(old) is type(value) is list:
        old[:] = value
    elif type(old) is type(value) and type(old) in (dict, set):
        old.clear()
        old.update(value)
    else:
        setattr(owner, path[-1], value)


def _restore_decimal(fields: dict[str, Any]) -> None:
    import decimal

    fields["traps"] = [getattr(decimal, name) for name in fields["traps"]]
    decimal.setcontext(decimal.Context(**fields))


def _restore_torch(torch: Any, settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if name == "dtype":
            torch.set_default_dtype(getattr(torch, value))
        elif name == "matmul_precision":
            torch.set_float32_matmul_precision(value)
        elif name == "deterministic_mode":
            torch.set_deterministic_debug_mode(value)
        elif name.startswith("cudnn."):
            setattr(torch.backends.cudnn, name.removeprefix("cudnn."), value)


def _restore_logging(context: Context) -> None:
    import logging

    logging.disable(context.logging_disabled)
    for described in context.loggers:
        logger = logging.getLogger(described["name"])
        if not logger.handlers:  # or an import has set it up here as it did there, and lines would come twice
            for handler in described["handlers"]:
                logger.addHandler(_handler(handler))
        if described["to_job_log"]:
            importlib.import_module("spooler.current").logger(described["name"])
        logger.setLevel(described["level"])
        logger.propagate, logger.disabled = described["propagate"], described["disabled"]


def _handler(described: dict[str, Any]) -> Any:
    import logging

    handler: logging.Handler
    if "file" in described and os.access(os.path.dirname(described["file"]), os.X_OK):
        handler = logging.FileHandler(described["file"], encoding=described["encoding"], delay=True)
    else:  # a file's folder may be gone, or on another machine, and then each line would raise
        handler = logging.StreamHandler(getattr(sys, described.get("stream", "stderr")))
    handler.setLevel(described["level"])
    handler.setFormatter(logging.Formatter(*described["format"]))
    return handler
