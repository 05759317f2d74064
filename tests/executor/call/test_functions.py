"""Function bundles: each stage (load, call, return) crossed with each way to die."""

import atexit
import ctypes
import json
import os
import pickle
import random
import resource
import signal
import subprocess
import sys
import textwrap
import threading
import time
import urllib.error
import zipfile
from pathlib import Path

import cloudpickle
import pytest

import spooler
from harness import bundle, python_or_skip, pythons, until, write


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def throw(error=None):
    raise ValueError("no good") if error is None else error()


DEATHS = {"raise": throw, "exit": lambda: sys.exit(3), "hard-exit": lambda: os._exit(0), "segfault": segfault}


class DiesWhenLoaded:
    def __init__(self, death):
        self.death = death

    def __reduce__(self):
        return self.death, ()


class DiesWhenPickled:
    def __init__(self, death):
        self.death = death

    def __reduce__(self):
        self.death()


def script_bundle(spool, source, python=sys.executable):
    """The bundle that a user's script would make of its ``main``."""
    (spool.scratch / "lib").mkdir(exist_ok=True)
    if not (spool.scratch / "lib/cloudpickle").exists():
        (spool.scratch / "lib/cloudpickle").symlink_to(Path(cloudpickle.__file__).parent)
    source = textwrap.dedent(source) + "\nimport cloudpickle, sys; sys.stdout.buffer.write(cloudpickle.dumps(main))"
    function = subprocess.check_output([python, "-c", source], env={"PYTHONPATH": spool.scratch / "lib"})
    return {"function": function, "argument": pickle.dumps({"args": [], "kwargs": {}})}


@pytest.mark.parametrize(
    ("stage", "death", "code", "reason"),
    [
        ("load", "raise", "bad_bundle", "cannot load argument: ValueError: no good"),
        ("load", "exit", "bad_bundle", "cannot load argument: SystemExit: 3"),
        ("call", "raise", "exception", "ValueError: no good"),
        ("call", "exit", "sys_exit", "the function called sys.exit(3)"),
        ("return", "raise", "unpicklable_result", "result cannot be pickled: ValueError: no good"),
        ("return", "exit", "unpicklable_result", "result cannot be pickled: SystemExit: 3"),
        *((stage, "hard-exit", "no_result", "with no result, exit code 0") for stage in ("load", "call", "return")),
        *((stage, "segfault", "signal", "killed by SIGSEGV") for stage in ("load", "call", "return")),
    ],
)
def test_each_death_at_each_stage_is_named(spool, stage, death, code, reason):
    die = DEATHS[death]
    call = {"load": (lambda x: x, DiesWhenLoaded(die)), "call": (die,), "return": (lambda: DiesWhenPickled(die),)}
    status = spool.call(*call[stage])
    assert (status["state"], status["reason_code"]) == ("failed", code)
    assert reason in status["reason"]
    if death in ("raise", "exit"):
        assert "Error" in spool.result(status).remote_traceback or "SystemExit" in spool.result(status).remote_traceback
    else:
        assert not (spool.folder(status) / "result").exists()
    assert spool.result(spool.call(abs, -1)) == 1


def test_exception_comes_back_with_its_traceback(spool):
    status = spool.call(throw)
    error = spool.result(status)
    assert (type(error), error.args, status["exit_code"]) == (ValueError, ("no good",), 1)
    assert "in throw" in error.remote_traceback
    assert "spooler/executor/" not in error.remote_traceback
    assert spool.stderr(status) == error.remote_traceback


def test_sys_exit_gives_the_exit_code_and_0_is_a_success(spool):
    assert spool.call(sys.exit, 3)["exit_code"] == 3
    status = spool.call(sys.exit, 0)
    assert (status["state"], status["reason"], spool.result(status)) == (
        "completed",
        "the function called sys.exit(0)",
        None,
    )


def test_returned_exception_is_a_value(spool):
    status = spool.call(lambda: ValueError("kept"))
    assert status["state"] == "completed"
    assert not hasattr(spool.result(status), "remote_traceback")


class TwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")
        self.second = second


class Prefixed(Exception):
    def __init__(self, thing):
        super().__init__(f"bad {thing}")


