import json
import os
import pty
import re
import subprocess
import sys

import pytest

from harness import SPOOLCTL, is_alive, until, write


def test_arguments_reach_the_command_exactly_as_given(spool):
    arguments = ["", "a b", "--", "--help", "--spool", "x", "--cpus=9", "$HOME", "*", "'\"\\", "{id}", "a\nb", "é\x7f"]
    for extra in ([], [os.fsdecode(b"\xff\xfe")]):
        job = spool.final(spool.submit("--cpus", 2, "--", "printf", "%s\\0", *arguments, *extra))
        printed = (spool.folder(job) / "stdout.log").read_bytes()
        assert printed.split(b"\0")[:-1] == [os.fsencode(word) for word in (*arguments, *extra)]


def test_job_gets_the_submitters_directory_environment_and_umask(spool):
    here = write(spool.scratch / "my project", {})
    env = {"MINE": "1", "SPOOL_TASK_ID": "4", "MPLBACKEND": "module://matplotlib_inline.backend_inline"}
    report = 'pwd; umask; echo "$MINE,$EXTRA,$SPOOL_TASK_ID,$MPLBACKEND,$PATH"'
    job = spool.submit("--env", "EXTRA=2", "--command", report, cwd=here, env=env, umask=0o077)
    assert spool.stdout(spool.final(job)) == f"{here}\n0077\n1,2,,,{spool.env['PATH']}\n"


def test_environment_is_neither_in_the_job_folder_nor_printed(spool):
    job = spool.final(spool.submit("--env", "B=hunter2", "--", "true", env={"A": "hunter2"}))
    for file in (*spool.folder(job).iterdir(), *spool.layout.logs.iterdir()):
        assert b"hunter2" not in file.read_bytes()
    assert "hunter2" not in spool.ctl("status", "--json").stdout + spool.ctl("status", 1).stdout
    assert [path.stat().st_mode & 0o077 for path in (spool.layout.state, spool.layout.ledger)] == [0, 0]


def test_default_names(spool):
    commands = (["/bin/echo", "a.py"], [sys.executable, "-u", "src/train.py"])
    assert [spool.status(spool.submit("--", *command))["name"] for command in commands] == ["echo", "train.py"]


def test_script_is_copied_its_header_is_read_and_flags_win(spool, gate):
    spool.drop("blocker.sh", f"#SPOOL --cpus 2\n{gate.wait}")
    write(spool.scratch / "helper.py", "X = 5")
    script = write(
        spool.scratch / "fit.py", "#SPOOL --cpus 2 --name a\nimport helper, sys; print(helper.X, sys.argv[1:])"
    )
    job = spool.submit("--name", "b", "fit.py", "--lr", "1")
    script.unlink()
    gate.open()
    status = spool.final(job)
    assert (status["name"], status["request"]["cpus"], spool.stdout(status)) == ("b", 2, "5 ['--lr', '1']\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "nothing to run"),
        (["--cpu", "2", "--", "true"], 'unknown option "cpu"; did you mean cpus?'),
        (["--cpus", "--", "true"], "--cpus needs a value"),
        (["--cpus", "x", "--", "true"], 'cpus = "x" is not a whole number'),
        (["--command", "a", "--", "b"], "not both"),
        (["missing.sh"], "no such script"),
        (["--", ""], "is empty"),
    ],
)
def test_bad_submit_is_one_line_and_drops_nothing(idle, words, message):
    done = idle.ctl("submit", *words, code=1)
    assert (done.stdout, len(done.stderr.splitlines())) == ("", 1)
    assert message in done.stderr
    assert not idle.inbox.exists()


def test_rejected_submit_prints_no_id(spool):
    done = spool.ctl("submit", "--cpus", 3, "--", "true", code=1)
    assert (done.stdout, done.stderr) == ("", "spoolctl: job 1 was rejected: asks for 3 CPUs, and the spool has 2\n")


def test_submits_at_the_same_moment_start_one_daemon_and_get_ids_of_their_own(idle):
    command = [SPOOLCTL, "submit", "--", "true"]
    clients = [subprocess.Popen(command, env=idle.env, stdout=subprocess.PIPE) for _ in range(5)]
    assert sorted(int(client.communicate()[0]) for client in clients) == [1, 2, 3, 4, 5]
    assert idle.log().count("starting on") == 1


