"""Makes every Python in a job with a snapshot import the project's modules from the copy.

An editable install, a ``.pth`` file or a line of code may name the real project, and would mix old code with new. Such
a job has this folder first on its ``PYTHONPATH``, so Python runs this file as it starts. It then runs the
``sitecustomize`` that it hides.

Any Python that a job starts may run this file, so it must parse under all of them. The folder must hold nothing else.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PROJECT, _COPY = os.environ.get("SPOOL_PROJECT", ""), os.environ.get("SPOOL_SNAPSHOT", "")


def _in_copy(path):  # type: (str) -> str
    """Returns the path of the copy's own version of a file or a folder, or else the path as it is."""
    real = os.path.realpath(path)
    if (real + "/").startswith(_PROJECT + "/") and not (real + "/").startswith(_COPY + "/"):
        copied = _COPY + real[len(_PROJECT) :]
        if os.path.exists(copied + ".py") and not os.path.exists(copied):  # setuptools leaves out a module's suffix
            return copied
        if os.path.exists(copied) and (os.path.realpath(copied) + "/").startswith(_COPY + "/"):
            return copied
    return path


def _find_in_copy(path):  # type: (str) -> object
    """The hook for a folder that is put on ``sys.path`` later."""
    copied = _in_copy(path)
    for hook in sys.path_hooks if copied != path else ():
        try:
            return hook(copied)
        except ImportError:
            pass
    raise ImportError(path)


def _turn_editable_installs():  # type: () -> None
    """Changes the tables of the import hooks that setuptools and the ``editables`` package install."""
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):
            table = getattr(module, "MAPPING", {})
        elif name == "editables.redirector":
            table = getattr(module.RedirectingFinder, "_redirections", {})
        else:
            continue
        table.update({package: _in_copy(path) for package, path in table.items()})


def _run_script_from_copy():  # type: () -> None
    """Starts Python again if it was given a script in the real project, as after ``cd`` to there."""
    script, words = getattr(sys, "argv", ["-"])[0], list(getattr(sys, "orig_argv", ()))
    if os.path.isfile(script) and _in_copy(script) != script:
        if words:
            words[-len(sys.argv)] = _in_copy(script)
            os.execv(sys.executable, [sys.executable] + words[1:])  # noqa: RUF005
        sys.stderr.write("spooler: " + script + " is the project's own file, and not the snapshot's\n")


def _run_hidden_sitecustomize():  # type: () -> None
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)
        sys.modules["_spooler_snapshot"] = this  # Python 2 empties a module that nothing refers to


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
if _PROJECT and _COPY:
    _run_script_from_copy()
    sys.path[:] = [_in_copy(entry) for entry in sys.path]
    sys.path_hooks.insert(0, _find_in_copy)  # type: ignore[arg-type]
    _turn_editable_installs()
_run_hidden_sitecustomize()
