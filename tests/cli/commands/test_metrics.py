"""``spoolctl metrics``, as Prometheus's own parser and checker read it."""

import contextlib
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpu_lab import job
from harness import REPOSITORY
from nvml import G
from spooler.client.connection import connect
from spooler.model import wire
from spooler.model.status import seconds_of
from usage_lab import HOUR, attempt, with_past

PROMTOOL = shutil.which("promtool") or shutil.which(REPOSITORY / "build/promtool/usr/bin/promtool")


def samples(spool):
    families = text_string_to_metric_families(spool.ctl("metrics").stdout)
    return {
        (each.name.removeprefix("spooler_"), *(each.labels[key] for key in sorted(each.labels))): each.value
        for family in families
        for each in family.samples
    }


@pytest.fixture
def busy(driver, idle):
    """A spool with two cards, a past, and a job in each live state."""
    past = [attempt(n, 1e9, HOUR, 'a"b\\', cpus=2, cards=[0], wait=5, used=1, busy=0.25) for n in range(300)]
    spool = with_past(idle, [*past, attempt(300, 1e9, HOUR, "unmeasured")])
    (pid,) = spool.pids(job(spool, "runs", "--gpus 1 --cpus 8"))
    driver.set(processes=[(0, pid, G)], busy=[(0, 90)])
    spool.submit("--hold", "--", "true")
    spool.submit("--after", "1", "--", "true")
    spool.submit("--name", "grid", "--array", "0-999", "--", "true")
    return spool


def test_metrics_have_the_queue_the_cards_the_users_and_the_daemon(busy):
    busy.ask("pause_card", index=1, reason="")
    me, submitted = busy.status("grid")["user"], seconds_of(busy.status("grid")["submitted"])
    before, found = time.time(), samples(busy)
    assert before - submitted <= found["longest_wait_seconds", me] <= time.time() - submitted
    expected = {
        ("jobs", "queued", me): 1001,
        ("jobs", "held", me): 1,
        ("jobs", "running", me): 1,
        ("cpus_booked",): 8,
        ("user_gpus_booked", me): 1,
        ("up",): 1,
        ("paused",): 0,
        ("problems",): 0,
        ("gpu_jobs", "0"): 1,
        ("gpu_available", "1"): 0,
        ("gpu_memory_bytes", "0"): 16 * G,
        ("attempts_total", "completed", 'a"b\\'): 300,
        ("attempts_total", "completed", me): 0,
        ("wait_seconds_sum", 'a"b\\'): 1500,
        ("user_gpu_idle_seconds_total", 'a"b\\'): 225 * HOUR,
        ("user_cpu_unmeasured_seconds_total", "unmeasured"): HOUR,
    }
    assert {key: found[key] for key in expected} == expected
    assert found["user_memory_used_bytes", me] > 0 and ("user_cpu_used_seconds_total", "unmeasured") not in found


@pytest.mark.skipif(not PROMTOOL, reason="needs promtool")
def test_promtool_accepts_the_metrics_and_the_manuals_alerts(busy, tmp_path):
    text = busy.ctl("metrics").stdout
    (rules,) = re.findall(r"(?s)```yaml\n(.*?)```", (REPOSITORY / "docs/guides/usage.md").read_text())
    (tmp_path / "rules.yml").write_text(rules)
    assert all(f"\n{name}" in text for name in re.findall(r"spooler_\w+", rules))
    for words, given in ((["metrics"], text), (["rules", tmp_path / "rules.yml"], "")):
        done = subprocess.run([PROMTOOL, "check", *words], input=given, text=True, capture_output=True)
        assert (done.returncode, done.stderr) == (0, "")


def test_daemon_that_is_down_is_a_sample_and_no_error(idle):
    assert samples(idle) == {("up",): 0} and not idle.pid()


def test_hung_daemon_with_a_full_backlog_is_down_too(idle):
    idle.start().end()
    idle.layout.socket.unlink(missing_ok=True)
    program = "import spooler.cli.commands.usage as usage, spooler.cli as cli; usage._PATIENCE = 1; exit(cli.main())"
    with socket.socket(socket.AF_UNIX) as hung:
        with wire.address(idle.layout.socket) as address:
            hung.bind(address)
        hung.listen(0)
        with contextlib.closing(connect(idle.layout)):
            done = idle.python("-c", program, "metrics", timeout=120)
    assert done.stdout.endswith("\nspooler_up 0.0\n") and "does not answer" in done.stderr


def test_manuals_cron_line_renews_the_file_and_prints_nothing(idle, tmp_path):
    (line,) = re.findall(r"(?m)^\* \* \* \* \* root (.*)", (REPOSITORY / "docs/guides/usage.md").read_text())
    spoolctl = shlex.join([str(Path(sys.executable).with_name("spoolctl")), "--spool", str(idle.root)])
    line = line.replace("/var/lib/prometheus/node-exporter", ".").replace("/usr/local/bin/spoolctl", spoolctl)
    crons = {"PATH": "/usr/bin:/bin", "HOME": str(idle.home)}
    for is_up in (False, True):
        if is_up:
            idle.start()
        done = subprocess.run(line, shell=True, cwd=tmp_path, env=crons, capture_output=True)
        assert (done.returncode, done.stdout + done.stderr) == (0, b"")
        assert f"\nspooler_up {is_up:.1f}\n" in (tmp_path / "spooler.prom").read_text()


def test_reference_lists_every_metric():
    released = re.findall(r"(?m)^spooler_(\w+?)(?:_count|_sum)?\b", (REPOSITORY / "tests/interface.txt").read_text())
    page = (REPOSITORY / "docs/reference/usage.md").read_text()
    assert released and [name for name in released if f"`{name}`" not in page] == []
