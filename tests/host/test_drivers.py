"""Old and faulty drivers, and the sizes that real cards report."""

import json
import subprocess
import sys

import pytest

from gpu_lab import cards_of, job, notices, outsiders
from harness import until, write
from nvml import DRIVERS, G, M, build_library
from spooler.host.gpus import nominal_size


@pytest.mark.parametrize("version", DRIVERS)
def test_every_driver_tells_who_uses_how_much(driver, idle, tmp_path, version):
    idle.env["LD_LIBRARY_PATH"] = str(build_library(write(tmp_path / "library", {}), version))
    spool = idle.start()
    pids = [spool.pids(job(spool, name, "--gpu-mem 5G --cpus 1"))[0] for name in "abc"]
    with outsiders(tmp_path, "first", "second") as (first, second):
        sizes = zip(pids, (2 * M, 4 * G + 2 * M, 6 * G), strict=True)
        driver.set(processes=[*((0, pid, size) for pid, size in sizes), (1, first, 2 * M), (1, second, 9 * G)])
        assert spool.final("c")["reason"] == "used 6G of a GPU's memory, and had booked 5G"
        until(lambda: [f"second (pid {second})" in line for line in notices(spool)] == [True])
    spool.kill("a", "b")
    assert [spool.final(name)["usage"]["peak_gpu_mem"] for name in "ab"] == [2 * M, 4 * G + 2 * M]


def ask_helper(spool, request):
    command = [sys.executable, "-m", "spooler.host.nvml"]
    return json.loads(subprocess.check_output(command, env=spool.env, input=request, text=True))["cards"]


def test_card_may_have_many_processes(driver, idle):
    driver.set(processes=[(0, 1, size) for size in range(1, 151)])
    assert ask_helper(idle, "cards\n")[0]["processes"] == [[1, size] for size in range(1, 151)]


def test_helper_gives_a_daemon_of_the_first_release_only_the_keys_that_it_knows(driver, idle):
    assert ask_helper(idle, "\n")[0].keys() == {"index", "uuid", "name", "minor", "mem", "used", "busy", "processes"}


def test_crash_of_the_library_is_reported_with_its_last_words(driver, idle):
    driver.set(crash=[["assertion failed in rm.c"]])
    spool = idle.start()
    cause = "the process that asks NVML died (Segmentation fault): assertion failed in rm.c"
    assert spool.doctor()["gpus"] == f"none: {cause}"
    assert cause in spool.final(job(spool, "a", "--gpus 1"))["reason"]
    assert spool.log("err.log").count(f"cannot look at the GPUs: {cause}") == 1


def test_exception_in_the_helper_is_reported(driver, idle, tmp_path):
    idle.env["PYTHONPATH"] = str(write(tmp_path / "site", {"pynvml.py": "raise ImportError('a clash of packages')"}))
    assert idle.start().doctor()["gpus"].endswith("exited with code 1: ImportError: a clash of packages")


@pytest.mark.parametrize(
    ("reported", "sold_as"),
    [
        *((11019, 11), (11264, 11), (12288, 12), (16160, 16), (20475, 20), (24564, 24), (32607, 32), (40536, 40)),
        *((49140, 48), (81559, 80), (95830, 94), (143771, 141), (183359, 180)),
        *((15109, 16), (15360, 16), (22919, 24), (23028, 24), (46068, 48)),  # with ECC in GDDR memory
    ],
)
def test_size_of_a_card_is_what_it_is_sold_with(reported, sold_as):
    assert nominal_size(reported * M) == sold_as * G


def test_requests_within_a_cards_nominal_size_fit(driver, idle):
    driver.set(cards=[(24564 * M, 0, 0)])
    spool = idle.start()
    assert spool.final(job(spool, "all", "--gpu-mem 24G", "true"))["state"] == "completed"
    assert [cards_of(spool, job(spool, name, "--gpu-mem 12G")) for name in "ab"] == ["0", "0"]
    spool.when(job(spool, "c", "--gpu-mem 1M"), reason_code="gpus")
    assert spool.final(job(spool, "over", "--gpu-mem 24577M"))["reason"] == (
        "asks for a little over 24G on 1 GPU, and the memory of the spool's cards is 24G"
    )


def test_setting_gives_the_size_where_nvml_cannot(driver, idle):
    driver.set(cards=[(0, 0, 0), (16 * G, 0, 0)])
    spool = idle.start()
    assert spool.final(job(spool, "early", "--gpu-mem 60G"))["reason"].endswith(
        "is unknown, 16G; the setting capacity.gpu_mem can give it"
    )
    assert "capacity.gpu_mem" in spool.doctor()["GPU 0"]
    spool.configure(cpus=8, capacity='gpu_mem = "120G"').reload()
    assert [cards_of(spool, job(spool, name, "--gpu-mem 60G")) for name in "ab"] == ["0", "0"]
    spool.when(job(spool, "c", "--gpu-mem 60G"), reason_code="gpus")
    assert [spool.doctor()[card] for card in ("GPU 0", "GPU 1")] == ["Stand-in, 120G", "Stand-in, 16G"]
