"""GPUs on a shared spool, where a job can open only its own."""

import os
from pathlib import Path

import pytest

from gpu_lab import give_device_nodes, job
from harness import bundle, needs_cgroups, until, write
from nvml import Driver, G

pytestmark = pytest.mark.xdist_group("shared")

PROBE = """
import os

def look():
    return [number for number in (0, 1, 7) if os.system(f"head -c1 /dev/nvidia{number} >/dev/null 2>&1") == 0]

at_import = os.getpid(), look()
"""


@pytest.fixture
def driver(shared, nvml_library):
    driver = Driver(shared.scratch / "driver")
    shared.env |= {"LD_LIBRARY_PATH": str(nvml_library), "NVML_STAND_IN": str(driver.path)}
    return driver


@needs_cgroups
def test_job_opens_only_the_cards_that_it_was_given(shared, driver):
    give_device_nodes(shared)
    alice = shared.configure(cpus=8).start().user("alice")
    probe = "echo [$CUDA_VISIBLE_DEVICES] $(for n in 0 1 7; do head -c1 /dev/nvidia$n >/dev/null && echo $n; done)"
    assert alice.stdout(alice.run("none.sh", probe)) == "[]\n"
    assert "Operation not permitted" in alice.stderr(1)
    assert alice.stdout(alice.run("both.sh", f"#SPOOL --gpus 2\n{probe}")) == "[0,1] 0 1\n"
    for name, card, seen in (("a.sh", 0, "[0] 1\n"), ("b.sh", 1, "[0] 0\n")):
        status = alice.when(alice.drop(name, f"#SPOOL --gpus 1\n{probe}; sleep 600"), state="running")
        assert (status["allocation"]["gpus"], until(lambda status=status: alice.stdout(status))) == ([card], seen)
    with alice.acting():
        write(alice.home / "python", f"#!/bin/sh\n{probe} >&2; exit 1").chmod(0o755)
    early = alice.run("call", bundle(abs, 1) | {"job.toml": 'python = "~/python"'})
    assert early["reason"].endswith("cannot run jobs: []")
    assert shared.doctor()["gpus"] == "a job can open only its own"


@needs_cgroups
def test_preloaded_library_finds_the_jobs_cards_and_the_idle_launcher_has_none(shared, driver):
    give_device_nodes(shared)
    alice = shared.configure(cpus=8).start().user("alice")
    packages = write(shared.scratch / "site-packages", {"probe.py": PROBE})

    def report():
        import probe

        return probe.at_import, os.getppid(), probe.look()

    def run(gpus):
        options = f'gpus = {gpus}\npreload = ["probe"]\nenv = {{PYTHONPATH = "{packages}"}}'
        (importer, at_import), launcher, in_job = alice.result(
            alice.run("call", bundle(report) | {"job.toml": options})
        )
        assert importer == launcher and at_import == in_job
        assert "/launchers\n" in Path(f"/proc/{launcher}/cgroup").read_text()
        return launcher, in_job

    first, again, none = run(1), run(1), run(0)
    assert (first[1], again, none[1]) == ([1], first, [])
    alice.pids(job(alice, "takes-the-first", "--gpus 1"))
    assert run(1)[1] == [0]
    assert not [name for group in shared.cgroups() for name in group.glob("launcher-*")]


def test_one_users_idle_job_gives_way_to_anothers_and_all_see_its_use(shared, driver):
    driver.set([(16 * G, 0, 0)], busy=[(0, 60)])
    shared.configure(rest='[gpus]\nidle_after = "0.5s"\nstop_idle_after = "0.5s"').start()
    alice, bob = shared.user("alice"), shared.user("bob")
    (pid,) = alice.pids(job(alice, "notebook", "--gpus 1"))
    driver.set([(16 * G, 0, 0)], [(0, pid, 3 * G)], busy=[(0, 60)])
    until(lambda: "GPU 60% busy, 3G of GPU memory" in bob.ctl("status", 1).stdout)
    driver.set([(16 * G, 0, 0)], [(0, pid, 3 * G)])
    bob.when(1, reason="its GPU has been idle for over 0.5s")
    assert bob.final(job(bob, "train", "--gpus 1", "true"))["state"] == "completed"
    assert (alice.status(1)["reason_code"], bob.status(1)["usage"]["peak_gpu_mem"]) == ("gpu_idle", 3 * G)
    assert "job 2 waits" in alice.stderr(1)
