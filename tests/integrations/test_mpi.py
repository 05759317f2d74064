import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import REPOSITORY, is_alive, until, write
from spooler.client.drops.write import inherited
from spooler.model import mpi

RANK = """
import json, os, sys, time
from mpi4py import MPI
ranks = MPI.COMM_WORLD.gather({"pid": os.getpid(), "cores": sorted(os.sched_getaffinity(0))})
if ranks:
    print(json.dumps(ranks))
while sys.argv[1:]:
    time.sleep(1)
"""
LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture
def with_mpi(idle):
    """mpirun listens on every address, so it gets a network that has only loopback."""
    real = shutil.which("mpirun") or pytest.skip("needs mpirun: apt install openmpi-bin")
    apart = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]
    if subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    (folder := idle.scratch / "bin").mkdir()
    words = shlex.join([*apart, sys.executable, "-Sc", LOOPBACK_UP, real])
    (folder / "mpirun").write_text(f'#!/bin/sh\nexec {words} "$@"\n')
    (folder / "mpirun").chmod(0o755)
    (idle.scratch / "rank.py").write_text(RANK)
    idle.env |= {
        "PATH": f"{folder}:{Path(sys.executable).parent}:{idle.env['PATH']}",
        "TMPDIR": str(idle.scratch),
        "OMPI_MCA_btl_vader_backing_directory": str(idle.scratch),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    return idle


def ranks_of(spool, job):
    until(lambda: spool.stdout(job).endswith("\n") or spool.status(job)["ended"])
    assert spool.stdout(job), spool.stderr(job)
    return json.loads(spool.stdout(job))


@pytest.mark.usefixtures("with_mpi")
def test_ranks_run_on_their_jobs_cores_and_no_others_and_kill_leaves_none(limited):
    spool = limited.start()
    singles = [spool.submit("--", "mpirun", *count, "python", "rank.py", "stay") for count in ([], ["-n", 2])]
    hyperthreads = ["--env", "HWLOC_SYNTHETIC=core:1 pu:2", "--env", "HWLOC_THISSYSTEM=1"]
    double = spool.submit("--cpus", 2, *hyperthreads, "--", "mpirun", "-n", 2, "python", "rank.py", "stay")
    for jobs, counts, grace in ((singles, (1, 2), 0), ([double], (2,), None)):
        ranks = [ranks_of(spool, job) for job in jobs]
        cores = [sorted(spool.status(job)["allocation"]["cpus"]) for job in jobs]
        assert len({core for each in cores for core in each}) == 2
        assert [[rank["cores"] for rank in each] for each in ranks] == [
            [each] * count for each, count in zip(cores, counts, strict=True)
        ]
        spool.kill(*jobs, grace=grace)
        assert {spool.final(job)["state"] for job in jobs} == {"cancelled"}
        assert not [rank for each in ranks for rank in each if is_alive(rank["pid"])]


def test_example_runs_as_it_is_written(with_mpi):
    spool = with_mpi.start()
    (example,) = re.findall(r"```sh\n(.*?)```", (REPOSITORY / "docs/guides/mpi.md").read_text(), re.DOTALL)
    shown = subprocess.check_output(["bash", "-ec", example], env=spool.env, cwd=REPOSITORY, text=True)
    assert f"# → {shown.splitlines()[-1]}\n" in example


def test_what_the_user_decided_stays(tmp_path):
    (tmp_path / ".openmpi").mkdir()
    (tmp_path / ".openmpi/mca-params.conf").write_text("rmaps_base_no_oversubscribe = 1\n# orte_set_default_slots = 9")
    in_files = mpi.parameters_in_home(str(tmp_path))
    settings = mpi.settings_for({"OMPI_MCA_hwloc_base_binding_policy": "core"}, in_files, 3)
    assert {name: value for name, value in settings.items() if "_MCA_" in name} == {
        "OMPI_MCA_orte_set_default_slots": "3",
        "PRTE_MCA_prte_set_default_slots": "3",
    }


def test_each_task_goes_by_the_file_in_its_own_home(spool, tmp_path):
    write(tmp_path / "home1", {".openmpi": {"mca-params.conf": "orte_set_default_slots = 9"}})
    show = "echo ${OMPI_MCA_orte_set_default_slots-unset}"
    job = spool.submit("--array", "0-2", "--env", f"HOME={tmp_path}/home{{task}}", "--", "sh", "-c", show)
    spool.final(job)
    assert [spool.ctl("logs", f"{job}.{task}").stdout for task in range(3)] == ["1\n", "unset\n", "1\n"]


def test_job_goes_by_a_file_that_was_written_just_after_the_last_job(spool, tmp_path):
    words = "--env", f"HOME={tmp_path}/own", "--", "sh", "-c", "echo ${OMPI_MCA_orte_set_default_slots-unset}"
    before = spool.final(spool.submit(*words))
    write(tmp_path / "own", {".openmpi": {"mca-params.conf": "orte_set_default_slots = 9"}})
    after = spool.final(spool.submit(*words))
    assert (spool.stdout(before), spool.stdout(after)) == ("1\n", "unset\n")


@pytest.mark.xdist_group("shared")
def test_drop_goes_by_the_home_that_its_login_sets(shared):
    alice = shared.user("alice")
    other = {".openmpi": {"mca-params.conf": "orte_set_default_slots = 9"}}
    with alice.acting():
        write(alice.home / "other", other)
        write(alice.home / ".profile", "export HOME=$HOME/other")
    shared.start()
    job = alice.run("job.sh", "echo $HOME ${OMPI_MCA_orte_set_default_slots-unset}")
    assert alice.stdout(job) == f"{alice.home}/other unset\n"


def test_job_does_not_hand_its_settings_to_one_that_it_submits():
    own = {"OMPI_MCA_rmaps_base_oversubscribe": "0"}
    assert inherited(mpi.settings_for({}, [], 3) | own) == own
