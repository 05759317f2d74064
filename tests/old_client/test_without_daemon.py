"""Python 3.10 cannot run the daemon. Whatever would start one says what to do, and loses nothing."""

import re
import shlex
import subprocess

import pytest

from harness import SPOOLCTL, until

TOO_OLD = "the daemon needs Python 3.11 or newer, and this is 3.10; "


def test_submit_keeps_its_job_and_the_command_that_it_names_runs_it(alone):
    spool = alone.spool
    submitted = spool.ctl("submit", "--command", "echo kept")
    assert f"safe in the inbox, but not accepted yet: {TOO_OLD}" in submitted.stderr
    advised = re.search(r"then run \S+/spoolctl (.*)", submitted.stderr)[1]
    subprocess.run([SPOOLCTL, *shlex.split(advised)], check=True)
    spool.ctl("wait", ticket := submitted.stdout.strip())
    assert spool.ctl("result", ticket).stdout == "kept\n"


def test_call_waits_for_a_daemon_and_its_result_is_there_without_one(alone):
    spool, said = alone.spool, alone.spool.scratch / "said"
    source = "import spooler, sys; print(spooler.Spool().submit(lambda: sys.version_info[1]).result())"
    where = {"cwd": spool.scratch, "env": spool.env}
    with (
        said.open("w") as stderr,
        subprocess.Popen([alone.python, "-c", source], stdout=subprocess.PIPE, stderr=stderr, **where) as caller,
    ):
        try:
            until(lambda: TOO_OLD in said.read_text())
        finally:
            spool.start()
        assert caller.communicate()[0] == b"10\n"
    spool.end()
    assert spool.ctl("result", 1).stdout == "10\n"


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["start"], " start"),
        (["daemon"], " start"),
        (["doctor"], " start"),
        (["install", "--user"], " install --user"),
        (["install", "--dry-run"], "as docs/guides/admin.md shows"),
    ],
)
def test_command_that_needs_the_daemons_code_says_in_one_line_what_to_do(alone, words, advice):
    (line,) = alone.spool.ctl(*words, code=1).stderr.splitlines()
    assert TOO_OLD in line and line.endswith(advice)


def test_daemon_started_as_a_module_says_so_too(alone):
    done = subprocess.run([alone.python, "-m", "spooler.daemon", alone.spool.root], capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith(TOO_OLD)


def test_user_of_a_shared_spool_is_sent_to_root(member):
    assert "only root can start" in member.spool.ctl("start", code=1).stderr
    (line,) = member.spool.ctl("doctor", code=1).stderr.splitlines()
    assert f"is not running; {TOO_OLD}root must" in line


def test_settings_are_read_without_tomllib(alone):
    alone.spool.layout.settings.write_text("shared = true")
    assert "is not running, and you have no inbox" in alone.spool.ctl("submit", "--command", "true", code=1).stderr
