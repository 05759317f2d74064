"""When a message is sent, what it says, and what happens when it cannot be sent."""

import os
import subprocess
import sys

import psutil
import pytest

import receivers
from gpu_lab import job as gpu_job
from harness import SPOOLCTL, until, write
from nvml import G
from receivers import SECRET, settle
from spooler.daemon.notifying.allowance import BURST


@pytest.fixture
def spool(idle):
    return idle.configure(top='retry_backoff = "10ms"').start()


def test_message_has_the_outcome_the_use_and_the_end_of_the_log(spool, hook):
    line = "seq 100; echo it broke >&2; exit 3"
    status = settle(spool, spool.submit("--notify", hook.url, "--name", "train", "--command", line))
    (message,) = hook.messages
    assert (hook.titles, message["type"]) == (["Job 1 (train) failed"], "failure")
    for part in (status["reason"], "\nran: ", " of CPU time", "asked for: 1 CPU", "\n99\n100\n", "job 1:\nit broke"):
        assert part in message["message"]
    assert "\n50\n" not in message["message"]
    assert (status["notify_on"], status["notes"]) == (["end"], [])
    assert not os.listdir(spool.layout.notifier_records)


def test_every_front_end_can_ask_for_a_message(spool, hook, executor):
    write(spool.scratch / "header.sh", f"#SPOOL --notify {hook.url} --output out.log\necho in the file")
    settle(spool, spool.submit("header.sh"))
    assert "in the file" in hook.message()["message"]
    settle(spool, spool.drop("a.toml", f'command = "true"\nnotify = ["{hook.url}"]'))
    settle(spool, executor.options(notify=hook.url).submit(abs, 1).id)
    (spool.home / ".config/spooler").mkdir(0o700, parents=True)
    write(spool.home / ".config/spooler/defaults.toml", f'notify = "{hook.url}"')
    settle(spool, spool.submit("--name", "habit", "--", "true", env={"XDG_CONFIG_HOME": ""}))
    settle(spool, spool.submit("--notify-on", "none", "--", "true", env={"XDG_CONFIG_HOME": ""}))
    assert hook.titles == [
        f"Job {n} ({name}) completed" for n, name in enumerate(["header.sh", "a.toml", "abs", "habit"], 1)
    ]


def test_what_an_interactive_job_showed_is_not_sent(spool, hook):
    assert spool.ctl("run", "--notify", hook.url, "--", "cat", input="my password").stdout == "my password"
    assert "completed" in (text := hook.message()["message"]) and "my password" not in text


def test_mail_keeps_a_name_and_a_log_as_text(spool):
    name = "a\nBcc: eve@lab.test\n<b>é"
    log = r"printf '\033[31m<script>red</script>\033[0m\n10%%\r100%%\n\377\a\n'"
    with receivers.mail_server() as (url, mails):
        settle(
            spool, spool.submit("--notify", f"{url}&format=html", "--name", name, write(spool.scratch / "a.sh", log))
        )
    ((recipients, mail),) = mails
    assert (recipients, mail["Bcc"]) == (["ada@lab.test"], None)
    assert mail["Subject"].startswith(r"Job 1 (a\nBcc: eve@lab.test\n<b>é) completed")
    page = mail.get_body(["html"]).get_content()
    assert "&lt;script&gt;red&lt;/script&gt;" in page and "100%" in page and "\ufffd\\x07" in page
    assert not any(part in page for part in ("<script>", "<b>", "\x1b", "[31m", "\n10%", ">10%"))


def test_every_way_to_end_counts_and_fail_leaves_out_success_and_the_owners_kill(spool, hook):
    def submit(name, *words):
        return spool.submit("--notify", hook.url, "--notify-on", "fail", "--name", name, *words)

    submit("good", "--", "true")
    spool.kill(submit("killed", "--hold", "--", "true"))
    submit("follower", "--after", submit("bad", "--", "false"), "--", "true")
    submit("lost", "--command", "kill -9 $PPID")
    spool.kill(spool.submit("--notify", hook.url, "--name", "queued", "--hold", "--", "true"))
    spool.drop("huge.toml", f'command = "true"\ncpus = 999\nnotify = "{hook.url}"')
    settle(spool, "good", "follower", "lost", "huge.toml")
    assert sorted(hook.titles) == [
        *("Job 3 (bad) failed", "Job 4 (follower) was cancelled", "Job 5 (lost) was lost"),
        *("Job 6 (queued) was cancelled", "Job 7 (huge.toml) was rejected"),
    ]


def test_attempts_are_no_news_and_a_retry_is_a_new_run(spool, hook):
    job = spool.submit("--notify", hook.url, "--notify-on", "start,end,fail", "--retries", 2, "--", "false")
    settle(spool, job)
    assert hook.titles == ["Job 1 (false) started", "Job 1 (false) failed"]
    assert "in attempt 3" in hook.message(2)["message"]
    spool.ctl("retry", job)
    settle(spool, job)
    assert hook.titles[2:] == hook.titles[:2]


