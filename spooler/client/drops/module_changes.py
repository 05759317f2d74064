"""Finds what the submitter has changed in its project's modules since it imported them, as with ``config.LR = 0.5``.

A job imports those modules afresh, so it would see the values in the files. Python does not record what a module held
after its import, so two kinds of evidence stand in:

- The module's file gives a name a literal value, and the name has another value now.
- The script assigns to the attribute: in its running code, in one of its functions, or in an earlier cell.

Whatever else a module computes as it is imported, such as which device to use, each job computes for itself.
"""

import ast
import contextlib
import dis
import functools
import os
import sys
import threading
import time
import types
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from spooler.executor.serialization import sources

Attribute = tuple[str, tuple[str, ...]]
"""A module's name, and the attributes that lead from the module to a value."""

_MAX_PARSED = 512 << 10  # bytes of source in all, smallest file first, since an editable install can be huge
_START_RESOLUTION = 0.03  # seconds; /proc gives a process's start in ticks, and file times are as coarse
_MISSING = object()


class ModuleChanges:
    """The project's imported modules, with the literals that their files assign. It parses each file once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._imported = 0
        self._modules: dict[str, types.ModuleType] = {}
        self._literals: dict[str, tuple[object, dict[tuple[str, ...], Any]]] = {}
        self._parsed = 0
        self._targets: set[tuple[str, ...]] = set()
        """What the script's code assigns to, such as ``config.LR``."""
        self._codes: dict[int, types.CodeType] = {}
        self._cells = 0
        self._places: dict[tuple[str, ...], tuple[int, Attribute | None]] = {}
        """For each target, the id of the object that its first name stood for, and where that led."""

    def find(self) -> dict[Attribute, Any]:
        """Returns the present value of each attribute that has been changed."""
        with self._lock:
            if self._imported != len(sys.modules):
                self._look_at_modules()
            changed = {}
            for name, (spec, literals) in self._literals.items():
                module = self._modules[name]
                if module.__spec__ is spec:  # a reload makes a new one
                    for path, literal in literals.items():
                        value = _follow(module, path)
                        if value is not literal and value is not _MISSING and not _is_same(value, literal):
                            changed[name, path] = value
            return changed | dict(self._assigned()) if self._modules else changed

    def _look_at_modules(self) -> None:
        self._imported = len(sys.modules)
        self._places.clear()
        self._modules = {name: module for name, module in list(sys.modules.items()) if _is_own(name, module)}
        self._literals = {name: found for name, found in self._literals.items() if name in self._modules}
        new = [name for name in self._modules if name not in self._literals]
        for size, name in sorted((_size_if_unedited(self._modules[name]), name) for name in new):
            module = self._modules[name]
            self._parsed += size
            is_read = size > 0 and self._parsed <= _MAX_PARSED
            self._literals[name] = module.__spec__, _literals_in(str(module.__file__)) if is_read else {}

    def _assigned(self) -> Iterator[tuple[Attribute, Any]]:
        """Yields the attributes that the script's code assigns to."""
        script = vars(sys.modules["__main__"])
        self._read_script(script)
        for target in self._targets:
            start = script.get(target[0], _MISSING)
            if self._places.get(target, (0,))[0] != id(start):
                self._places[target] = id(start), self._place_of(start, target[1:-1])
            if place := self._places[target][1]:
                module, path = place[0], (*place[1], target[-1])
                if (value := _follow(self._modules[module], path)) is not _MISSING:
                    yield (module, path), value

    def _read_script(self, script: dict[str, Any]) -> None:
        """Adds the targets in the script's functions, its code on this thread's stack, and IPython's earlier cells."""
        functions = [each for each in list(script.values()) if type(each) is types.FunctionType]
        codes = [function.__code__ for function in functions if function.__globals__ is script]
        frame: types.FrameType | None = sys._getframe()
        while frame:
            if frame.f_globals is script:
                codes.append(frame.f_code)
            frame = frame.f_back
        for code in codes:
            if id(code) not in self._codes:
                self._codes[id(code)] = code
                self._targets |= _assignments_in(code)
        cells = script.get("_ih", ()) if "get_ipython" in script else ()
        for cell in cells[self._cells :]:
            with contextlib.suppress(SyntaxError, ValueError):
                self._targets |= _assignments_in(compile(cell, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT))
        self._cells = len(cells)

    def _place_of(self, start: object, path: tuple[str, ...]) -> Attribute | None:
        """Returns where the project's modules keep the object that ``path`` leads to from ``start``, if they do."""
        if isinstance(start, types.ModuleType):
            while path and isinstance(inner := vars(start).get(path[0]), types.ModuleType):
                start, path = inner, path[1:]
            return (start.__name__, path) if self._modules.get(start.__name__) is start else None
        for module_name, module in self._modules.items():
            for name, value in list(vars(module).items()):
                if value is start:
                    return module_name, (name, *path)
        return None