AWKWARD = {
    "two-arguments": lambda: TwoArguments(1, 2),
    "prefixed": lambda: Prefixed("input"),
    "http": lambda: urllib.error.HTTPError("http://localhost/", 404, "Not Found", {}, None),
    "process": lambda: subprocess.CalledProcessError(returncode=2, cmd=["make"]),
    "json": lambda: json.JSONDecodeError("Expecting value", "x", 0),
    "os": lambda: FileNotFoundError(2, "No such file", "data.csv"),
    "group": lambda: ExceptionGroup("several", [TwoArguments(1, 2), ValueError(3)]),
}


def test_exceptions_that_plain_pickle_spoils_come_back_whole(spool):
    for make in AWKWARD.values():
        status = spool.call(throw, make)
        error = spool.result(status)
        assert (status["reason_code"], type(error).__name__, str(error)) == (
            "exception",
            type(make()).__name__,
            str(make()),
        )
        assert "in throw" in error.remote_traceback


@pytest.mark.parametrize("part", [threading.Lock, lambda: DiesWhenLoaded(throw)], ids=["dump", "load"])
def test_exception_that_cannot_be_loaded_again_gets_a_stand_in(spool, part):
    status = spool.call(throw, lambda: KeyError("the cause", part()))
    assert status["reason_code"] == "unpicklable_exception"
    assert status["reason"].startswith("KeyError: ('the cause'")
    assert "cannot be pickled and loaded again" in status["reason"]
    assert type(spool.result(status)) is RuntimeError
    assert "KeyError" in spool.result(status).remote_traceback


def test_bundles_that_cannot_be_loaded_name_the_file_and_the_cause(spool):
    good = bundle(abs, -1)
    for change, code, reason in (
        (
            {"function": b"cno_such_module\nf\n."},
            "missing_module",
            f"No module named 'no_such_module' (under {sys.executable})",
        ),
        ({"function": b"not a pickle"}, "bad_bundle", "cannot load function: UnpicklingError"),
        ({"function": pickle.dumps(5)}, "bad_bundle", "cannot be called"),
        ({"argument": good["argument"][:-4]}, "bad_bundle", "cannot load argument"),
        ({"argument": pickle.dumps({"x": 1})}, "bad_bundle", 'must hold {"args"'),
        ({"map": pickle.dumps([1])}, "bad_bundle", "cannot load map"),
    ):
        status = spool.run("call", good | change)
        assert (status["state"], status["reason_code"]) == ("failed", code)
        assert reason in status["reason"]


def test_map_replaces_paths_and_only_paths(spool):
    kwargs = {"inputs": [Path("a"), Path("other")], "stdout": "a", "stderr": (Path("b"), "w"), "config": Path("b")}
    files = bundle(lambda *args, **kwargs: (args, kwargs), Path("a"), "a", **kwargs)
    status = spool.run("call", files | {"map": pickle.dumps({"./a": "/new/a", Path("b"): Path("/new/b")})})
    moved = {"inputs": [Path("/new/a"), Path("other")], "stdout": ("/new/a", "a+"), "stderr": ("/new/b", "w")}
    assert spool.result(status) == ((Path("/new/a"), "a"), moved | {"config": Path("/new/b")})


def look_around():
    seen = {
        "pid": os.getpid(),
        "launcher": os.getppid(),
        "random": random.random(),
        "stale": (os.environ.get("LEFT_BEHIND"), hasattr(json, "left_behind")),
        "descriptors": sorted(os.listdir("/proc/self/fd")),
        "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "handlers": [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD, signal.SIGPIPE)],
        "place": (os.getcwd(), sys.path[0], os.environ["SPOOL_JOB_DIR"]),
        "arguments": sys.argv[1:],
        "stdin": sys.stdin.read(),
        "id": subprocess.check_output("echo $SPOOL_JOB_ID", shell=True),
    }
    os.environ["LEFT_BEHIND"] = json.left_behind = "1"
    return seen


