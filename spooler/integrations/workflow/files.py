"""Reads and writes the files of a workflow's run: the workflow, its inputs and its output."""

import ast
import contextlib
import os
import sys
import tempfile
import types
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from spooler.executor.serialization.exceptions import summary
from spooler.model import durable
from spooler.model.errors import SpoolError
from spooler.model.extras import needs


def load_workflow(path: Path) -> Any:
    """Runs a workflow file and returns its WORKFLOW. From then on, the file is the module ``__main__``."""
    module = _load(path, "__workflow__")
    if not callable(workflow := getattr(module, "WORKFLOW", None)):
        raise SpoolError(f"{path} defines no WORKFLOW that can run; set it to a function or to a WOW:-P workflow")
    # Its __main__ block has been skipped, so it can now take that name. Jobs know how to stand in for __main__.
    for value in vars(module).values():
        if isinstance(value, type | types.FunctionType) and value.__module__ == module.__name__:
            value.__module__ = "__main__"
    sys.modules["__main__"] = sys.modules.pop(module.__name__)
    module.__name__ = "__main__"
    return workflow


def load_inputs(path: Path) -> dict[str, Any]:
    """Runs an inputs file and returns its INPUTS."""
    inputs = getattr(_load(path, "__inputs__"), "INPUTS", None)
    if not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
        raise SpoolError(f'{path} defines no INPUTS dict with names as keys; write INPUTS = {{"name": value}}')
    return dict(inputs)


def literal(text: str) -> Any:
    """Returns the value of a Python literal, or the text itself if it is not one."""
    try:
        with warnings.catch_warnings():  # Python would remark on text such as 1in2
            warnings.simplefilter("ignore")
            return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text


def writable(output: Path) -> Path:
    """Checks that the output can be written, and returns its absolute path, in case the workflow changes directory."""
    path = Path(os.path.realpath(output))
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        cause = "it is read-only" if path.is_file() else "it is not a regular file"
        raise SpoolError(f"cannot write {output}: {cause}; give -o another file")
    try:
        tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}"[:-3]).close()
    except OSError as error:
        raise SpoolError(f"cannot write {output}: {error.strerror}; give -o another file") from None
    return path


def save(result: object, path: Path) -> None:
    try:
        data = cloudpickle.dumps(result)
    except Exception as error:
        raise SpoolError(f"{path} is not written, since the result cannot be pickled: {summary(error)}") from error
    durable.replace(path, data)
    durable.sync(path.parent)


def _load(path: Path, name: str) -> types.ModuleType:
    """Runs a file as a module. No job could import it under this name, so what it defines is pickled by value."""
    source, module = path.read_bytes(), types.ModuleType(name)
    module.__file__ = os.path.abspath(path)
    sys.modules[name] = module
    cloudpickle.register_pickle_by_value(module)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)
    if b"wowp" in source:
        with contextlib.suppress(ImportError):  # the file may only mention it
            import spooler.integrations.wowp  # noqa: F401  (it knows how to import wowp without harm)
    try:
        exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
    except ModuleNotFoundError as error:
        with needs("workflow") if error.name == "wowp" else contextlib.nullcontext():
            raise
    return module
