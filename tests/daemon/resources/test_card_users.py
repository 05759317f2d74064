"""Processes from outside the queue: desktops, small contexts and MPS servers."""

import shutil

import pytest

from gpu_lab import cards_of, job, notices, outsiders, until_sampled, use_of
from harness import until
from nvml import G, M
from spooler.host.processes import name_of
from spooler.model.settings import read_settings

ONE_CARD = [(24564 * M, 0, 0)]
SERVER = "nvidia-cuda-mps-server"


@pytest.mark.parametrize("flags", ["--gpus 1", "--gpu-mem 24G"])
def test_workstation_with_a_desktop_runs_gpu_jobs(driver, idle, tmp_path, flags):
    with outsiders(tmp_path, "Xorg", "gnome-remote-desktop-daemon", "viewer") as (xorg, desktop, viewer):
        driver.set(ONE_CARD, [(0, desktop, 400 * M), (0, viewer, 176 * M)], graphics=[(0, xorg, 700 * M)])
        spool = idle.start()
        assert spool.final(job(spool, "a", flags, "true"))["state"] == "completed"
        assert notices(spool) == []
        assert spool.doctor()["GPU 0"] == "Stand-in, 24G, 1.2G used outside the queue"


@pytest.mark.parametrize(
    ("settings", "sizes", "is_held"),
    [
        ("", [512 * M], False),
        ("", [513 * M], True),
        ("", [300 * M, 400 * M], True),
        ("", [-1], True),
        ("small_context = 0", [M], True),
        ('small_context = "2G"', [2 * G], False),
        ('ignored_programs = ["/opt/bin/program-with-a-long-name"]', [9 * G, -1], False),
        ('ignored_programs = ["program"]', [9 * G], True),
    ],
)
def test_outsiders_hold_a_card_by_their_size_and_name(driver, idle, tmp_path, settings, sizes, is_held):
    with outsiders(tmp_path, *["program-with-a-long-name"] * len(sizes)) as pids:
        driver.set(processes=[(0, pid, size) for pid, size in zip(pids, sizes, strict=True)])
        spool = idle.configure(rest=f"[gpus]\n{settings}").start()
        assert cards_of(spool, job(spool, "a", "--gpus 1")) == str(int(is_held))
        assert [f"program-with-a-long-name (pid {pids[-1]})" in line for line in notices(spool)] == [True] * is_held


def test_outsiders_memory_counts_against_sharing(driver, idle, tmp_path):
    with outsiders(tmp_path, "blender") as (blender,):
        driver.set(ONE_CARD, graphics=[(0, blender, 7 * G)])
        spool = idle.start()
        waiting = "waiting for 18G on 1 GPU; up to 8G of GPU 0 is used outside the queue"
        spool.when(job(spool, "large", "--gpu-mem 18G"), reason=waiting)
        assert cards_of(spool, job(spool, "a", "--gpu-mem 12G")) == "0"
        spool.kill("large")
        spool.when(job(spool, "b", "--gpu-mem 6G"), reason_code="gpus")
    assert cards_of(spool, "b") == "0"


def test_what_a_job_renders_with_counts_once_against_its_booking(driver, idle):
    spool = idle.start()
    (both,), (renders,) = (spool.pids(job(spool, name, "--gpu-mem 4G")) for name in ("both", "renders"))
    driver.set(processes=[(0, both, 3 * G)], graphics=[(0, both, 3 * G), (0, renders, 5 * G)])
    assert spool.final("renders")["reason_code"] == "gpu_mem"
    assert spool.status("both")["state"] == "running"


def test_clients_of_an_mps_server_are_told_apart(driver, idle, tmp_path):
    with outsiders(tmp_path, SERVER, "client") as (server, client):
        driver.set(processes=[(0, server, 30 * M), (1, server, -1)], mps=[(1, client, 2 * G)])
        spool = idle.start()
        (a,), (b,) = (spool.pids(job(spool, name, "--gpu-mem 4G --cpus 1")) for name in "ab")
        assert [f"GPU 1 is held by {spool.status(1)['user']}'s client" in line for line in notices(spool)] == [True]
        driver.set(processes=[(0, server, 8 * G + 30 * M)], mps=[(0, a, 3 * G), (0, b, 5 * G)])
        assert spool.final("b")["reason"] == "used 5G of a GPU's memory, and had booked 4G"
        driver.set(processes=[(0, server, 3 * G + 30 * M)], mps=[(0, a, 3 * G)])
        until(lambda: spool.doctor()["GPU 0"] == "Stand-in, 16G, 30M used outside the queue")
        assert cards_of(spool, job(spool, "c", "--gpu-mem 11G --cpus 1")) == "0"


def test_mps_server_that_hides_its_clients_holds_a_card_only_beyond_the_jobs_bookings(driver, idle, tmp_path):
    with outsiders(tmp_path, SERVER) as (server,):
        driver.set(ONE_CARD, [(0, server, 30 * M)])
        spool = idle.start()
        spool.pids(job(spool, "a", "--gpu-mem 12G"))
        driver.set(ONE_CARD, [(0, server, 11 * G)])
        until(lambda: spool.doctor()["GPU 0"] == "Stand-in, 24G")
        assert cards_of(spool, job(spool, "b", "--gpu-mem 12G")) == "0"
        spool.kill("a", "b")
        assert "GPU 0 is held by a client of" in until(lambda: notices(spool))[0]


@pytest.mark.parametrize("lists_clients", [True, False])
def test_job_that_starts_an_mps_server_is_not_charged_for_more_than_it_uses(driver, idle, tmp_path, lists_clients):
    """The other job is a client of that server too, as all of one user's processes are."""
    (tmp_path / SERVER).symlink_to(shutil.which("sleep"))
    spool = idle.start()
    a, server = spool.pids(job(spool, "a", "--gpu-mem 4G --cpus 1", f"{tmp_path / SERVER} 600 & echo $!; wait"), 2)
    (b,) = spool.pids(job(spool, "b", "--gpu-mem 4G --cpus 1"))
    until(lambda: name_of(server) == SERVER[:15])
    driver.set(mps=[(0, a, 3 * G), (0, b, 4 * G)] * lists_clients)
    until(lambda: not lists_clients or use_of(spool, 1).get("gpu_mem") == 3 * G)
    driver.set(processes=[(0, server, 7 * G + M)], mps=[(0, a, 3 * G), (0, b, 4 * G)] * lists_clients, busy=[(0, 90)])
    until_sampled(spool, 1, gpu_mem=3 * G + M)
    until_sampled(spool, 2, gpu_busy=None)
    assert spool.status("a")["state"] == "running"


def test_ignored_program_never_has_an_empty_name(idle):
    """That would match every process of another pid namespace."""
    idle.configure(rest='[gpus]\nignored_programs = ["/opt/viewer/"]')
    assert read_settings(idle.layout.settings).gpus_ignored_programs == ("viewer",)
