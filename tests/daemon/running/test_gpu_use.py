"""What each job uses, while it runs and in the end, and what happens to a job whose cards are idle."""

import json
import re
import time

import pytest

from gpu_lab import cards_of, job, notices, outsiders, until_sampled
from harness import until
from nvml import G, M
from spooler.daemon.resources.card_users import GpuSample
from spooler.daemon.running.gpu_use import GpuUse
from spooler.model.status import Usage, seconds_of
from terminal import Terminal

ONE_CARD = [(16 * G, 0, 0)]
MARK = '[gpus]\nidle_after = "0.5s"\n'


def test_mean_load_is_weighted_by_time_and_leaves_out_what_was_not_seen():
    use = GpuUse()
    for now, busy, mem in ((0, 1, 5), (1, 1, 9), (6, 0, 7), (7, None, None), (1000, 0, 2), (1002, 0, 2)):
        use.add(GpuSample(busy, mem), now)
    assert use.added_to(Usage()) == Usage(gpu_busy=0.2, peak_gpu_mem=9, gpu_sampled=10)
    assert (use.idle_for(1003), use.idle_for(2000)) == (2, 0)


def test_job_that_was_seen_only_while_it_did_nothing_has_no_figures():
    use = GpuUse()
    for now, busy, mem in ((0, 0, 0), (1, None, None), (2, None, None), (3, 0, 0)):
        use.add(GpuSample(busy, mem), now)
    assert use.added_to(Usage()) == GpuUse(*use.totals()).added_to(Usage()) == Usage()


def test_sweep_has_the_mean_load_of_all_its_tasks_time():
    total = (
        Usage().plus(Usage(1, 5, 1.0, 8, gpu_sampled=30)).plus(Usage(2, 3, 0.2, 9, gpu_sampled=10)).plus(Usage(1, 1))
    )
    assert total.to_json(has_gpus=True) == {"cpu_seconds": 4, "peak_mem": 5, "gpu_busy": 0.8, "peak_gpu_mem": 9}


def test_status_and_top_show_what_a_job_uses_now_and_the_end_keeps_it(driver, limited, gate):
    driver.set(busy=[(0, 90), (1, 50)])
    spool = limited.configure(cpus=8).start()
    work = f"import os\nprint(os.getpid())\ndata = b'x' * (200 << 20)\nwhile not os.path.exists('{gate.path}'): pass"
    (pid,) = spool.pids(spool.drop("a.py", f"#SPOOL --gpus 2\n{work}"))
    driver.set(processes=[(0, pid, 3 * G), (1, pid, 7 * G)], busy=[(0, 90), (1, 50)])
    until_sampled(spool, 1, gpu_mem=7 * G)
    now = r"\nnow +(0\.[1-9]|1\.\d) CPUs busy, 2\d\d(\.\d)?M of memory, GPU 70% busy, 7G of GPU memory\n"
    until(lambda: re.search(now, spool.ctl("status", 1).stdout))
    until(lambda: re.search(r"running .* GPU 70% 7G, CPU \d+%, 2\d\d(\.\d)?M\n", spool.ctl("top").stdout))
    with Terminal(spool, "top") as terminal:
        terminal.shows("GPU 70% 7G")
    driver.set(processes=[(0, pid, G)], busy=[(0, 90), (1, 50)])
    until_sampled(spool, 1, gpu_mem=G)
    gate.open()
    usage = spool.final(1)["usage"]
    assert usage["peak_gpu_mem"] == 7 * G and 0.3 < usage["gpu_busy"] <= 0.7
    assert until(lambda: (saved := spool.on_disk(spool.status(1)))["ended"] and saved)["usage"] == usage
    assert json.loads(spool.ctl("status", "--json", 1).stdout)[0]["attempts"][0]["usage"] == usage
    shown = spool.ctl("status", 1).stdout
    assert re.search(r"on cards 0 1, \d\d% busy, peak 7G\n", shown) and "\nnow" not in shown


def test_job_with_no_card_has_no_gpu_use_and_a_sweep_shows_its_tasks_together(spool, gate):
    spool.submit("--array", "0-1", "--command", gate.wait)
    uses = until(lambda: len(found := spool.ask("use")["jobs"]) == 3 and {use["job"]: use for use in found})
    assert uses["1"]["mem"] == uses["1.0"]["mem"] + uses["1.1"]["mem"]
    until(lambda: re.search(r"\nnow +[\d.]+ CPUs busy, [\d.]+[BKM] of memory\n", spool.ctl("status", 1).stdout))
    gate.open()
    assert spool.final(1)["usage"].keys() == {"cpu_seconds", "peak_mem"}


