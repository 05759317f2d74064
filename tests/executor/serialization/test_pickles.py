import subprocess
import sys

from harness import write
from spooler.executor import results
from spooler.executor.paths import BOOT
from spooler.executor.serialization.version_check import ForeignCode

# What 0.1.0 left as the result of a job whose load_checkpoint met another Python's code, in protocol 0.
RESULT = b"cspooler.executor.bytecode\nForeignCode\n(Vanother Python\ntR(dVremote_traceback\nVTraceback\nsb."


def test_foreign_code_error_from_the_first_release_loads_in_a_client(tmp_path):
    error = results.load_result(str(write(tmp_path / "job", {"result": RESULT})), 1)
    assert (type(error), str(error), error.remote_traceback) == (ForeignCode, "another Python", "Traceback")


def test_foreign_code_error_from_the_first_release_loads_under_the_executors_private_name(tmp_path):
    show = "import runpy, sys; print(repr(runpy.run_path(sys.argv[1])['load']('results').load_result(sys.argv[2], 1)))"
    command = [sys.executable, "-I", "-S", "-c", show, BOOT, write(tmp_path / "job", {"result": RESULT})]
    assert subprocess.check_output(command, text=True) == "ForeignCode('another Python')\n"
