"""Real training code with loader workers survives being stopped. These need PyTorch, and skip without it."""

import re
import sys
from pathlib import Path

import pytest

import spooler
from harness import REPOSITORY, loopback_only, text_of, until, write
from spooler.model.layout import JobFolder

pytest.importorskip("torch")
pytestmark = pytest.mark.timeout(600)

FIT = Path(__file__).with_name("torch_fit.py").read_text()
OPTIONS = {"cpus": 2, "time": "1h", "grace": "5m", "requeue": 1, "preemptible": True}
FLAGS = [f"--{name}={value}" for name, value in OPTIONS.items()]


def torchrun(python):
    ranks = "--nproc-per-node=2", "--master-addr=127.0.0.1"
    return [*loopback_only(), python, "-m", "torch.distributed.run", *ranks]


def wait_for_steps(spool, job, attempt):
    until(lambda: spool.status(job)["attempt"] >= attempt and "step" in spool.stdout(job), timeout=200)


def time_out_and_preempt(admin, owner, other, job):
    """Stops a job once in each way, and checks that it has then taken every step once."""
    wait_for_steps(owner, job, 1)
    admin.ask("pause", reason="")
    owner.ctl("update", job, "--time", "1s")
    owner.when(job, state="queued", attempt=2)
    owner.ctl("update", job, "--time", "1h")
    admin.ask("resume")
    wait_for_steps(owner, job, 2)
    assert other.final(other.submit("--", "true"))["state"] == "completed"
    wait_for_steps(owner, job, 3)
    status, folder = owner.final(job), JobFolder(owner.folder(job))
    assert status["state"] == "completed", owner.stderr(job)
    assert [attempt["reason_code"] for attempt in status["attempts"][:2]] == ["time", "preempted"]
    printed = "".join(text_of(each.stdout) for each in (folder.attempt(1), folder.attempt(2), folder))
    steps = re.findall(r"step (\d+)", printed)
    assert steps == list(map(str, range(len(steps)))) and len(steps) > 20


@pytest.mark.parametrize("how", ["stopping", "handler"])
@pytest.mark.parametrize("launch", ["command", "script", "torchrun", "torchrun-in-a-script"])
def test_a_run_that_is_timed_out_and_preempted_loses_no_step(spool, launch, how):
    write(spool.scratch / "fit.py", FIT)
    words = ["--", *(torchrun(sys.executable) if "torchrun" in launch else [sys.executable]), "fit.py", how]
    if "script" in launch:
        words[0] = write(spool.scratch / "fit.sh", '#!/bin/bash\nset -o pipefail\n"$@" | tee -a all.txt\n')
    time_out_and_preempt(spool, spool, spool, spool.submit(*FLAGS, *words))


def test_a_function_that_is_timed_out_and_preempted_loses_no_step(spool):
    def fit():
        import torch_fit

        return torch_fit.fit("stopping")

    write(spool.scratch / "torch_fit.py", FIT)
    job = spooler.Spool(spool.root, snapshot=False).options(cwd=spool.scratch, **OPTIONS).submit(fit)
    time_out_and_preempt(spool, spool, spool, job.id)
    assert job.result() is True


@pytest.mark.xdist_group("shared")
@pytest.mark.parametrize("launch", ["command", "torchrun"])
def test_a_run_gives_way_to_another_users_job_and_loses_no_step(shared, launch):
    alice, bob = map(shared.start().user, ("alice", "bob"))
    alice.env["PATH"] += ":/usr/sbin"
    with alice.acting():
        write(alice.home / "fit.py", FIT)
    program = torchrun(shared.python) if launch == "torchrun" else [shared.python]
    time_out_and_preempt(shared, alice, bob, alice.submit(*FLAGS, "--", *program, "fit.py", "stopping"))


def test_a_rank_may_take_longer_to_save_than_torchrun_would_wait(spool):
    write(spool.scratch / "fit.py", FIT)
    command = *torchrun(sys.executable), "fit.py", "stopping"
    job = spool.submit(*FLAGS, "--env", "BATCHES_BEFORE_SAVING=1700", "--", *command)  # 34 s, and torchrun waits 30
    wait_for_steps(spool, job, 1)
    spool.kill(job)
    until(lambda: spool.status(job)["state"] == "cancelled", timeout=200)
    assert list((spool.folder(job) / "checkpoints").iterdir())


def test_ranks_that_torch_has_spawned_get_to_save(spool):
    write(spool.scratch / "torch_fit.py", FIT)
    code = "import torch, torch_fit\ndef rank(_): torch_fit.fit('handler')\n"
    write(spool.scratch / "spawn.py", f"{code}if __name__ == '__main__': torch.multiprocessing.spawn(rank)")
    job = spool.submit(*FLAGS, "--", sys.executable, "spawn.py")
    wait_for_steps(spool, job, 1)
    spool.kill(job)
    spool.final(job)
    assert list((spool.folder(job) / "checkpoints").iterdir())


@pytest.mark.parametrize("launch", ["command", "torchrun"])
def test_a_run_that_does_not_listen_ends_without_waiting_for_its_grace(spool, launch):
    write(spool.scratch / "fit.py", FIT.replace("current.stopping", "False"))
    program = torchrun(sys.executable) if launch == "torchrun" else [sys.executable]
    job = spool.submit(*FLAGS, "--", *program, "fit.py", "deaf")
    wait_for_steps(spool, job, 1)
    spool.kill(job)
    assert spool.final(job)["state"] == "cancelled"


def test_the_manuals_example_for_torchrun_saves_when_it_is_stopped(spool):
    page = (REPOSITORY / "docs/guides/recipes.md").read_text()
    (source,) = re.findall(r"^```python\n(# ddp\.py\n.*?)^```$", page, re.MULTILINE | re.DOTALL)
    write(spool.scratch / "ddp.py", source)
    job = spool.submit(*FLAGS, "--", *torchrun(sys.executable), "ddp.py", 1_000_000)
    metrics = spool.folder(job) / "metrics.csv"
    until(lambda: text_of(metrics).count("\n") > 3, timeout=200)
    spool.kill(job)
    spool.final(job)
    last_step = int(metrics.read_text().splitlines()[-1].partition(",")[0])
    saved = spool.python(
        "-c",
        "from spooler import current; print(current.load_checkpoint()['step'])",
        env=spool.env | {"SPOOL_JOB_DIR": str(spool.folder(job))},
    )
    assert int(saved.stdout) == last_step + 1