def test_use_of_cards_is_kept_through_a_restart_even_if_the_job_ends_meanwhile(driver, idle, gate):
    spool = idle.start()
    (pid,) = spool.pids(job(spool, "a", "--gpus 1", gate.wait))
    driver.set(processes=[(0, pid, 9 * G)], busy=[(0, 100)])
    until_sampled(spool, 1, gpu_mem=9 * G)
    spool.end()
    driver.set()
    gate.open()
    usage = spool.start().final(1)["usage"]
    assert usage["peak_gpu_mem"] == 9 * G and usage["gpu_busy"] > 0


def test_jobs_that_share_a_card_each_get_their_own_load_or_none(driver, idle):
    spool = idle.start()
    (a,), (b,) = (spool.pids(job(spool, name, "--gpu-mem 4G")) for name in "ab")
    shared = {"processes": [(0, a, G), (0, b, 2 * G)], "busy": [(0, 80)]}
    driver.set(**shared, load=[(0, a, 75), (0, b, 0)])
    until_sampled(spool, 1, gpu_busy=0.75, gpu_mem=G)
    until_sampled(spool, 2, gpu_busy=0, gpu_mem=2 * G)
    driver.set(**shared)
    until_sampled(spool, 2, gpu_busy=None, gpu_mem=2 * G)


def test_job_with_idle_cards_is_marked_until_it_works_and_is_not_stopped_by_default(driver, idle):
    driver.set(ONE_CARD)
    spool = idle.configure(rest=MARK).start()
    (pid,) = spool.pids(job(spool, "a", "--gpus 1"))
    spool.when(job(spool, "b", "--gpus 1"), reason_code="gpus")
    marked = spool.when("a", state="running", reason_code="gpu_idle", reason="its GPU has been idle for over 0.5s")
    assert marked["reason"] in spool.ctl("status").stdout
    driver.set(ONE_CARD, [(0, pid, G)], video=[(0, 30)])
    spool.when("a", reason_code="running", reason="running")
    assert spool.stderr("a") == ""


def test_idle_tasks_are_named_below_the_queue(driver, idle):
    spool = idle.configure(rest=MARK).start()
    spool.submit("--array", "0-1", "--gpus", 1, "--command", "sleep 600")
    until(lambda: notices(spool) == ["tasks whose GPUs have been idle for over 0.5s: 1.0, 1.1"])


@pytest.mark.parametrize(
    ("outsider", "kind", "expected"),
    [
        ("gnome-shell", "graphics", 0),
        ("in-a-container", "processes", 0.4),
        ("nvidia-cuda-mps-server", "processes", 0.4),
    ],
)
def test_load_of_an_outsider_counts_for_the_job_only_if_it_may_work_for_it(driver, idle, outsider, kind, expected):
    spool = idle.start()
    (pid,) = spool.pids(job(spool, "a", "--gpus 1"))
    with outsiders(idle.scratch, outsider) as (other,):
        lists = {"processes": [(0, pid, G)], "graphics": []}
        lists[kind].append((0, other, 100 * M))
        driver.set(**lists, busy=[(0, 40)], load=[(0, other, 40)])
        until_sampled(spool, 1, gpu_mem=G, gpu_busy=expected)


@pytest.mark.parametrize(
    ("outsider", "busy", "own_load", "others_load", "expected"),
    [
        ("Xorg", 95, 0, 0, 0.95),
        ("Xorg", 95, 0, 2, 0.95),
        ("Xorg", 95, 80, 2, 0.8),
        ("Xorg", 0, 7, 0, 0.07),
        ("nvidia-cuda-mps-server", 95, 0, 95, 0.95),
    ],
    ids=["no samples", "only the desktop's samples", "its own samples", "burst between two looks", "ignored MPS"],
)
def test_working_job_never_has_no_load(driver, idle, outsider, busy, own_load, others_load, expected):
    spool = idle.configure(rest=f'[gpus]\nignored_programs = ["{outsider}"]').start()
    (pid,) = spool.pids(job(spool, "a", "--gpus 1"))
    with outsiders(idle.scratch, outsider) as (other,):
        loads = [(0, pid, own_load), (0, other, others_load)]
        driver.set(processes=[(0, pid, G), (0, other, 30 * M)], busy=[(0, busy)], load=loads)
        until_sampled(spool, 1, gpu_mem=G, gpu_busy=expected)


def test_burst_between_two_looks_counts_for_a_job_that_is_alone(driver, idle):
    spool = idle.start()
    (pid,) = spool.pids(job(spool, "a", "--gpus 1"))
    driver.set(processes=[(0, pid, G)], load=[(0, pid, 7)])
    until_sampled(spool, 1, gpu_mem=G, gpu_busy=0.07)


