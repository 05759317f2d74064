import os
import re
import subprocess
import sys
import time

import psutil
import pytest

import spooler
from dask_lab import Cluster
from harness import REPOSITORY, Gate, is_alive, text_of, until, write
from spooler import current


@pytest.fixture
def cluster(idle, tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"), hidden=idle.scratch)
    cluster.gate = Gate(cluster.file.with_name("gate"))
    yield cluster
    cluster.close()


def test_jobs_wait_for_their_cluster_and_then_run_there_as_they_would_here(spool, executor, cluster):
    """One cluster serves many promises, since it takes seconds to start."""
    write(spool.home / ".config", {"spooler": {"clusters.toml": f'lab = "{cluster.file}"'}})
    line = "cat data; echo oops >&2; echo $A $CUDA_VISIBLE_DEVICES > file; ln -s file made; mkdir empty; "
    line += f"{sys.executable} -c 'import spooler.current' && exit 3"
    manifest = f'dask = "lab"\ngpus = 1\nenv = {{A = "a"}}\ncommand = "{line}"'
    spool.drop("bundle", {"job.toml": manifest, "data": "travelled"})
    until(lambda: "cannot read" in spool.status("bundle")["reason"])
    assert (spool.status("bundle")["state"], spool.status("bundle")["reason_code"]) == ("queued", "dask")
    cluster.start_scheduler()
    spool.when("bundle", reason="waiting for a Dask worker with GPU=1")
    cluster.start_worker("GPU=1 MEMORY=8e9")
    ended = spool.final("bundle")
    assert (ended["state"], ended["exit_code"], ended["allocation"]["cpus"]) == ("failed", 3, [])
    assert (spool.stdout(ended), spool.stderr(ended)) == ("travelled", "oops\n")
    assert (spool.folder(ended) / "made").read_text() == "a 0\n"
    assert (spool.folder(ended) / "made").is_symlink() and (spool.folder(ended) / "empty").is_dir()
    both = spool.folder(spool.run("both.toml", 'dask = "lab"\narray = "0-1"\ncommand = "echo {task} >> all"'))
    assert sorted(path.read_text() for path in both.rglob("all")) == ["0\n", "1\n"]

    there = executor.options(dask=cluster.address)
    big = there.submit(bytes.upper, executor.submit(bytes.__mul__, b"ab", 3 << 20))
    hungry = there.options(mem="50M").submit(lambda: (b"x" * (200 << 20), time.sleep(60)))
    slow, broken = there.options(time="300ms").submit(time.sleep, 60), there.submit(int, "x")
    assert big.result() == b"AB" * (3 << 20)
    kinds = [type(job.exception()) for job in (hungry, slow, broken)]
    assert kinds == [spooler.JobOutOfMemory, spooler.JobTimeout, ValueError]

    for grace, said in ((30, "told"), (0, "")):
        job = spool.submit("--dask", "lab", "--command", "trap 'echo told; exit' TERM; sleep 60 & echo $!; wait")
        (pid,) = spool.pids(job)
        spool.kill(job, grace=grace)
        assert (spool.final(job)["state"], spool.stdout(job).split()[1:]) == ("cancelled", said.split())
        assert not is_alive(pid)

    options = "--dask", "lab", "--time", "1h", "--signal", "USR1@59m58s"
    warned = spool.final(spool.submit(*options, "--command", "trap 'echo warned; exit 0' USR1; sleep 60 & wait"))
    assert (warned["state"], spool.stdout(warned)) == ("completed", "warned\n")

    (snippet,) = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/guides/dask.md").read_text(), re.DOTALL)
    printed = spool.python("-c", snippet, env=spool.env | {"MY_SCHEDULER": cluster.address}).stdout
    assert printed == snippet.partition("# → ")[2]
    until(lambda: not list(cluster.file.parent.glob("scratch/**/job-*")))


def test_worker_killed_in_mid_sweep_loses_its_task_which_runs_again_only_on_request(spool, executor, cluster):
    cluster.start_scheduler()
    for _ in range(2):
        cluster.start_worker("CPU=1")
    runs, wait, root = cluster.file.with_name("runs"), cluster.gate.function, str(spool.root)

    def work(n):
        with open(runs, "a") as file:
            file.write(str(n))
        resumed = current.load_checkpoint()
        current.save_checkpoint(f"saved by {n}")
        print(os.getpid(), flush=True)
        return wait((resumed, os.path.exists(root)))

    sweep = executor.options(dask=cluster.file).sweep(work, n=range(4))
    saved = until(lambda: next(sweep.dir.glob("tasks/0/*/checkpoints/*.pkl"), None)).parent.parent
    pid, number = int(until(lambda: text_of(saved / "stdout.log"))), int(saved.name)
    spool.crash()
    spool.start()
    next(worker for worker in cluster.workers if worker.pid == psutil.Process(pid).parent().ppid()).kill()
    assert isinstance(sweep.tasks[number].exception(), spooler.JobLost)
    until(lambda: not is_alive(pid))
    running = until(lambda: [task["task"] for task in spool.tasks(sweep.id) if task["state"] == "running"])[0]
    with pytest.raises(spooler.SpoolError, match="runs on Dask, where a job keeps the time limit"):
        sweep.tasks[running].update(time="1h")
    cluster.gate.open()
    assert spool.final(sweep.id)["tasks"] == {"completed": 3, "lost": 1}
    assert sorted(runs.read_text()) == list("0123")
    spool.ask("retry", jobs=[str(sweep.id)], failed=True, limits={})
    assert executor.job(sweep.id).result()[number][1] == (f"saved by {number}", os.geteuid() != 0)


def test_python_without_distributed_fails_with_the_line_that_installs_it(spool, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    ended = spool.run("a.toml", f'command = "true"\ndask = "127.0.0.1:1"\npython = "{tmp_path}/bare"')
    assert (ended["state"], ended["reason"].partition(" -m ")[2]) == ("failed", "pip install distributed")


def test_probe_that_talks_nonsense_stops_only_its_own_job(spool, tmp_path):
    python = write(tmp_path / "python", "#!/bin/sh\n[ $2 = --probe ] && printf '%0200000d\\n' 0 | tr 0 [ >&0; exit 1")
    python.chmod(0o755)
    ended = spool.run("a.toml", f'command = "true"\ndask = "nowhere"\npython = "{python}"')
    assert ended["reason_code"] == "bad_interpreter"
