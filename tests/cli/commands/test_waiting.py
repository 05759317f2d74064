"""wait --timeout and submit --wait."""

import signal
import subprocess

from harness import write
from terminal import Terminal


def test_timeout_has_an_exit_code_of_its_own_and_leaves_the_jobs(spool, gate):
    slow, failed = spool.submit("--command", gate.wait), spool.submit("--", "false")
    spool.final(failed)
    for timeout in ("0", "0.2s"):
        said = spool.ctl("wait", "--timeout", timeout, slow, failed, code=124).stderr
        assert f"job {failed} (false) failed" in said
        assert said.endswith("1 job goes on\n")
    with Terminal(spool, "wait", "--timeout", "0.3", slow) as terminal:
        assert "gave up after 0.3s" in terminal.ended()
        assert terminal.process.returncode == 124
    gate.open()
    spool.ctl("wait", "--timeout", "1h", slow)
    spool.ctl("wait", "--timeout", "1h", failed, code=1)


def test_submit_exits_with_the_jobs_code(spool):
    assert spool.ctl("submit", "--wait", "--", "true").stdout == "1\n"
    assert "exit code 7" in spool.ctl("submit", "--command", "exit 7", "--wait", code=7).stderr
    spool.ctl("submit", "--wait", "--command", "kill -USR1 $$", code=128 + signal.SIGUSR1)
    spool.ctl("submit", "--wait", "--time", "1s", "--command", "trap 'exit 0' TERM; sleep 600 & wait", code=1)
    spool.ctl("submit", "--wait", "--array", "0-1", "--command", "exit {task}", code=1)


def test_words_after_the_script_are_its_own_also_behind_a_switch(spool):
    write(spool.scratch / "job.sh", 'echo "$@"')
    done = spool.ctl("submit", "--wait", "job.sh", "--spool", "x", "--dry-run")
    assert "--dry-run is passed to job.sh" in done.stderr
    assert spool.stdout(int(done.stdout)) == "--spool x --dry-run\n"


def test_the_id_comes_first_and_ctrl_c_leaves_the_job(spool, gate):
    line = [spool.spoolctl, "submit", "--wait", "--command", gate.wait]
    with subprocess.Popen(line, env=spool.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as submit:
        job = int(submit.stdout.readline())
        submit.send_signal(signal.SIGINT)
        assert f"job {job} goes on" in submit.stderr.read()
    assert submit.returncode == 130
    gate.open()
    assert spool.final(job)["state"] == "completed"
