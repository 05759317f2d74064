import os
import signal

from harness import until


def test_err_log_has_only_warnings_and_worse_and_all_log_has_everything(spool):
    spool.run("good.sh", "true")
    spool.run("bad.txt", "x")
    assert [line.split()[1] for line in spool.log("err.log").splitlines()] == ["WARNING"]
    assert {line.split()[1] for line in spool.log().splitlines()} == {"DEBUG", "INFO", "WARNING"}
    assert spool.log("err.log") in spool.log()


def test_messages_from_before_the_files_were_open_come_first_in_the_right_file(spool):
    first, second = spool.log().splitlines()[:2]
    assert "starting on" in first
    assert f"created {spool.inbox}" in second
    assert spool.log("err.log") == ""


def test_early_messages_go_to_stderr_if_the_start_fails(idle):
    (idle.root / "logs").write_text("in the way")
    for command in ("daemon", "start"):
        lines = idle.ctl(command, code=1).stderr.splitlines()
        assert "starting on" in lines[0]
        assert lines[-1] == f"spoolctl: {idle.root}/logs: Not a directory"


def test_both_logs_are_rotated_by_size(idle):
    spool = idle.configure(rest='[logs]\nmax_size = "1K"\nkeep = 2').start()
    for number in range(40):
        spool.run(f"bad{number}.txt", "x")
    sizes = {path.name: path.stat().st_size for path in (spool.root / "logs").iterdir()}
    assert sorted(sizes) == ["all.log", "all.log.1", "all.log.2", "err.log", "err.log.1", "err.log.2"]
    assert max(sizes.values()) <= 1024
    assert "bad39.txt" in spool.log("err.log")


def test_sighup_reopens_the_logs(spool):
    (spool.root / "logs").rename(spool.root / "old")
    os.kill(spool.pid(), signal.SIGHUP)
    until(lambda: "reopened the logs" in spool.log())
    spool.run("bad.txt", "x")
    assert "bad.txt" in spool.log("err.log")
    assert "bad.txt" not in (spool.root / "old/all.log").read_text()


def test_sighup_reloads_the_settings_and_bad_ones_leave_the_old(idle, gate):
    spool = idle.configure(cpus=1).start()
    for name in ("a.sh", "b.sh"):
        spool.drop(name, gate.wait)
    spool.when("b.sh", state="queued")
    spool.configure(cpus=3).reload()
    spool.when("b.sh", state="running")
    spool.configure(cpus='"lots"').reload()
    assert f'{spool.root}/spooler.toml: capacity.cpus = "lots" is not a whole number' in spool.log("err.log")
    spool.when(spool.drop("c.sh", gate.wait), state="running")


def test_bad_settings_stop_the_start_with_file_and_key(idle):
    idle.configure(rest="[logs]\nmax_size = 10")
    cause = f"spoolctl: {idle.root}/spooler.toml: logs.max_size = 10 has no unit; write 8G or 512M"
    assert idle.ctl("start", code=1).stderr.splitlines()[-1] == cause


def test_name_cannot_forge_a_log_line(spool):
    spool.run("x\n2026-01-01T00:00:00.000Z ERROR   forged", "x")
    assert len(spool.log("err.log").splitlines()) == 1