def test_each_call_is_like_a_newly_started_program(spool):
    first, second = (spool.result(spool.call(look_around)) for _ in range(2))
    assert first["launcher"] == second["launcher"]
    assert first["pid"] != second["pid"]
    assert first["random"] != second["random"]
    expected = {"stale": (None, False), "descriptors": ["0", "1", "2", "3"], "blocked": set(), "arguments": []}
    expected |= {"handlers": [signal.default_int_handler, signal.SIG_DFL, signal.SIG_DFL, signal.SIG_IGN]}
    expected |= {"place": (str(spool.folder(2)),) * 3, "stdin": "", "id": b"2\n"}
    assert {key: second[key] for key in expected} == expected


def test_variables_that_python_reads_at_its_start_hold(spool):
    def report():
        import below
        import beside

        return hash("x"), time.strftime("%z"), beside.X + below.X

    options = 'env = {PYTHONHASHSEED = 7, TZ = "ABC-3", PYTHONPATH = "src"}'
    files = bundle(report) | {"job.toml": options, "beside.py": "X = 1", "src": {"below.py": "X = 2"}}
    seeded = int(subprocess.check_output([sys.executable, "-c", "print(hash('x'))"], env={"PYTHONHASHSEED": "7"}))
    assert spool.result(spool.run("call", files)) == (seeded, "+0300", 3)


@pytest.mark.parametrize("leaves_a_file_open", [False, True])
def test_call_ends_as_python_would(spool, leaves_a_file_open):
    def leave_things():
        def late():
            threading.main_thread().join()
            print("thread")

        threading.Thread(target=late).start()
        atexit.register(print, "atexit")
        if leaves_a_file_open:
            json.kept = open("unclosed", "w")  # noqa: SIM115
            json.kept.write("flushed")

    status = spool.call(leave_things, options='env = {PYTHONUNBUFFERED = ""}')
    assert (status["state"], spool.stdout(status)) == ("completed", "thread\natexit\n")
    assert not leaves_a_file_open or (spool.folder(status) / "unclosed").read_text() == "flushed"


def test_crash_after_the_return_is_not_called_a_success(spool):
    status = spool.call(lambda: atexit.register(segfault) and 5)
    assert (status["state"], spool.result(status)) == ("failed", 5)
    assert "returned, but then its process failed: killed by SIGSEGV" in status["reason"]


def test_function_that_forks_gives_the_parents_result(spool):
    def forks():
        return "parent" if (pid := os.fork()) and os.waitpid(pid, 0) else "child"

    assert spool.result(spool.call(forks)) == "parent"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_finds_the_scripts_own_functions_and_classes(spool, method):
    source = f"""
        import dataclasses, multiprocessing

        @dataclasses.dataclass
        class Point:
            x: int

        offset = 0

        def prepare(value):
            global offset
            offset = value

        def square(point):
            return Point(point.x ** 2 + offset)

        def main():
            with multiprocessing.get_context("{method}").Pool(2, prepare, [100]) as pool:
                return [point.x for point in pool.map(square, [Point(2), Point(3)])]
    """
    status = spool.run("call", script_bundle(spool, source))
    assert (spool.result(status), status["notes"], spool.stderr(status)) == ([104, 109], [], "")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_function_in_the_argument_shares_the_scripts_globals(spool, method):
    source = f"""
import cloudpickle, multiprocessing
offset = 0

def prepare(value):
    global offset
    offset = value

def add(x):
    return x + offset

def main(worker):
    with multiprocessing.get_context("{method}").Pool(1, prepare, [7]) as pool:
        return pool.map(worker, [3]), add(1)

open("{spool.scratch}/argument", "wb").write(cloudpickle.dumps({{"args": [add]}}))
"""
    files = script_bundle(spool, source) | {"argument": (spool.scratch / "argument").read_bytes()}
    assert spool.result(spool.run("call", files)) == ([10], 1)


def test_functions_own_result_folder_is_moved_aside(spool):
    status = spool.call(lambda: os.makedirs("result/plots") or 5)
    assert (spool.result(status), os.listdir(spool.folder(status) / "result.1")) == (5, ["plots"])


def test_kill_works_again_and_again_under_a_wrapper_that_does_not_exec(spool):
    wrapper = write(spool.scratch / "python", f'#!/bin/sh\n{sys.executable} "$@"\nexit $?')
    wrapper.chmod(0o755)
    for job in (1, 2):
        spool.pids(
            spool.drop("call", bundle(lambda: print(1) or time.sleep(600)) | {"job.toml": f'python = "{wrapper}"'})
        )
        spool.kill(job)
        assert spool.final(job)["signal"] == signal.SIGTERM