def test_sweep_sends_one_of_each_with_its_counts_and_a_failed_tasks_log(spool, hook):
    line = "echo log of {n}; case {n} in c) exit 4;; [de]) exec sleep 600;; esac"
    flags = "--notify", hook.url, "--notify-on", "start,end,fail,limit", "--time", "1s", "--name", "grid"
    settle(spool, spool.submit(*flags, "--param", "n=a,b,c,d,e", "--command", line))
    start, limit, end = hook.titles
    assert (start, end) == ("Sweep 1 (grid) started", "Sweep 1 (grid) failed")
    assert limit.startswith(("Task 1.3 (grid)", "Task 1.4 (grid)"))
    for part in ("tasks: 2 completed, 1 failed, 2 timeout", "task 1.2 (n=c) failed", "of task 1.2:\nlog of c"):
        assert part in hook.message(3)["message"]


def test_limit_warns_near_the_time_limit_once_and_tells_when_it_ended_the_job(idle, hook):
    short_of_the_limit = "from spooler.daemon.notifying import limit_warnings as it; it._SHARE_LEFT = 0.9999"
    command = receivers.daemon_with(short_of_the_limit)
    spool = idle.start(command)
    flags = "--notify", hook.url, "--notify-on", "limit"
    spool.final(spool.submit(*flags, "--", "true"))
    job = spool.submit(*flags, "--time", "1h", "--", "sleep", 600)
    assert "spoolctl update 2 --time +1h" in hook.message()["message"]
    settle(spool)
    spool.end()
    spool.start(command).ctl("update", job, "--time", "1ms")
    settle(spool, job)
    assert hook.titles == ["Job 2 (sleep) is near its time limit", "Job 2 (sleep) timed out"]


def test_idle_gpu_is_told_and_so_is_the_warning_that_the_job_will_be_stopped(driver, idle, hook):
    driver.set([(16 * G, 0, 0)])
    spool = idle.configure(rest='[gpus]\nidle_after = "0.5s"\nstop_idle_after = "0.5s"').start()
    gpu_job(spool, "a", f"--gpus 1 --notify {hook.url} --notify-on idle")
    assert "its GPU has been idle for over 0.5s" in hook.message()["message"]
    gpu_job(spool, "b", "--gpus 1")
    settle(spool, "a")
    assert hook.titles == [*["Job 1 (a) has an idle GPU"] * 2, "Job 1 (a) was cancelled"]
    assert "it will be stopped at" in hook.message(2)["message"]


def test_job_that_ends_while_the_daemon_is_down_is_told_of_even_after_a_rebuild(spool, hook, gate):
    (pid,) = spool.pids(job := spool.submit("--notify", hook.url, "--command", f"echo $$; {gate.wait}"))
    spool.crash()
    gate.open()
    until(lambda: not psutil.pid_exists(pid))
    for path in (spool.layout.ledger, spool.layout.ledger_log):
        path.unlink()
    settle(spool.start(), job)
    assert hook.titles == ["Job 1 (echo) completed"]


def test_crash_in_the_middle_of_a_send_loses_nothing_and_repeats_nothing_that_the_notifier_recorded(spool, hook):
    hook.is_open.clear()
    jobs = [spool.submit("--notify", hook.url, "--", "true") for _ in range(2)]
    until(lambda: hook.tries and spool.final(jobs[1]))
    spool.crash()
    hook.is_open.set()
    settle(spool.start(), *jobs)
    assert sorted(hook.titles) == ["Job 1 (true) completed", "Job 2 (true) completed"]


@pytest.mark.parametrize("kind", [[], ["--array", "0-1"]], ids=["job", "sweep"])
def test_only_the_urls_that_failed_are_tried_again_and_the_last_failure_is_noted(spool, hook, kind):
    with receivers.webhook() as flaky, receivers.webhook() as broken:
        flaky.codes, broken.codes = [503], [500] * 9
        job = spool.submit(*kind, "--notify", f"{hook.url},{flaky.url}", "--notify", broken.url, "--", "true")
        before, after = spool.final(job), settle(spool, job)
    assert [len(server.tries) for server in (hook, flaky, broken)] == [1, 2, 4]
    note = "notify: the end message could not be sent in 4 tries to URL 3 (json://...): the server answered 500"
    assert after == before | {"notes": [note]} == spool.on_disk(after)
    *_, ending, last = spool.ask("history", job="1")["entries"]
    assert (ending["event"], last["event"]) == ("last_task_ends" if kind else "complete", "notification_fails")
    assert note in spool.ctl("status", job).stdout and SECRET not in spool.log()


