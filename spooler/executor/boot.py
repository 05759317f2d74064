"""The script that the daemon runs to start a launcher: ``python boot.py [CLOUDPICKLE_FOLDER [MODULE...]]``.

It runs with the rights of the job's owner. It loads this folder under a private name, so that none of the daemon's
packages is put on a job's ``sys.path``. With ``--show`` first, it runs ``call/result_json.py`` for a client, with
``--probe`` it reports on a Dask cluster, and with ``--keep-result`` it runs ``call/result_keeper.py``.

A daemon from before an upgrade still runs this file, so its path and these forms of its arguments must not change.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec

PACKAGE = "_spooler_executor"


def load(name):  # type: ignore[no-untyped-def]  # must parse under any Python, to say that it is too old
    if PACKAGE not in sys.modules:
        package = sys.modules[PACKAGE] = type(sys)(PACKAGE)
        package.__spec__ = ModuleSpec(PACKAGE, None, is_package=True)
        package.__path__ = [os.path.dirname(os.path.abspath(__file__))]
    return import_module(PACKAGE + "." + name)


if __name__ == "__main__":
    if sys.version_info < (3, 9):  # noqa: UP036
        sys.exit("jobs need Python 3.9 or newer, and this is " + sys.version.split()[0])
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    if sys.argv[1:2] == ["--show"]:
        load("call.result_json").main(*sys.argv[2:])  # type: ignore[no-untyped-call]
    elif sys.argv[1:2] == ["--probe"]:
        load("dask_relay.cluster").probe(sys.argv[2])  # type: ignore[no-untyped-call]
    elif sys.argv[1:2] == ["--keep-result"]:
        load("call.result_keeper").main(*sys.argv[2:])  # type: ignore[no-untyped-call]
    else:
        load("launcher.main").main(sys.argv[1:])  # type: ignore[no-untyped-call]
elif __name__ == "__mp_main__":
    # multiprocessing's "spawn" and "forkserver" run a program's main file again in each worker; see main_module.py.
    load("call.process").prepare_worker()  # type: ignore[no-untyped-call]
    __getattr__ = load("call.main_module").definition_in_worker  # type: ignore[no-untyped-call]
