"""Parsl's apps as jobs. Its own suite covers the rest: make test-parsl."""

import os
import re
import signal
import sys
import time
from concurrent.futures import CancelledError

import parsl
import pytest
from parsl import File, bash_app, python_app
from parsl.app.errors import AppException, BashExitFailure
from parsl.executors.errors import InvalidResourceSpecification

import spooler
from harness import REPOSITORY
from spooler.integrations.parsl import SpoolExecutor


def loaded(spool):
    executor = SpoolExecutor(spool.root, options={"cwd": spool.scratch}, snapshot=False)
    return parsl.load(parsl.Config([executor], run_dir=str(spool.scratch / "runinfo"), initialize_logging=False))


def test_manuals_example_runs_as_jobs_named_after_the_apps(spool, monkeypatch, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/guides/parsl.md").read_text(), re.DOTALL)
    monkeypatch.chdir(spool.scratch)
    monkeypatch.setenv("SPOOL_DIR", str(spool.root))
    exec(example, {"__name__": "__main__"})
    assert capsys.readouterr().out.splitlines() == re.findall(r"# → (.*)", example)
    assert [(job["name"], job["request"]["time"]) for job in spool.jobs()] == [("count", 3600), ("total", 3600)]
    assert "seq 100" in (spool.scratch / "count.err").read_text()


def test_apps_get_their_files_and_each_failure_reaches_its_future(idle):
    spool = idle.configure(cpus=1).start()

    @python_app
    def call(function, *args, parsl_resource_specification=None):
        return function(*args)

    @bash_app
    def shout(inputs, stdout, stderr):
        return f"tr a-z A-Z < {inputs[0]}; echo oh >&2; exit 3"

    def hog():
        held = b"x" * (300 << 20)
        time.sleep(60)
        return held

    def limited(*args, **resources):
        return call(*args, parsl_resource_specification=resources)

    (text := spool.scratch / "in").write_text("quiet")
    with loaded(spool):
        failures = [
            (call(int, "x"), ValueError),
            (call(sys.exit, 3), AppException),
            (call(lambda: os.kill(os.getpid(), signal.SIGKILL)), spooler.JobFailed),
            (limited(hog, memory=100), spooler.JobOutOfMemory),
            (limited(time.sleep, 60, running_time_min=0.003), spooler.JobTimeout),
            (shout(inputs=[File(text)], stdout="out", stderr="err"), BashExitFailure),
            (limited(abs, 1, cores=99), spooler.SpoolError),
        ]
        assert [type(future.exception()) for future, _ in failures] == [kind for _, kind in failures]
    assert spool.status(1)["state"] == "failed"
    assert (spool.scratch / "out").read_text() == "QUIET"
    assert (spool.scratch / "err").read_text().endswith("oh\n")


def test_resources_override_the_executors_options_and_shutdown_kills_its_jobs_alone(spool, executor, gate):
    other = executor.options(cpus=0, command=gate.wait).submit()
    resources = {"cores": 2, "memory": 300, "gpus": 0, "priority": 5, "running_time_min": 1.5}
    with SpoolExecutor(spool.root, options={"priority": 1, "mem": "1G"}, snapshot=False) as apps:
        futures = [apps.submit(gate.function, resources), apps.submit(dict, {}, func="a keyword of the app")]
        spool.when(2, state="running")
    assert [(job["request"], job["priority"], job["state"]) for job in map(spool.status, (2, 3))] == [
        ({"cpus": 2, "mem": 300 << 20, "gpus": 0, "time": 90}, 5, "cancelled"),
        ({"cpus": 1, "mem": 1 << 30, "gpus": 0, "time": None}, 1, "cancelled"),
    ]
    assert [type(future.exception()) for future in futures] == [CancelledError] * 2
    assert not other.done()


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        ({"cores": 1, "memroy": 5}, "did you mean memory"),
        ({"cores": 1.5}, "cores = 1.5 is not a whole number"),
        ({"memory": "8G"}, "is not a number"),
        ({"running_time_min": -1}, "too small"),
    ],
)
def test_bad_resources_are_refused_with_parsls_error(tmp_path, resources, message):
    with pytest.raises(InvalidResourceSpecification, match=message):
        SpoolExecutor(tmp_path).submit(abs, resources, 1)


@pytest.mark.parametrize("options", [{"memroy": "1G"}, {"array": "0-3"}])
def test_bad_options_are_refused_when_the_executor_is_made(tmp_path, options):
    with pytest.raises(spooler.SpoolError, match=next(iter(options))):
        SpoolExecutor(tmp_path, options=options)


def test_repr_that_parsl_logs_has_no_secret(idle):
    shown = repr(SpoolExecutor(idle.root, options={"notify": "json://127.0.0.1:1/token", "cpus": 2}))
    assert "'cpus': 2" in shown and "token" not in shown