def test_ticket_works_for_good_when_the_daemon_cannot_start(idle):
    idle.configure(cpus=0)
    done = idle.ctl("submit", "--name", "mine", "--", "echo", "ran")
    ticket = done.stdout.strip()
    assert "capacity.cpus = 0" in done.stderr
    shown = idle.ctl("status", "--json", ticket, "mine")
    assert [(job["id"], job["name"]) for job in json.loads(shown.stdout)] == [(None, "mine")] * 2
    assert "is not running" in shown.stderr
    idle.configure().start()
    idle.ctl("wait", ticket)
    idle.end()
    assert idle.ctl("result", ticket).stdout == "ran\n"


def test_job_can_submit_to_its_own_spool(spool):
    assert spool.stdout(spool.run("outer.sh", "spoolctl submit -- printenv SPOOL_JOB_ID")) == "2\n"
    assert spool.stdout(spool.final(2)) == "2\n"


def test_job_does_not_start_a_daemon_that_would_die_with_it(spool, gate):
    spool.drop("outer.sh", f"echo $$; {gate.wait}; spoolctl submit --name inner -- true")
    (pid,) = spool.pids("outer.sh")
    spool.end()
    gate.open()
    until(lambda: not is_alive(pid))
    assert "a job cannot start" in (spool.outbox / "outer.sh/stderr.log").read_text()
    ticket = (spool.outbox / "outer.sh/stdout.log").read_text().split()[1]
    assert spool.start().final(ticket)["state"] == "completed"


@pytest.mark.parametrize("daemon", ["started by submit", "in the foreground"])
def test_jobs_survive_the_closing_of_the_terminal(idle, gate, daemon):
    terminal, inner = pty.openpty()
    line = f'{SPOOLCTL} submit --name job --command "echo \\$\\$; {gate.wait}"; sleep 600'
    line = f"exec {SPOOLCTL} daemon" if daemon == "in the foreground" else line
    shell = subprocess.Popen(["sh", "-c", line], env=idle.env, preexec_fn=lambda: os.login_tty(inner))
    os.close(inner)
    until(idle.pid)
    if daemon == "in the foreground":
        idle.drop("job", f"#!/bin/sh\necho $$; {gate.wait}")
    until(lambda: any(job["id"] for job in idle.jobs()))
    idle.pids(1)
    os.close(terminal)
    until(lambda: shell.poll() is not None or "reloaded" in idle.log())
    gate.open()
    assert idle.final(1)["state"] == "completed"
    assert idle.run("after.sh", "true")["state"] == "completed"