def test_print_shows_while_the_function_runs_and_kill_ends_it(spool):
    spool.drop("call", bundle(lambda: print(1) or time.sleep(600)))
    assert spool.pids("call") == [1]
    spool.kill(1)
    assert (spool.final(1)["state"], spool.final(1)["signal"]) == ("cancelled", signal.SIGTERM)


VERSION = """
    import sys

    def main():
        total = sum(x * x for x in range(4) if x > 1)
        return total, sys.version_info[1]
"""


@pytest.mark.parametrize("minor", range(9, 15))
def test_function_runs_under_its_own_python_and_is_refused_under_any_other(spool, minor):
    python = python_or_skip(minor)
    options = f'python = "{python}"\nenv.PYTHONPATH = "{spool.scratch}/lib"'
    for (_, theirs), writer in pythons().items():
        if theirs < 9:
            continue
        status = spool.run("call", script_bundle(spool, VERSION, writer) | {"job.toml": options})
        if theirs == minor:
            assert spool.result(status) == (13, minor)
        else:
            assert status["reason_code"] == "python_mismatch", (theirs, status["reason"])
            assert f"another version of Python than this 3.{minor}" in str(spool.result(status))


def test_interpreter_needs_nothing_installed_and_sees_what_is_installed_later(spool):
    def probe():
        from importlib.util import find_spec

        return sys.prefix, [name for name in ("psutil", "typer", "launcher", "late") if find_spec(name)]

    venv = spool.scratch / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    assert spool.result(spool.call(probe, options=f'python = "{venv}"')) == (str(venv), [])
    source = write(spool.scratch / "source", {"late.py": ""})
    write(next(venv.glob("lib/*/site-packages")) / "editable.pth", str(source))
    assert spool.result(spool.call(probe, options=f'python = "{venv}"')) == (str(venv), ["late"])


def test_interpreter_that_is_no_python_is_named(spool):
    fake = write(spool.scratch / "python", "#!/bin/sh\necho 'libpython is missing' >&2; exit 1")
    fake.chmod(0o755)
    status = spool.call(abs, -1, options=f'python = "{fake}"')
    assert (status["state"], status["reason"]) == ("failed", f"{fake} cannot run jobs: libpython is missing")


def test_interpreter_that_is_too_old_is_named(spool):
    assert "need Python 3.9 or newer" in spool.call(abs, -1, options=f'python = "{python_or_skip(8)}"')["reason"]


def test_job_whose_interpreter_hangs_can_be_killed(spool):
    fake = write(spool.scratch / "python", f"#!/bin/sh\ntouch {spool.scratch}/hanging; sleep 600")
    fake.chmod(0o755)
    spool.drop("call", bundle(abs, -1) | {"job.toml": f'python = "{fake}"'})
    until((spool.scratch / "hanging").exists)
    spool.kill(1)
    assert spool.final(1)["reason"] == "cancelled before it started"


def test_task_leaves_no_variable_to_the_next_call_of_its_launcher(idle):
    executor = spooler.Spool(idle.configure(cpus=1).start().root, snapshot=False)

    def seen(_=None):
        return os.getppid(), os.environ.get("SPOOL_TASK_ID")

    (first, task), (second, none) = *executor.map(seen, [0]), executor.submit(seen).result()
    assert (first, task, none) == (second, "0", None)


def test_warm_launcher_reads_an_archive_on_the_path_as_it_is_now(idle, tmp_path):
    executor = spooler.Spool(idle.configure(cpus=1).start().root, snapshot=False)
    call = executor.options(env={"PYTHONPATH": str(tmp_path / "lib.zip")})
    for text in ("first", "the second"):
        with zipfile.ZipFile(tmp_path / "lib.zip", "w") as archive:
            archive.writestr("padding", text)
            archive.writestr("zipped.py", f"TEXT = {text!r}")
        assert call.submit(lambda: __import__("zipped").TEXT).result() == text
