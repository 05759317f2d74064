import asyncio
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request

import psutil
import pytest

from harness import LIVE, REPOSITORY, until
from spooler import SpoolError

pytestmark = pytest.mark.xdist_group("cluster")


@pytest.fixture
def connect(idle, monkeypatch):
    """Dask is imported late, so that only the process that runs these tests pays for it."""
    from distributed import Client

    from spooler.integrations.dask import SpoolCluster

    spool = idle
    (temporary := spool.scratch / "tmp").mkdir()
    for name, value in {"SPOOL_DIR": spool.root, "TMPDIR": temporary, "PATH": os.defpath}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.chdir(spool.scratch)
    with contextlib.ExitStack() as stack:

        def connect(**keywords):
            cluster = stack.enter_context(SpoolCluster(**{"cores": 1, "memory": "1GB", "spool": spool.root} | keywords))
            return cluster, stack.enter_context(Client(cluster))

        yield connect
    assert not (spool.pid() and live(spool))
    assert not list(temporary.glob("spooler-dask-*"))


def live(spool):
    return sorted(job["state"] for job in spool.jobs() if job["state"] in LIVE)


def test_workers_are_jobs_that_scale_up_and_down_keep_their_results_and_raise_when_the_last_dies(spool, connect):
    cluster, client = connect(walltime="0:10:00", nanny=False, job_extra_directives=["--priority 3"])
    cluster.scale(3)
    client.wait_for_workers(2)
    assert live(spool) == ["queued", "running", "running"]
    assert spool.status(1)["request"] == {"cpus": 1, "mem": 10**9, "gpus": 0, "time": 600}
    assert spool.status(1)["priority"] == 3
    workers = cluster.scheduler.workers
    assert [worker.memory_limit for worker in workers.values()] == [10**9, 10**9]
    kept = [client.scatter(address, workers=[address]) for address in list(workers)]
    addresses = list(workers)
    cluster.scale(2)
    until(lambda: live(spool) == ["running", "running"])
    assert list(workers) == addresses
    cluster.scale(1)
    until(lambda: live(spool) == ["running"])
    assert client.gather(kept) == addresses
    with pytest.raises(SpoolError, match=r"is gone: job . failed: exit code 4"):
        client.submit(os._exit, 4).result()


def test_adapt_waits_its_turn_with_one_whole_job_that_admits_no_stranger_and_then_goes(spool, connect, gate):
    from distributed.comm import connect as dial

    async def call_without_key(address):
        await (await dial(address.replace("tls://", "tcp://"), timeout=0.2)).close()

    spool.when(spool.drop("first.sh", gate.wait), state="running")
    cluster, client = connect(cores=2)
    adaptive = cluster.adapt(maximum_jobs=1, interval="20ms")
    answer = client.submit(lambda: os.environ["SPOOL_JOB_ID"])
    until(lambda: live(spool) == ["queued", "running"])
    with pytest.raises(TimeoutError):
        client.wait_for_workers(1, timeout=0.3)
    gate.open()
    assert answer.result() == "2"
    client.wait_for_workers(2)

    (worker, _) = addresses = list(cluster.scheduler.workers)
    pids = client.run(os.getpid).values()
    processes = [psutil.Process(), *map(psutil.Process, pids), psutil.Process(next(iter(pids))).parent()]
    assert {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
    for address in (cluster.scheduler_address, worker):
        assert address.startswith("tls://127.0.0.1:")
        with pytest.raises(OSError):
            asyncio.run(call_without_key(address))
    page = f"http://127.0.0.1:{cluster.scheduler.http_server.port}/json/identity.json"
    with pytest.raises(urllib.error.HTTPError, match="404"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(page)

    assert list(cluster.scheduler.workers) == addresses
    answer.release()
    until(lambda: not live(spool))
    assert [step["status"] for _, step in adaptive.log] == ["up", "down"]


def test_worker_that_is_rejected_raises_and_is_not_submitted_for_ever(spool, connect):
    cluster, client = connect(gpus=99, security=False)
    cluster.adapt(minimum_jobs=1, maximum_jobs=1, interval="20ms")
    with pytest.raises(SpoolError, match=r"cannot start: job 1 was rejected: .*99"):
        client.submit(sum, client.map(abs, range(20))).result()
    with pytest.raises(SpoolError, match="job 1 was rejected"):
        client.wait_for_workers(1)
    assert len(spool.jobs()) == 1


def test_worker_that_ends_before_it_connects_raises_with_its_log_and_scale_replaces_it(spool, connect):
    cluster, client = connect(n_workers=1, security=False, job_script_prologue=["ls gone; exit"], log_directory="logs")
    with pytest.raises(SpoolError, match=r"(?s)did not start: job 1 failed: exit code 2.*ls: .*gone"):
        client.wait_for_workers(1)
    (spool.scratch / "gone").touch()
    cluster.scale(1)
    with pytest.raises(SpoolError, match="did not start: job 2 completed"):
        client.submit(abs, -1).result()


def test_closing_cancels_jobs_that_are_still_queued(spool, connect):
    spool.ask("pause", reason="")
    cluster, client = connect(n_workers=2, security=False)
    until(lambda: len(live(spool)) == 2)
    client.close()
    cluster.close()
    assert [job["state"] for job in spool.jobs()] == ["cancelled", "cancelled"]


def test_bad_arguments_are_refused_at_once(connect):
    with pytest.raises(SpoolError, match="walltime = 30 has no unit"):
        connect(walltime=30)
    with pytest.raises(ValueError, match="say what each job needs"):
        connect(memory=None)
    with pytest.raises(ValueError, match="processes = 2 is more than cores = 1"):
        connect(processes=2)


def test_example_runs_and_jobs_of_a_program_that_is_killed_end_by_themselves(spool):
    (example,) = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/guides/dask-cluster.md").read_text(), re.DOTALL)
    script = example + "    cluster.scale(2)\n    input()\n"
    spool.configure(cpus=1).reload()
    env = spool.env | {"TMPDIR": str(spool.scratch)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-uc", script], env=env, cwd=spool.scratch, **pipes) as program:
        assert f"# → {program.stdout.readline()}" in example
        until(lambda: live(spool) == ["queued", "running"])
        program.kill()
    until(lambda: not live(spool), timeout=10)
    assert "its cluster is gone" in spool.stderr(2)
