import os

from harness import Spool


def test_jobs_take_their_cpus_in_order(idle, gate):
    spool = idle.configure(cpus=3).start()
    for name, cpus in (("a.sh", 2), ("b.sh", 3), ("c.sh", 1)):
        spool.drop(name, f"#SPOOL --cpus {cpus}\n{gate.wait}")
    spool.when("b.sh", state="queued", reason="waiting for 3 CPUs")
    spool.when("c.sh", reason="waiting behind job 2, which it might delay: it has no time limit")
    gate.open()
    a, b, c = map(spool.final, (1, 2, 3))
    assert a["ended"] <= b["started"] <= c["started"]
    assert spool.on_disk(c)["state"] == "completed"


def test_job_that_no_longer_fits_waits_and_blocks_no_other(spool, gate):
    spool.drop("a.sh", gate.wait)
    spool.when(spool.drop("wide.sh", "#SPOOL --cpus 2\ntrue"), state="queued")
    spool.configure(cpus=1).reload()
    gate.open()
    assert spool.run("small.sh", "true")["state"] == "completed"
    assert spool.status("wide.sh")["reason"] == "asks for 2 CPUs, and the spool has 1"
    spool.configure(cpus=2).reload()
    assert spool.final("wide.sh")["state"] == "completed"


def test_short_job_fills_a_gap_and_a_long_one_does_not(spool, gate):
    spool.when(spool.drop("first.sh", f"#SPOOL --time 1h\n{gate.wait}"), state="running")
    spool.drop("wide.sh", "#SPOOL --cpus 2\ntrue")
    spool.drop("long.sh", "#SPOOL --time 2h\ntrue")
    assert spool.run("short.sh", "#SPOOL --time 10m\ntrue")["state"] == "completed"
    assert spool.status("long.sh")["reason"] == "waiting behind job 2, which it might delay: it could run too long"
    gate.open()
    assert spool.final("wide.sh")["ended"] <= spool.final("long.sh")["started"]


def test_priority_goes_before_arrival(idle, gate):
    spool = idle.configure(cpus=1).start()
    spool.when(spool.drop("first.sh", gate.wait), state="running")
    for name, priority in (("low", -1), ("a", 0), ("high", 5), ("b", 0)):
        spool.when(
            spool.drop(name, f"#!/bin/sh\n#SPOOL --priority {priority}\necho {name} >> ../order"), state="queued"
        )
    gate.open()
    spool.final("low")
    assert (spool.outbox / "order").read_text().split() == ["high", "a", "b", "low"]


def test_memory_is_booked_and_what_can_never_fit_is_rejected_with_the_capacity(idle, gate):
    spool = idle.configure(capacity='mem = "1G"\ngpus = []').start()
    for name in ("a.sh", "b.sh"):
        spool.drop(name, f"#SPOOL --mem 600M\n{gate.wait}")
    assert spool.on_disk(spool.when("b.sh", reason_code="mem"))["reason"] == "waiting for 600M of memory"
    assert spool.run("c.sh", "#SPOOL --mem 2G\ntrue")["reason"] == "asks for 2G of memory, and the spool has 1G"
    assert spool.run("d.sh", "#SPOOL --gpus 1\ntrue")["reason"].startswith("asks for 1 GPU, and the spool has none")


def test_job_with_no_cpus_runs_on_a_full_machine(spool, gate):
    spool.when(spool.drop("wide.sh", f"#SPOOL --cpus 2\n{gate.wait}"), state="running")
    assert spool.run("waiter.sh", "#SPOOL --cpus 0\ntrue")["allocation"]["cpus"] == []


def test_every_job_of_a_long_queue_has_the_reason(idle, gate):
    spool = idle.configure(cpus=1).start()
    spool.when([spool.drop(f"{number}.sh", gate.wait) for number in range(30)][-1], reason_code="cpus")
    assert {job["reason"] for job in spool.jobs()[1:]} == {"waiting for 1 CPU"}


def test_pause_lasts_through_a_crash_and_lets_running_jobs_go_on(spool, gate):
    spool.when(spool.drop("running.sh", gate.wait), state="running")
    spool.ctl("pause", "--reason", "new disk")
    spool.drop("waiting.sh", "true")
    spool.when("waiting.sh", reason_code="paused")
    spool.crash()
    gate.open()
    assert spool.start().final(1)["state"] == "completed"
    assert spool.on_disk(spool.when(2, state="queued"))["reason"] == "the spool is paused: new disk"
    assert spool.ctl("status").stdout.splitlines()[-1] == "the spool is paused: new disk"
    spool.ctl("resume")
    assert spool.final(2)["state"] == "completed"


def test_nothing_starts_while_the_disk_is_nearly_full(small_disk, tmp_path):
    spool = Spool(small_disk / "spool", tmp_path).configure(limits='min_free_disk = "4M"').start()
    (small_disk / "filler").write_bytes(bytes(5 << 20))
    status = spool.when(spool.drop("job.sh", "true"), reason_code="disk")
    assert status["reason"] == f"waiting for disk space: less than 4M is free in {spool.outbox}"
    (small_disk / "filler").unlink()
    assert spool.final(1)["state"] == "completed"
    spool.close()


def test_floor_of_free_disk_can_be_set(idle):
    spool = idle.configure(limits='min_free_disk = "900T"').start()
    spool.when(spool.drop("job.sh", "true"), reason_code="disk")
    spool.configure().reload()
    assert spool.final(1)["state"] == "completed"


def test_daemon_is_not_left_pinned_to_the_core_of_a_job(spool):
    assert spool.final(spool.submit("--", "true"))["allocation"]["cpus"]
    assert os.sched_getaffinity(spool.pid()) == os.sched_getaffinity(0)
