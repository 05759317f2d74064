"""What ``import spooler`` finds first in a job, since this folder is on every job's ``PYTHONPATH``.

It replaces itself with the ``spooler`` that the interpreter would have found without this folder. If there is none, it
loads the copy that this file is part of, and none of the packages beside that copy.

Any Python that a job starts may run this file, so it must parse under all of them. The folder must hold nothing else.
Running jobs have its path, so it must not move.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_FOLDER))
_THIS = sys.modules.pop("spooler", None)  # Python 2 empties a module that nothing refers to


def _leave_import_path():  # type: () -> None
    sys.path[:] = [entry for entry in sys.path if not (isinstance(entry, str) and os.path.normpath(entry) == _FOLDER)]


def _run_as_main():  # type: () -> None
    """Does what ``python -m spooler`` would have done without this folder."""
    import runpy

    _leave_import_path()
    runpy.run_module("spooler", run_name="__main__", alter_sys=True)


def _import():  # type: () -> None
    _leave_import_path()
    folders = []  # type: list[str]
    try:
        found = __import__("spooler")
    except ImportError as error:
        if getattr(error, "name", None) != "spooler":
            raise
    else:
        if getattr(found, "__file__", None) or not hasattr(found, "__path__"):
            return
        folders = list(found.__path__)  # they merely have this name, as a clone or a spool may
        del sys.modules["spooler"]
    sys.path.append(_FOLDER)  # the workers that multiprocessing spawns get this list
    if sys.version_info >= (3, 9):  # noqa: UP036
        _load_own_copy(folders)
    elif folders:
        sys.modules["spooler"] = found
    else:
        raise ImportError("spooler.current needs Python 3.9 or newer, and this is " + sys.version.split()[0])


def _load_own_copy(folders):  # type: (list[str]) -> None
    from importlib import util

    path = os.path.join(_PACKAGE, "__init__.py")
    spec = util.spec_from_file_location("spooler", path, submodule_search_locations=folders + [_PACKAGE])  # noqa: RUF005
    assert spec and spec.loader
    package = util.module_from_spec(spec)
    spec.loader.exec_module(package)
    look_up = package.__getattr__

    def look_up_or_explain(name):  # type: (str) -> object
        try:
            return look_up(name)
        except Exception as error:  # a package is missing, or this Python is too old for the client
            if name == "current" or name not in package.__all__:
                raise
            cause = str(error)
        raise ImportError(
            "spooler.%s needs Spooler to be installed for %s, on Python 3.10 or newer; "  # noqa: UP031
            "without that, a job has only spooler.current (%s)" % (name, sys.executable, cause)
        )

    vars(package)["__getattr__"] = look_up_or_explain
    sys.modules["spooler"] = package


def __getattr__(name):  # type: (str) -> object
    """Serves a thread that was given this module while another one was importing it."""
    if name.startswith("__"):  # the import system asks for these, and may hold a lock
        raise AttributeError(name)
    return getattr(__import__("spooler"), name)


if __name__ == "__main__":
    _run_as_main()
else:
    _import()