def test_submit_loads_no_typer(spool):
    assert "typer" not in spool.ctl("submit", "--", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr


def test_locale_that_is_not_utf8_changes_no_name(idle):
    idle.env |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    idle.submit("--name", "café", "--", "echo", "é")
    idle.ctl("wait", "café")
    assert idle.ctl("result", "café").stdout == "é\n"
    options = 'name = "thé"\nenv = {LC_ALL = "C", PYTHONUTF8 = 0, PYTHONCOERCECLOCALE = 0}'
    assert idle.result(idle.call(os.getcwdb, options=options)) == bytes(idle.outbox / "thé@2")


def test_limits_of_the_submit_that_starts_the_daemon_do_not_bind_later_jobs(idle):
    core = min(os.sched_getaffinity(0))
    subprocess.run(f"ulimit -St 100; taskset -c {core} {SPOOLCTL} submit -- true", shell=True, env=idle.env, check=True)
    cores, seconds = idle.stdout(
        idle.run("a.sh", "#SPOOL --cpus 0\ngrep Cpus_allowed: /proc/self/status; ulimit -t")
    ).split()[1:]
    assert int(cores.replace(",", ""), 16).bit_count() >= len(os.sched_getaffinity(0))
    assert seconds == "unlimited"


def test_job_starts_no_daemon_for_another_spool_either(spool):
    status = spool.run("outer.sh", f"spoolctl --spool {spool.scratch}/other submit -- true")
    assert spool.stdout(status).startswith("ticket-")
    assert not (spool.scratch / "other/state").exists()


def test_resolved_request_is_shown_at_a_terminal_only(idle):
    spool = idle.configure(cpus=16, capacity="gpus = [0, 1]").start()
    assert spool.ctl("submit", "--", "true").stderr == ""
    terminal, inner = pty.openpty()
    command = [SPOOLCTL, "submit", "--gpus", "2", "--mem", "1g", "--time", "90m", "--", "true"]
    assert subprocess.check_output(command, env=spool.env, stderr=inner) == b"2\n"
    assert os.read(terminal, 1000) == b"spoolctl: job 2 asks for 8 CPUs, 1G of memory, 2 GPUs, up to 1h30m\r\n"


def test_sweep_leaves_dollar_and_braces_alone_in_arguments_env_and_output(spool):
    flags = ["--param", "lr=0.1", "--param", "seed=1", "--each", "-", "--env", "A=${seed}{lr}"]
    report = ["sh", "-c", 'echo "$A" "$@"', "sh", "{lr}", "${lr}${id}${task}${dir}", "${}"]
    done = spool.ctl("submit", *flags, "--output", "${lr}-{lr}.log", "--", *report, input="line\n")
    assert done.stderr == "spoolctl: {seed} is not in the command; a task has it as $SPOOL_PARAM_seed\n"
    spool.ctl("wait", 1)
    assert (spool.scratch / "${lr}-0.1.log").read_text() == "${seed}0.1 0.1 ${lr}${id}${task}${dir} ${} line\n"


def follow_advice(spool, done, **run):
    """Types the command line that a warning suggests, and returns the status of that job once it has ended."""
    (line,) = re.findall(r"`spoolctl (.*)`", done.stderr)
    command = ["bash", "-c", f"{SPOOLCTL} {line}"]
    again = subprocess.run(command, env=spool.env, cwd=spool.scratch, capture_output=True, text=True, **run)
    assert (again.returncode, again.stderr) == (0, "")
    return spool.final(int(again.stdout))


def test_script_on_stdin_has_its_header_read_and_takes_arguments(spool):
    script = '#SPOOL --cpus 2\r\nprintf "<%s>" "$PWD" "$@"\r\n'
    status = spool.final(spool.submit("-", "a b", "--spool", "x", input=script))
    assert (status["name"], status["request"]["cpus"]) == ("stdin", 2)
    assert spool.stdout(status) == f"<{spool.scratch}><a b><--spool><x>"


def test_python_on_stdin_finds_the_modules_in_its_directory(spool):
    write(spool.scratch / "helper.py", "X = 5")
    script = "#!/usr/bin/env python3\nimport helper, os; print(helper.X, os.environ['PYTHONPATH'].split(':')[0])"
    assert spool.stdout(spool.final(spool.submit("-", input=script))) == f"5 {spool.scratch}\n"


def test_script_can_be_typed_at_a_terminal(spool):
    terminal, inner = pty.openpty()
    os.write(terminal, b"echo typed\n\x04")
    done = spool.ctl("submit", "-", stdin=inner)
    assert "Ctrl-D" in done.stderr
    assert spool.stdout(spool.final(int(done.stdout))) == "typed\n"


@pytest.mark.parametrize(
    ("flags", "script", "message"),
    [
        ([], " \n", "stdin is empty"),
        ([], "true\n" * (1 << 20), "larger than 4M"),
        ([], "# a fit\nimport os", "start it with #!/usr/bin/env python3"),
        ([], "#SPOOL --cpus x\ntrue", "stdin, line 1"),
        ([], "#SPOOL --each -\ntrue", "cannot both come from stdin"),
        (["--each", "-"], "true", "cannot both come from stdin"),
        (["--command", "true"], "true", "not both"),
    ],
    ids=range(7),
)
def test_bad_script_on_stdin_is_one_line_and_leaves_nothing(idle, flags, script, message):
    done = idle.ctl("submit", *flags, "-", input=script, code=1)
    assert (done.stdout, len(done.stderr.splitlines())) == ("", 1)
    assert message in done.stderr
    assert not list(idle.inbox.glob("*"))


def test_script_piped_to_a_shell_is_not_read_and_the_advice_runs_it(spool):
    with open(write(spool.scratch / "piped", 'echo "$1"')) as file:
        done = spool.ctl("submit", "bash", "-s", "it's", stdin=file)
        assert "bash will run nothing" in done.stderr
        assert spool.stdout(follow_advice(spool, done, stdin=file)) == "it's\n"


def test_loop_over_a_list_keeps_its_lines_and_gets_no_warning(spool):
    write(spool.scratch / "train.py", "pass")
    loop = f"while read x; do {SPOOLCTL} submit -- {sys.executable} train.py $x; done"
    done = subprocess.run(["sh", "-c", loop], env=spool.env, cwd=spool.scratch, input=b"a\nb\n", capture_output=True)
    assert (done.stdout, done.stderr) == (b"1\n2\n", b"")


@pytest.mark.parametrize("words", [["bash"], ["--", "bash", "-e"]])
def test_header_that_a_command_passes_over_is_used_by_the_advice(spool, words):
    write(spool.scratch / "my job.sh", '#SBATCH -c 2 --mem=300M\necho "$1"')
    done = spool.ctl("submit", "--name", "a b", *words, "my job.sh", "$x y")
    assert spool.final(int(done.stdout))["request"]["cpus"] == 1
    status = follow_advice(spool, done)
    assert (status["name"], status["request"]["cpus"], status["request"]["mem"]) == ("a b", 2, 300 << 20)
    assert spool.stdout(status) == "$x y\n"


@pytest.mark.parametrize("words", [["echo 3 | cat"], ["SEED=3", "printenv", "SEED"]])
def test_shell_syntax_for_a_program_fails_and_the_advice_works(spool, words):
    done = spool.ctl("submit", *words)
    assert spool.final(int(done.stdout))["reason_code"] == "missing_command"
    assert spool.stdout(follow_advice(spool, done)) == "3\n"


def test_quoted_line_that_ends_like_a_script_is_pointed_to_command(idle):
    assert "write --command 'python train.py'" in idle.ctl("submit", "python train.py", code=1).stderr


def test_script_that_looks_beside_itself_fails_as_a_copy_and_the_advice_runs_it_in_place(spool):
    code = "#SPOOL --cpus 2\nimport pathlib\nprint(pathlib.Path(__file__).with_name('conf').read_text())"
    write(spool.scratch / "src", {"fit.py": code, "conf": "found"})
    done = spool.ctl("submit", "src/fit.py")
    assert "line 3 looks for files beside the script" in done.stderr
    assert spool.final(int(done.stdout))["state"] == "failed"
    status = follow_advice(spool, done)
    assert (status["request"]["cpus"], spool.stdout(status)) == (2, "found\n")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--", "no-such-program"], "is not on the job's PATH"),
        (["--python", "no/venv", "--", "true"], "no interpreter, venv or conda prefix at no/venv"),
        (["--output", "a.sh/log", "--", "true"], "a.sh is not a folder"),
        (["--", "bash", "b.sh"], "there is no script b.sh"),
        (["a.sh"], "there is no folder /no/such/folder"),
    ],
)
def test_job_that_is_warned_of_is_queued_and_does_fail(spool, words, said):
    write(spool.scratch / "a.sh", "#SPOOL --cwd /no/such/folder\ntrue")
    done = spool.ctl("submit", *words)
    assert said in done.stderr and len(done.stderr.splitlines()) == 1
    assert (done.stdout, spool.final(1)["state"]) == ("1\n", "failed")