def _is_own(name: str, module: object) -> bool:
    if type(module) is not types.ModuleType or name == "__main__" or module.__name__ != name:
        return False
    file = vars(module).get("__file__")
    return isinstance(file, str) and file.endswith(".py") and not sources.is_installed(file)


def _size_if_unedited(module: types.ModuleType) -> int:
    """Returns the size of a module's file, or 0 if the file may differ from what was imported."""
    try:
        found = os.stat(str(module.__file__))
        return found.st_size if found.st_ctime < _process_start() + _START_RESOLUTION else 0
    except OSError:
        return 0


@functools.cache
def _process_start() -> float:
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def _follow(found: object, path: tuple[str, ...]) -> Any:
    """Returns the value at the end of a path of attributes. It runs no property, and no module's ``__getattr__``."""
    for name in path:
        found = getattr(found, "__dict__", {}).get(name, _MISSING)
    return found


def _is_same(value: Any, literal: Any) -> bool:
    try:
        return type(value) is type(literal) and bool(value == literal)
    except Exception:  # it holds an array, say
        return False


def _literals_in(file: str) -> dict[tuple[str, ...], Any]:
    try:
        return dict(_literals_of(ast.parse(Path(file).read_bytes()).body, ()))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return {}


def _literals_of(body: list[ast.stmt], owner: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields each name to which a module or a plain class gives a literal value, and which it then leaves alone."""
    if any(isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*" for statement in _nodes(body)):
        return
    changes = Counter(filter(None, map(_name_changed_by, _nodes(body))))
    for statement in body:
        match statement:
            case ast.ClassDef(name=name, bases=[], keywords=[], decorator_list=[]) if changes[name] == 1:
                yield from _literals_of(statement.body, (*owner, name))
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                if changes[name] == 1 and not name.startswith("__") and not _is_done_flag(name, value):
                    try:
                        yield (*owner, name), ast.literal_eval(value)
                    except (ValueError, TypeError):
                        continue


def _is_done_flag(name: str, value: ast.expr) -> bool:
    """Returns whether this is like ``_initialized = False``. A job that got it as True would skip its own set-up."""
    return name.startswith("_") and isinstance(value, ast.Constant) and value.value is False


def _nodes(body: list[ast.stmt]) -> Iterator[ast.AST]:
    """Yields the nodes of a body, without those inside its functions and classes."""
    pending: list[ast.AST] = list(body)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            pending += ast.iter_child_nodes(node)


def _name_changed_by(node: ast.AST) -> str | None:
    """Returns the name that a node binds, or whose value it may change in place."""
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(name, ast.Store()):
            return name
        case ast.alias(name, alias):
            return alias or name
        case ast.Subscript(inner, _, ast.Store()) | ast.Attribute(inner, _, ast.Store()):
            pass
        case ast.Expr(ast.Call(ast.Attribute(inner))):
            pass
        case _:
            return None
    while isinstance(inner, ast.Subscript | ast.Attribute):
        inner = inner.value
    return inner.id if isinstance(inner, ast.Name) else None


def _assignments_in(code: types.CodeType) -> set[tuple[str, ...]]:
    """Returns the targets such as ``a.b.c`` that the code assigns to, where ``a`` is a global."""
    targets: set[tuple[str, ...]] = set()
    chain: list[str] = []
    for step in dis.get_instructions(code) if dis.opmap["STORE_ATTR"] in code.co_code[::2] else ():
        if step.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            chain = [step.argval]
        elif step.opname == "LOAD_ATTR" and chain:
            chain.append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            if step.opname == "STORE_ATTR" and chain:
                targets.add((*chain, step.argval))
            chain = []
    return targets
