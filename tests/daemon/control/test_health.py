"""Reloading, checking the spool's health, and taking a card out of service."""

from harness import until


def test_bad_settings_are_reported_until_they_are_mended_and_reloaded(spool):
    assert spool.ctl("doctor", "--check").stdout == "ok\n"
    spool.configure(cpus=3, top="setle = 1")
    typo = "unknown key setle; did you mean settle?"
    assert typo in spool.ctl("doctor", "--check", code=1).stdout
    spool.reload()
    assert typo in spool.ctl("status").stdout and typo in spool.ctl("doctor").stdout
    assert f"{typo} (the old settings stay)" in spool.ctl("reload", code=1).stderr
    assert spool.run("wide.sh", "#SPOOL --cpus 3\ntrue")["state"] == "rejected"
    spool.configure(cpus=3)
    assert "run spoolctl reload" in spool.ctl("doctor", "--check", code=1).stdout
    assert spool.ctl("reload").stdout == "reloaded\n"
    assert spool.run("wide.sh", "#SPOOL --cpus 3\ntrue")["state"] == "completed"
    assert typo not in spool.ctl("status").stdout + spool.ctl("doctor", "--check").stdout


def test_check_fails_while_the_daemon_is_down_or_the_disk_is_too_full(idle):
    assert "not running" in idle.ctl("doctor", "--check", code=1).stdout
    idle.configure(limits='min_free_disk = "100T"').start()
    assert "free" in idle.ctl("doctor", "--check", code=1).stdout


def test_jobs_that_need_a_paused_card_wait_for_it_through_a_restart(idle, driver, gate):
    spool = idle.start()
    spool.when(spool.drop("before.sh", f"#SPOOL --gpus 1\n{gate.wait}"), state="running")
    assert "still in use by job 1" in spool.ctl("pause", "--gpu", 0, "--reason", "bad fan").stdout
    assert "there is no GPU 2; the spool has 0, 1" in spool.ctl("pause", "--gpu", 2, code=1).stderr
    gate.open()
    assert spool.final(1)["state"] == "completed"
    spool.crash()
    spool.start().drop("both.sh", "#SPOOL --gpus 2\ntrue")
    until(lambda: "GPU 0 is paused: bad fan" in spool.status("both.sh")["reason"])
    assert spool.run("one.sh", "#SPOOL --gpus 1\ntrue")["allocation"]["gpus"] == [1]
    assert spool.run("shared.sh", "#SPOOL --gpu-mem 1G\ntrue")["allocation"]["gpus"] == [1]
    spool.ctl("resume")
    assert "GPU 0 is paused: bad fan" in spool.ctl("status").stdout
    spool.ctl("resume", "--gpu", 0)
    assert spool.final("both.sh")["state"] == "completed"
