"""Commands and scripts: their surroundings, their endings, and their process trees."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import is_alive, until, write


def environment(text):
    return dict(item.split("=", 1) for item in text.split("\0") if item)


def test_command_inherits_no_signal_state_or_descriptor_from_the_daemon(idle):
    def as_under_nohup():
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR2, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGALRM])

    with open(os.devnull) as extra:
        spool = idle.start(preexec_fn=as_under_nohup, pass_fds=[extra.fileno()])
    masks = spool.stdout(spool.run("a.toml", 'command = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]'))
    libcs_own = 0b11 << 31  # signals 32 and 33: its posix_spawn leaves them ignored, and no program may set them
    assert [int(mask, 16) & ~libcs_own for mask in masks.split()[1::2]] == [0, 0]
    assert spool.stdout(spool.run("b.toml", 'command = ["ls", "/proc/self/fd"]')).split() == ["0", "1", "2", "3"]
    assert spool.stdout(spool.run("c.sh", "cat; readlink /proc/$$/fd/0")) == "/dev/null\n"


def test_drop_gets_the_login_environment_and_not_the_daemons(idle):
    idle.env["DAEMONS_OWN"] = "secret"
    write(idle.home / ".profile", "echo noise; export FROM_PROFILE=1; umask 027")
    spool = idle.start()
    status = spool.run("a.toml", 'command = ["env", "-0"]\nenv = {EXTRA = "a $b", N = 3}')
    found = environment(spool.stdout(status))
    expected = {"FROM_PROFILE": "1", "EXTRA": "a $b", "N": "3", "HOME": str(spool.home), "SPOOL_ATTEMPT": "1"}
    expected |= {"SPOOL_JOB_ID": "1", "SPOOL_JOB_DIR": str(spool.folder(status)), "PWD": str(spool.folder(status))}
    assert expected.items() <= found.items()
    assert "DAEMONS_OWN" not in found
    assert spool.stdout(spool.run("b.sh", "umask")) == "0027\n"
    write(spool.home / ".profile", "export FROM_PROFILE=2")
    assert spool.stdout(spool.run("c.sh", "echo $FROM_PROFILE")) == "2\n"


def test_broken_profile_is_logged_and_stops_no_drop(idle):
    write(idle.home / ".profile", "exit 1")
    assert idle.start().stdout(idle.run("a.sh", "echo $HOME")) == f"{idle.home}\n"
    assert "without their login profile" in idle.log("err.log")


def test_cwd_python_and_output_options(spool):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", spool.home / "venv"], check=True)
    header = "#SPOOL --cwd ~ --python venv --output logs/{id}.txt\n"
    status = spool.run("a.sh", header + "pwd; command -v python; echo err >&2")
    assert (spool.home / "logs/1.txt").read_text() == f"{spool.home}\n{spool.home}/venv/bin/python\nerr\n"
    assert spool.stdout(status) == (spool.home / "logs/1.txt").read_text()
    script = "#!/usr/bin/python3\n#SPOOL --python ~/venv\nimport sys; print(sys.prefix)"
    assert spool.stdout(spool.run("b.py", script)) == f"{spool.home}/venv\n"


@pytest.mark.parametrize(
    ("name", "content", "code", "reason"),
    [
        ("a.toml", 'command = ["no-such-tool"]', "missing_command", "command not found: no-such-tool"),
        ("a.toml", 'command = "no-such-tool"', "missing_command", "no-such-tool: command not found"),
        ("a.toml", 'command = ["/etc/passwd"]', "cannot_start", "cannot run /etc/passwd: Permission denied"),
        ("a.toml", 'command = "true"\ncwd = "/no/where"', "bad_cwd", "cannot run in /no/where: No such file"),
        ("a.toml", 'command = "true"\npython = "/no/where"', "missing_interpreter", "at /no/where"),
        ("a.toml", 'command = "true"\noutput = "/dev/null/x"', "cannot_start", "cannot write its output"),
        ("a", "#!/no/shell\n", "missing_command", "command not found: /no/shell"),
        ("a.sh", "ulimit -c 0; kill -SEGV $$", "signal", "killed by SIGSEGV (segmentation fault)"),
        ("a.sh", "sh -c 'kill -KILL $$'; exit $?", "exit_code", "exit code 137, which a shell gives for SIGKILL"),
        ("a.py", "import no_such_module", "missing_module", "No module named 'no_such_module'"),
        ("a.py", "1 / 0", "exit_code", "exit code 1: ZeroDivisionError: division by zero"),
    ],
)
def test_failure_names_its_cause(spool, name, content, code, reason):
    status = spool.run(name, content)
    assert (status["state"], status["reason_code"]) == ("failed", code)
    assert reason in status["reason"]


def test_output_file_of_an_earlier_job_is_not_taken_for_this_ones(spool):
    header = f"#SPOOL --output {spool.scratch}/shared\n"
    spool.run("a.py", header + "import no_such_module")
    assert spool.run("b.sh", header + "exit 1")["reason"] == "exit code 1"
    spool.run("c.sh", header + "echo mine")
    assert spool.ctl("result", 3).stdout == "mine\n"
    assert "no_such_module" in (spool.scratch / "shared").read_text()


def test_program_with_no_shebang_runs_as_in_a_shell(spool):
    write(spool.scratch / "tool", 'echo "$1"').chmod(0o755)
    assert spool.stdout(spool.final(spool.submit("--", "./tool", "a b"))) == "a b\n"


def test_output_shows_while_the_job_runs(spool):
    spool.drop("a.py", "import sys, time; print(1); sys.stderr.write('partial'); time.sleep(600)")
    assert spool.pids("a.py") == [1]
    until(lambda: spool.stderr(1) == "partial")
    assert spool.status(1)["state"] == "running"


TREE = """
echo $$
sleep 600 & echo $!
(setsid env -i sh -c 'trap "" TERM; sleep 600 & echo $!' &)
"""


def test_kill_ends_the_whole_tree_and_spares_the_neighbour(limited):
    spool = limited.start()
    for name in ("a.sh", "b.sh"):
        spool.drop(name, TREE + "wait")
    killed, spared = spool.pids("a.sh", 3), spool.pids("b.sh", 3)
    spool.kill("a.sh", grace=0.2)
    assert spool.final("a.sh")["state"] == "cancelled"
    assert not any(map(is_alive, killed))
    assert all(map(is_alive, spared))


def test_nothing_outlives_a_job_that_ends_by_itself(spool):
    spool.drop("a.sh", "#SPOOL --grace 0.2" + TREE + "until [ $(wc -l < stdout.log) = 3 ]; do sleep 0.02; done")
    status = spool.final("a.sh")
    assert (status["state"], status["notes"]) == ("completed", ["ended 2 processes that it left running"])
    assert not any(map(is_alive, spool.pids(1, 3)))


def test_job_has_its_grace_and_is_cancelled_even_if_it_exits_0(spool, gate):
    spool.drop(
        "a.sh", f'#SPOOL --grace 1h\ntrap "echo 2; {gate.wait}; exit 0" TERM; echo 1; while :; do sleep 0.05; done'
    )
    spool.pids("a.sh")
    spool.kill(1)
    assert spool.pids(1, 2) == [1, 2]
    spool.when(1, state="running", reason_code="stopping")
    gate.open()
    assert (spool.final(1)["state"], spool.final(1)["exit_code"]) == ("cancelled", 0)


def test_second_kill_shortens_the_grace(spool):
    spool.drop("a.sh", "trap 'echo 2' TERM; echo 1; while :; do sleep 0.05; done")
    spool.pids("a.sh")
    spool.kill(1, grace=3600)
    spool.pids(1, 2)
    spool.kill(1, grace=0)
    assert spool.final(1)["signal"] == signal.SIGKILL


def test_suspended_job_gets_its_term(spool):
    spool.drop("a.sh", "echo $$; kill -STOP $$; sleep 600")
    (pid,) = spool.pids("a.sh")
    until(lambda: " T " in subprocess.check_output(["cat", f"/proc/{pid}/stat"], text=True))
    spool.kill(1, grace=3600)
    assert spool.final(1)["signal"] == signal.SIGTERM


def test_job_that_signals_its_process_group_hurts_only_itself(spool):
    assert spool.run("a.sh", "kill -KILL 0")["signal"] == signal.SIGKILL


def test_spawned_command_starts_as_a_forked_one_does(limited):
    """With ``output`` it is forked."""
    facts = "umask; pwd; ulimit -n; cat /proc/$$/oom_score_adj; grep Cpus_allowed_list /proc/$$/status; "
    facts += (
        "[ $(cut -d' ' -f6 /proc/$$/stat) = $$ ] && echo leader; grep -c -- -$SPOOL_JOB_ID-1$ /proc/$$/cgroup; true"
    )
    spool = limited.configure(cpus=1).start()
    spawned, forked = (spool.run("a.sh", f"#SPOOL --cwd /usr {more}\n{facts}") for more in ("", "--output ~/out"))
    core = f"\t{spawned['allocation']['cpus'][0]}\n", f"\t{forked['allocation']['cpus'][0]}\n"
    assert spool.stdout(spawned).replace(*core) == spool.stdout(forked)
    assert {"/usr", "1000", "leader"} <= set(spool.stdout(spawned).split())
    assert (spool.stdout(spawned).split()[-1] != "0") == spool.uses_cgroups
    launcher = int(spool.stdout(spool.run("b.sh", "echo $PPID")))
    assert os.readlink(f"/proc/{launcher}/cwd") == "/"
    assert Path(f"/proc/{launcher}/oom_score_adj").read_text() == Path("/proc/self/oom_score_adj").read_text()


@pytest.mark.skipif(not shutil.which("setpriv"), reason="needs setpriv")
def test_command_that_ties_itself_to_its_parent_runs_to_its_end(spool):
    tied = 'command = ["setpriv", "--pdeathsig", "KILL", "sleep", "0.02"]\narray = "0-19"'
    assert spool.run("tied.toml", tied)["tasks"] == {"completed": 20}
