"""GPUs, through the real binding and a stand-in for NVIDIA's library."""

import subprocess
from pathlib import Path

import pytest

from gpu_lab import cards_of, job, notices
from harness import until
from nvml import G

DRIVER_NOT_LOADED, GPU_IS_LOST, VERSION_MISMATCH = 9, 15, 18


def test_cards_are_handed_out_exclusively_and_cpu_jobs_pass_those_that_wait(driver, idle):
    spool = idle.start()
    assert [cards_of(spool, job(spool, name, "--gpus 1")) for name in "ab"] == ["0", "1"]
    spool.when(job(spool, "c", "--gpus 1 --cpus 8"), reason="waiting for 1 GPU")
    assert cards_of(spool, job(spool, "cpu", "--env CUDA_VISIBLE_DEVICES=0", "true")) == ""
    spool.crash()
    spool.start().when("c", reason_code="gpus")
    spool.kill("a", "b")
    assert cards_of(spool, "c") == "0"
    assert spool.doctor()["GPU 1"] == "Stand-in, 16G"


def test_gpu_job_gets_cpus_for_each_card_and_threads_divided_among_them(driver, idle):
    spool = idle.start()
    status = spool.run("a.sh", "#SPOOL --gpus 2\necho $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER $OMP_NUM_THREADS")
    threads = max(1, len(status["allocation"]["cpus"]) // 2)
    assert (status["request"]["cpus"], spool.stdout(status)) == (4, f"0,1 PCI_BUS_ID {threads}\n")
    spool.configure(cpus=8, capacity="cpus_per_gpu = 3").reload()
    assert spool.run("b.sh", "#SPOOL --gpus 2\ntrue")["request"]["cpus"] == 6
    assert spool.run("part.sh", "#SPOOL --gpu-mem 8G\ntrue")["request"]["cpus"] == 2
    assert spool.run("c.sh", "#SPOOL --gpus 3\ntrue")["reason"] == "asks for 3 GPUs, and the spool has 2"
    assert spool.run("d.sh", "#SPOOL --gpu-mem 20G\ntrue")["reason"].endswith("the spool's cards is 16G, 16G")


def test_card_that_an_outsider_holds_is_passed_over_and_status_names_them(driver, idle):
    spool = idle.start()
    with subprocess.Popen(["sleep", "600"]) as outsider:
        try:
            driver.set(processes=[(0, outsider.pid, -1)])
            until(lambda: notices(spool))
            assert cards_of(spool, job(spool, "a", "--gpus 1")) == "1"
            held = f"GPU 0 is held by {spool.status(1)['user']}'s sleep (pid {outsider.pid}), outside the queue"
            spool.when(job(spool, "b", "--gpus 1"), reason=f"waiting for 1 GPU; {held}")
            assert spool.ctl("status").stdout.splitlines()[-1] == held
        finally:
            outsider.kill()
    assert cards_of(spool, "b") == "0"


def test_jobs_share_a_card_by_booked_memory_and_one_that_overruns_is_stopped(driver, limited):
    spool = limited.configure(cpus=8).start()
    assert [cards_of(spool, job(spool, name, "--gpu-mem 7G --cpus 1")) for name in "ab"] == ["0", "0"]
    assert cards_of(spool, job(spool, "whole", "--gpus 1")) == "1"
    spool.when(job(spool, "c", "--gpu-mem 7G --cpus 1"), reason="waiting for 7G on 1 GPU")
    (a,), (b,), (whole,) = map(spool.pids, ("a", "b", "whole"))
    driver.set(processes=[(0, a, 7 * G), (0, b, 8 * G), (1, whole, 15 * G)])
    status = spool.final("b")
    assert (status["state"], status["reason"]) == ("out_of_memory", "used 8G of a GPU's memory, and had booked 7G")
    assert cards_of(spool, "c") == "0"
    assert [spool.status(name)["state"] for name in ("a", "whole")] == ["running"] * 2
    assert "`spoolctl retry 2 --gpu-mem 14G`" in spool.ctl("wait", "b", code=1).stderr
    assert "14G on 1 GPU" in spool.ctl("retry", "b", "--gpu-mem", "14G").stdout
    spool.kill("whole", grace=0)
    assert spool.when("b", state="running")["allocation"]["gpus"] == [1]
    assert "shares no GPU" in spool.ctl("retry", "whole", "--gpu-mem", "1G", code=1).stderr


@pytest.mark.parametrize(
    ("card", "cause"), [((16 * G, GPU_IS_LOST, 0), "GPU is lost"), ((16 * G, 0, 2), "memory errors")]
)
def test_card_that_fails_is_out_of_service_until_it_is_well(driver, idle, card, cause):
    spool = idle.start()
    driver.set(cards=[card, (16 * G, 0, 0)])
    assert cause in until(lambda: notices(spool))[0]
    assert "GPU 0 is out of service" in spool.when(job(spool, "wide", "--gpus 2"), reason_code="gpus")["reason"]
    assert cards_of(spool, job(spool, "a", "--gpus 1", "true")) == "1"
    assert "GPU 0 is out of service" in spool.log("err.log")
    driver.set()
    assert cards_of(spool, "wide") == "0,1"


@pytest.mark.parametrize(
    "trouble", [{"error": VERSION_MISMATCH}, {"error": DRIVER_NOT_LOADED}, {"cards": [(16 * G, 0, 0)]}]
)
def test_jobs_wait_while_known_cards_are_missing_even_after_a_restart(driver, idle, trouble):
    idle.start().end()
    driver.set(**trouble)
    spool = idle.start()
    assert "GPU 1 is out of service" in spool.when(job(spool, "a", "--gpus 2"), reason_code="gpus")["reason"]
    driver.set()
    assert cards_of(spool, "a") == "0,1"


def test_paused_daemon_lets_go_of_nvml(driver, idle):
    spool = idle.start()
    assert driver.is_open()
    spool.ask("pause", reason="driver upgrade")
    assert not driver.is_open()
    spool.crash()
    spool.start().when(job(spool, "a", "--gpus 2"), reason_code="paused")
    assert notices(spool) == ["the spool is paused: driver upgrade"]
    assert not driver.is_open()
    assert "libnvidia-ml" not in Path(f"/proc/{spool.pid()}/maps").read_text()
    assert "paused" in spool.doctor()["gpu_mem"]
    spool.when(job(spool, "later", "--cpus 8"), reason_code="paused")
    spool.ask("resume")
    assert cards_of(spool, "a") == "0,1"
    assert spool.status("later")["state"] == "queued"


def test_settings_choose_the_cards_and_need_no_nvml(driver, idle):
    driver.set(error=DRIVER_NOT_LOADED)
    spool = idle.configure(capacity="gpus = [3, 1]").start()
    assert cards_of(spool, job(spool, "a", "--gpus 2")) == "1,3"
    assert spool.doctor()["gpu_mem"].startswith("not polled")
