"""submit --dry-run says what a real submit would, and changes nothing."""

import pytest

from harness import write


def rows(done):
    return [" ".join(line.split()) for line in done.stdout.splitlines()]


def test_it_shows_the_job_each_options_origin_and_the_first_tasks_but_no_secret(idle):
    spool = idle.configure(rest='[users]\ndefault_time = "12h"').start()
    (folder := spool.home / ".config/spooler").mkdir(parents=True)
    file = write(folder / "defaults.toml", 'mem = "1G"\ncpus = 1\nenv = { A = "hunter2" }')
    write(spool.scratch / "job.sh", "#SPOOL --cpus 2 --hold\n#SPOOL --env B=hunter2\ntrue")
    before = spool.inbox.stat().st_mtime_ns
    flags = "--each", "-", "--dry-run", "--param", "lr=1,2", "--cwd", "run{task}", "--env", "C=hunter2"
    done = spool.ctl("submit", *flags, "job.sh", "--lr={lr}", input="a b\nc\nd\n")
    assert rows(done) == [
        "name job.sh",
        "command bash job.sh '--lr={lr}' '{}'",
        f"script a copy of {spool.scratch}/job.sh",
        f"directory {spool.scratch}/run{{task}}",
        f"spool {spool.root}",
        "books 2 CPUs, 1G of memory, up to 12h, for each task",
        f"option --cwd '{spool.scratch}/run{{task}}' from the command line",
        "option --cpus 2 from the script's header",
        f"option --mem 1G from {file}",
        "option --hold from the script's header",
        "option --param lr=1,2 from the command line",
        "option --each - from the command line",
        "option --env B=(hidden) from the script's header",
        f"option --env A=(hidden) from {file}",
        "option --env C=(hidden) from the command line",
        "option --time 12h from the spool's settings",
        "tasks 6",
        *(
            f"task {task} bash job.sh --lr={task % 2 + 1} {line} # in {spool.scratch}/run{task}"
            for task, line in enumerate(["'a b'", "'a b'", "c", "c", "d"])
        ),
        "and 1 more task",
    ]
    assert "hunter2" not in done.stderr
    assert (spool.inbox.stat().st_mtime_ns, spool.jobs()) == (before, [])
    assert spool.submit("--", "true") == 1


def test_it_gives_the_refusals_and_the_warnings_of_a_real_submit(spool):
    write(spool.scratch / "late.sh", "#SBATCH --partition=big\ntrue\n#SPOOL --cpus 2")
    refused = [
        ("--cpus", "64", "--", "true"),
        ("--after", "nobody", "--", "true"),
        ("--array", "0-3", "--param", "a=1", "--", "true"),
        ("--time", "1m", "--signal", "USR1@2m", "--", "true"),
        ("--each", "missing", "--", "true"),
    ]
    for words in refused:
        said = spool.ctl("submit", "--dry-run", *words, code=1)
        assert not said.stdout
        assert said.stderr.removeprefix("spoolctl: ") in spool.ctl("submit", *words, code=1).stderr
    for words in [("late.sh",), ("--signal", "USR1@1m", "--param", "a=1", "--cwd", "{b}", "--", "nonesuch")]:
        *said, _ = spool.ctl("submit", "--dry-run", *words).stderr.splitlines()
        assert len(said) > 1
        assert sorted(said) == sorted(spool.ctl("submit", *words).stderr.splitlines())


@pytest.mark.parametrize("words", [("-",), ("--command", "true")])
def test_it_starts_no_daemon_and_makes_no_spool(idle, words):
    done = idle.ctl("submit", "--dry-run", "--spool", idle.scratch / "new", *words, input="true")
    assert "so the job was not checked against the machine's size" in done.stderr
    assert f"directory {idle.scratch}" in rows(done)
    assert "is written --dry-run" in idle.ctl("submit", "--dryrun", *words, input="true", code=1).stderr
    assert not (idle.scratch / "new").exists()


def test_it_meets_a_users_caps_on_a_shared_spool_and_uses_none_of_their_submits(shared):
    alice = shared.user("alice")
    shared.configure(rest="[users]\nsubmits_per_hour = 1").start()
    for _ in range(2):
        assert "books 1 CPU" in rows(alice.ctl("submit", "--dry-run", "--", "true"))
    alice.submit("--", "true")
    assert "may submit 1 job an hour" in alice.ctl("submit", "--dry-run", "--", "true", code=1).stderr
