import os
import pickle
import subprocess
import sys

from harness import bundle, write


def execute(tmp_path, files, result="result"):
    folder = write(tmp_path / "bundle", {"map": pickle.dumps({}), "result": "an earlier one"} | files)
    command = [sys.executable, "-m", "spooler.executor", "map", "function", "argument", result]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True), folder / result


def test_value_gives_exit_0(tmp_path):
    done, result = execute(tmp_path, bundle(lambda: os.chdir("/") or 5))
    assert (done.returncode, pickle.loads(result.read_bytes())) == (0, 5)


def test_exception_gives_exit_0(tmp_path):
    done, result = execute(tmp_path, bundle(sys.exit, 4))
    assert (done.returncode, pickle.loads(result.read_bytes()).code) == (0, 4)


def test_death_leaves_no_result(tmp_path):
    done, result = execute(tmp_path, bundle(os._exit, 9))
    assert (done.returncode, result.exists()) == (9, False)


def test_os_exit_0_is_not_taken_for_a_result(tmp_path):
    done, result = execute(tmp_path, bundle(os._exit, 0))
    assert (done.returncode, result.exists()) == (1, False)
    assert "no result" in done.stderr


def test_missing_input_is_one_line(tmp_path):
    done, result = execute(tmp_path, {})
    assert (done.returncode, result.exists()) == (1, False)
    assert done.stderr == f"spooler.executor: {tmp_path}/bundle/function: No such file or directory\n"


def test_result_may_not_replace_an_input(tmp_path):
    done, function = execute(tmp_path, bundle(abs, -1), result="function")
    assert (done.returncode, pickle.loads(function.read_bytes())) == (1, abs)