def test_urls_are_only_in_the_file_of_the_environment_and_in_what_the_user_wrote(spool, hook):
    hook.is_open.clear()
    flags = "--notify", hook.url, "--notify-on", "start"
    shown = spool.ctl("submit", "--dry-run", *flags, "--", "true").stdout
    command = [SPOOLCTL, "submit", *flags, f"--notify={hook.url}2", "-"]
    with subprocess.Popen(command, env=spool.env, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as client:
        until(lambda: "--notify-on" in (line := " ".join(psutil.Process(client.pid).cmdline())) and SECRET not in line)
        client.communicate(b"true")
    spool.final(spool.drop("own.toml", f'command = "true"\nnotify = "{hook.url}"'))
    until(lambda: len(hook.tries) >= 3)
    daemon = psutil.Process(spool.pid())
    shown += str([(each.cmdline(), each.environ()) for each in daemon.children() if each.status() != "zombie"])
    shown += spool.ctl("status", 1).stdout + spool.ctl("status", "--all", "--json").stdout
    assert "--notify" in shown and SECRET not in shown
    hook.is_open.set()
    settle(spool)
    holders = [path for path in spool.root.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    assert {path.parent.parent for path in holders if path.name != "own.toml"} == {spool.layout.environments}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([f"nosuch://{SECRET}"], "does not understand URL 1 (nosuch://...)"),
        ([f"http://127.0.0.1:1/{SECRET}"], "for a plain webhook, start it with json://"),
        ([f"{SECRET}@lab.test"], "not a URL; write one such as mailtos://"),
        (["json://127.0.0.1:1", f"json://127.0.0.1:1/{SECRET}"], "takes one URL"),
        (["json://127.0.0.1:1", "--notify-on", f"json://127.0.0.1:1/{SECRET}"], "belongs in notify"),
        (["json://127.0.0.1:1", "--notify-on", "BEGIN"], "did you mean start?"),
    ],
)
def test_bad_value_is_refused_at_submit_without_being_quoted(spool, words, cause):
    for flags in ([], ["--dry-run"]):
        said = spool.ctl("submit", *flags, "--notify", *words, "--", "true", code=1).stderr
        assert cause in said and SECRET not in said + spool.log()


def test_missing_apprise_is_refused_at_submit_with_the_way_to_install_it(idle, hook):
    write(idle.scratch / "broken", {"apprise.py": "raise ModuleNotFoundError"})
    spool = idle.start(receivers.daemon_with(f"sys.path.insert(0, '{idle.scratch}/broken')"))
    said = spool.ctl("submit", "--notify", hook.url, "--", "true", code=1).stderr
    assert f"lacks Apprise, which sends the messages; run {sys.executable} -m pip install" in said
    assert "notify_on has no effect" in spool.ctl("submit", "--notify-on", "fail", "--", "true").stderr


def test_flood_of_jobs_comes_as_a_summary_that_leads_with_the_failures(spool, hook, executor):
    hook.is_open.clear()
    flood = executor.options(notify=hook.url)
    flood.submit(abs, 1).result()
    until(lambda: hook.tries)
    jobs = [flood.submit(divmod, 1, number != 17) for number in range(BURST + 10)]
    assert sum(bool(job.exception()) for job in jobs) == 1
    hook.is_open.set()
    settle(spool)
    assert hook.titles == ["Job 1 (abs) completed", f"Jobs: {BURST + 9} completed, 1 failed"]
    summary = hook.message(2)["message"]
    assert summary.split("\n")[1].startswith("job 19 (divmod) failed") and "and 15 more" in summary


def test_summary_that_is_under_way_when_the_daemon_stops_comes_once(idle, hook):
    in_one_commit = "from spooler.daemon import turns; turns._TURN = 60"
    command = receivers.daemon_with(
        f"{in_one_commit}; from spooler.daemon.notifying import allowance as it; it.BURST = 2"
    )
    spool = idle.start(command)
    jobs = [spool.submit("--notify", hook.url, "--hold", "--", "true") for _ in range(3)]
    hook.is_open.clear()
    spool.kill(*jobs)
    until(lambda: hook.tries)
    spool.end()
    spool.start(command)
    hook.is_open.set()
    settle(spool)
    assert (hook.titles, len(hook.tries)) == (["Jobs: 3 cancelled"], 1)
    assert not os.listdir(spool.layout.notifier_records)


def test_clean_waits_for_a_message_that_still_needs_the_log(spool, hook):
    hook.codes = [500]
    hook.is_open.clear()
    status = spool.final(spool.submit("--notify", hook.url, "--", "echo", "last words"))
    assert spool.ask("clean", jobs=[[1, status["ended"]]])["notifying"] == [1]
    hook.is_open.set()
    assert "deleted 1 job folder" in spool.ctl("clean", "--yes").stdout
    assert "job 1:\nlast words" in hook.message()["message"]
