"""Collects, while a call is pickled, what its code refers to. That decides what else the drop must hold."""

import dis
import functools
import itertools
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle

from spooler.executor.serialization import reducers, sources

_NO_FILE = "<dynamic-code>"  # what cloudpickle puts for a file's name, which leaves tracebacks without their lines
_WORD = re.compile(r"(?<![\w.])[^\W\d]\w*")
_LIGHT = sys.stdlib_module_names | {"spooler"}
_QUOTED = re.compile(r"'[^']*'")


class _CodeFacts(NamedTuple):
    """What one code object refers to, leaving aside the code objects inside it."""

    names: frozenset[str]
    globals: frozenset[str]
    imports: tuple[str, ...]
    """The modules in its ``import`` statements that have no ``from``."""
    imports_library: bool


class CodeSurvey:
    """The functions and classes that a pickle holds by value, and the names that they use."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        """Every name in the code, and each short string, which may be the name of a module."""
        self.globals: set[str] = set()
        """The global and built-in names that the code reads."""
        self.origins: set[str] = set()
        """The files that the code comes from."""
        self.annotated: set[str] = set()
        """The names in those of the script's annotations that are strings."""
        self.packages: set[str] = set()
        """The top-level packages of the modules and classes that are pickled by name."""
        self.submodules: set[str] = set()
        """Submodules that the code reaches through a package which it imports itself."""
        self.imports_library = False
        """Whether the code has an import of something outside the standard library."""
        self.functions: list[types.FunctionType] = []
        self.classes: list[type] = []

    def reduce(self, found: Any, usual: Callable[[Any], Any]) -> Any:
        """Takes note of an object, and returns its reduction. It is a ``pickles.Reducer``."""
        kind = type(found)
        if kind is types.CodeType:
            return self._reduce_code(found)
        reduction = usual(found)
        if issubclass(kind, types.ModuleType):
            self.packages.add(found.__name__.partition(".")[0])
        elif kind is types.FunctionType or issubclass(kind, type):
            if not reducers.is_by_value(reduction):
                self.packages.add(str(found.__module__).partition(".")[0])
            elif kind is types.FunctionType:
                self.functions.append(found)
                self._note_annotations(found.__module__, found.__annotations__)
            else:
                self.classes.append(found)
                self._note_annotations(found.__module__, getattr(found, "__annotations__", {}))
        return reduction

    def has_only_as_text(self, name: str) -> bool:
        """Tells whether the code mentions a global's name, as in ``eval("len(DATA)")``, and does not read it itself."""
        return name not in self.globals and name in _WORD.findall(" ".join(self.names))

    def _reduce_code(self, code: types.CodeType) -> Any:
        facts = _facts_of(code)
        self.names |= facts.names
        self.globals |= facts.globals
        self.imports_library |= facts.imports_library
        self.origins.add(code.co_filename)
        for imported in facts.imports:
            if "." in imported or _is_quick_to_import(imported):
                self.submodules.update(_submodules(imported.partition(".")[0], code.co_names))
        make, fields = cloudpickle.Pickler.dispatch_table[types.CodeType](code)
        return make, tuple(
            code.co_filename if isinstance(field, str) and field == _NO_FILE else field for field in fields
        )

    def _note_annotations(self, module: str, annotations: object) -> None:
        if module == "__main__" and isinstance(annotations, dict):
            for annotation in annotations.values():
                if isinstance(annotation, str):
                    self.annotated.update(_WORD.findall(annotation))
                elif type(annotation).__module__ in ("typing", "types"):  # such as list["Node"]
                    self.annotated.update(_WORD.findall(" ".join(_QUOTED.findall(repr(annotation)))))


@functools.lru_cache(maxsize=4096)
def _facts_of(code: types.CodeType) -> _CodeFacts:
    texts = (*code.co_names, *(text for text in code.co_consts if isinstance(text, str) and len(text) < 200))
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    plain_imports = (
        step.argval
        for before, step in itertools.pairwise(steps)
        if step.opname == "IMPORT_NAME" and before.argval is None
    )
    return _CodeFacts(
        frozenset(part for text in texts for part in text.split(".")),
        frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL"),
        tuple(plain_imports),
        any(step.opname == "IMPORT_NAME" and step.argval.partition(".")[0] not in _LIGHT for step in steps),
    )


def _is_quick_to_import(package: str) -> bool:
    """Returns whether a package is not an installed library, which a function may have its reasons to import late."""
    folders = getattr(sys.modules.get(package), "__path__", ())
    return package in sys.stdlib_module_names or not any(map(sources.is_installed, folders))


def _submodules(package: str, attributes: tuple[str, ...]) -> Iterator[str]:
    """Yields the imported submodules of a package that code with these attribute names can reach."""
    for attribute in attributes:
        if (name := f"{package}.{attribute}") in sys.modules:
            yield name
            yield from _submodules(name, attributes)