def test_job_whose_processes_the_driver_does_not_list_has_no_peak(driver, idle, gate):
    spool = idle.start()
    spool.pids(job(spool, "a", "--gpus 1", gate.wait))
    until_sampled(spool, 1, gpu_mem=0)
    driver.set(busy=[(0, 90)])
    until_sampled(spool, 1, gpu_busy=0.9, gpu_mem=None)
    gate.open()
    assert spool.final(1)["usage"]["peak_gpu_mem"] is None


def test_short_job_does_not_get_the_load_of_the_job_before_it(driver, idle):
    driver.set(busy=[(0, 90)])
    spool = idle.start()
    status = spool.final(job(spool, "a", "--gpus 1", "sleep 0.2"))
    if time.time() - seconds_of(status["started"]) >= 1:
        pytest.skip("the machine was too slow for a short job")
    assert (status["usage"]["gpu_busy"], status["usage"]["peak_gpu_mem"]) == (None, None)


def test_narrow_top_shows_the_gpu_in_a_row_and_all_of_the_chosen_jobs_use(driver, idle):
    spool = idle.start()
    (pid,) = spool.pids(job(spool, "train-resnet50-lr3-seed1", "--gpu-mem 15.5G --mem 1.5G"))
    driver.set(processes=[(0, pid, 14500 * M)], busy=[(0, 93)])
    with Terminal(spool, "top", lines=24) as terminal:
        until(lambda: re.search(r"1x15.5G .* GPU 93% 14.2G", terminal.text()))
        until(lambda: re.search(r"is running; GPU 93% 14.2G, CPU \d+%, [\d.]+[BKM]\n", terminal.text()))


def test_card_that_reports_no_load_is_never_idle(driver, idle):
    driver.set(busy=[(0, -1)])
    spool = idle.configure(rest=MARK).start()
    spool.pids(job(spool, "unknown", "--gpus 1"))
    spool.when(job(spool, "idle", "--gpus 1"), reason_code="gpu_idle")
    assert spool.status("unknown")["reason_code"] == "running"
    spool.kill("unknown")
    assert spool.final("unknown")["usage"]["gpu_busy"] is None


def test_only_the_idle_job_in_the_way_is_warned_and_then_stopped(driver, idle):
    spool = idle.configure(cpus=8, rest=f'{MARK}stop_idle_after = "0.5s"').start()
    spool.when(job(spool, "first", "--gpus 1 --retries 3", "trap 'exit 0' TERM; sleep 600"), reason_code="gpu_idle")
    spool.when(job(spool, "second", "--gpus 1"), reason_code="gpu_idle")
    spool.when(job(spool, "cpus", "--cpus 8"), reason_code="cpus")
    assert spool.stderr("first") == ""
    spool.kill("cpus")
    assert cards_of(spool, job(spool, "waiter", "--gpus 1")) == "0"
    status = spool.final("first")
    assert (status["state"], status["reason_code"], status["attempt"]) == ("cancelled", "gpu_idle", 1)
    assert status["reason"].startswith("stopped because another job waited for a GPU that it had left idle for ")
    assert spool.stderr("first").startswith(
        "spooler: job 1: its GPU has been idle for over 0.5s and job 4 waits; unless that changes, it will be stopped"
    )
    assert (spool.status("second")["state"], spool.stderr("second")) == ("running", "")


def test_warning_lapses_when_nobody_waits_or_the_job_works_again(driver, idle):
    driver.set(ONE_CARD)
    spool = idle.configure(rest=f'{MARK}stop_idle_after = "1h"').start()
    (pid,) = spool.pids(job(spool, "a", "--gpus 1"))
    job(spool, "b", "--gpus 1")
    until(lambda: "job 2 waits" in spool.status("a")["reason"])
    spool.ask("hold", jobs=["b"])
    spool.when("a", reason="its GPU has been idle for over 0.5s")
    spool.ask("release", jobs=["b"])
    until(lambda: spool.stderr("a").count("will be stopped") == 2)
    driver.set(ONE_CARD, [(0, pid, G)], busy=[(0, 5)])
    spool.when("a", reason="running")


def test_job_is_warned_anew_when_its_notice_is_cut_short(driver, idle):
    driver.set(ONE_CARD)
    spool = idle.configure(rest=f'{MARK}stop_idle_after = "1h"').start()
    spool.pids(job(spool, "a", "--gpus 1"))
    job(spool, "b", "--gpus 1")
    until(lambda: "will be stopped" in spool.stderr("a"))
    spool.configure(rest=f'{MARK}stop_idle_after = "0.5s"').reload()
    assert spool.final("a")["reason_code"] == "gpu_idle"
    assert spool.stderr("a").count("will be stopped") == 2