def test_dropped_script_has_the_notes_about_its_content(spool):
    status = spool.run("a.sh", "#SPOOL\u2014cpus 2\nexport CUDA_VISIBLE_DEVICES=1\ncd $(dirname $0)")
    assert [note.split()[1:3] for note in status["notes"]] == [["1", "has"], ["2", "sets"], ["3", "looks"]]


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["\u2013cpus", "2", "--", "true"], 1, "is not an option, since it has an en dash"),
        (["--cpus", "2", "\u2014", "true"], 1, "is not an option, since it has an em dash"),
        (["--cpus\u00a02", "--", "true"], 1, "has a no-break space"),
        (["--array", "0\u20133", "--", "true"], 1, "--array has an en dash"),
        (["--name", "\u201cfit\u201d", "--", "true"], 0, "the value of --name has a curly quote"),
        (["--env", "A=\u2018b\u2019", "--", "true"], 0, "the value of --env has a curly quote"),
        (["--name", "Ada\u2019s \u2013 fit", "--", "echo", "\u201ca\u201d"], 0, ""),
    ],
)
def test_pasted_character_in_the_flags_is_named(idle, words, code, said):
    done = idle.ctl("submit", *words, code=code)
    assert said in done.stderr and len(done.stderr.splitlines()) == bool(said)


def test_plain_submit_loads_nothing_that_only_a_script_or_a_warning_needs(spool):
    imported = spool.ctl("submit", "--", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert not re.findall(r"(?m) (shlex|webencodings|spooler\.model\.(?:script\w*|pasted|placeholders))$", imported)


@pytest.mark.parametrize("job", [["--mem", "100M", "--", "true"], ["job.sh"]], ids=["command", "script"])
def test_submit_with_defaults_loads_none_of_the_slow_modules(spool, job):
    write(spool.scratch / "job.sh", "#!/bin/sh\n#SPOOL --cpus 1\ntrue\n")
    write(spool.home / ".config", {"spooler": {"defaults.toml": 'time = "1h"\n'}})
    done = spool.ctl("submit", *job, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert spool.status(int(done.stdout))["request"]["time"] == 3600
    imported = done.stderr.partition(" site\n")[2]
    assert "spooler.cli.submit" in imported
    assert not re.findall(r"(?m) (hashlib|socket|signal|shutil|webencodings|spooler\.model\.sbatch)$", imported)
