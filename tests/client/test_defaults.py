"""A user's defaults.toml, through spoolctl and Python."""

import json
import os

import pytest

from harness import write
from spooler.client.defaults import defaults_for, origin_in_words, with_defaults
from spooler.client.spool_client import SpoolClient
from spooler.model.errors import SpoolError
from spooler.model.options import parse_options

G = 1 << 30


def give_defaults(spool, text):
    (folder := spool.home / ".config/spooler").mkdir(parents=True, exist_ok=True)
    return write(folder / "defaults.toml", text)


@pytest.fixture
def chosen(idle, monkeypatch):
    """Returns the defaults that a job with these options gets from a file with this text."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(idle.home / ".config"))

    def chosen(text, is_function=False, **own):
        give_defaults(idle, text)
        return defaults_for(parse_options(own), SpoolClient(idle.layout, print), is_function).given()

    return chosen


def test_defaults_are_below_the_header_which_is_below_the_flags(spool):
    give_defaults(spool, 'mem = "1G"\ntime = "1h"\npriority = 1\n[env]\nA = "file"\nB = "file"\nC = "file"')
    text = "#SPOOL --time 2h --priority 2 --env B=header --env C=header\necho $A $B $C"
    write(spool.scratch / "job.sh", text)
    for script, run in (("job.sh", {}), ("-", {"input": text})):
        job = spool.final(spool.submit("--priority", "3", "--env", "C=flag", script, **run))
        assert (job["request"]["mem"], job["request"]["time"], job["priority"]) == (G, 7200, 3)
        assert spool.stdout(job) == "file header flag\n"


def test_slurms_lines_win_even_with_a_zero_and_count_the_default_cpus(spool):
    give_defaults(spool, 'cpus = 2\nmem = "1G"\ntime = "1h"\ngpu_mem = "1G"')
    write(spool.scratch / "a.sh", "#SBATCH --time=0 --mem-per-cpu=100M --gres=gpu:0\necho $SLURM_CPUS_PER_TASK")
    job = spool.final(spool.submit("a.sh"))
    assert job["request"] == {"cpus": 2, "mem": 200 << 20, "gpus": 0, "time": None}
    assert spool.stdout(job) == "2\n"


def test_a_job_can_go_without_one_default_or_all(spool):
    file = give_defaults(spool, 'mem = "1G"\ntime = "1h"\npriority = 1')
    write(spool.scratch / "job.sh", "#SPOOL --no-default mem\ntrue")
    job = spool.status(spool.submit("--no-default", "time", "job.sh"))
    assert (job["request"]["mem"], job["request"]["time"], job["priority"]) == (None, None, 1)
    file.write_text("not TOML")
    assert spool.status(spool.submit("--no-default", "all", "--", "true"))["priority"] == 0
    assert "names no option" in spool.ctl("submit", "--no-default", "job.sh", code=1).stderr


def test_python_gets_them_below_its_options_and_a_drop_does_not(spool):
    give_defaults(spool, 'mem = "1G"\ntime = "1h"\nchunksize = 2\npreload = "json"\npython = "/no/python"')
    script = """if True:
        import spooler
        spool = spooler.Spool().options(time="2h")
        print(spool.submit(abs, -1).result(), list(spool.map(abs, [-1, -2, -3])))
        spool.options(command="true", no_default=["mem", "python"]).submit().result()
    """
    assert spool.python("-c", script).stdout == "1 [1, 2, 3]\n"
    call, sweep, command = spool.jobs()
    assert (call["request"]["mem"], call["request"]["time"]) == (G, 7200)
    assert (sweep["tasks"], command["request"]["mem"]) == ({"completed": 2}, None)
    assert spool.run("a.sh", "true")["request"]["time"] is None


def test_job_that_runs_a_detached_workflow_gets_only_the_notifications_and_its_steps_get_all(spool):
    give_defaults(spool, 'mem = "1G"\non_end = "true"')
    write(spool.scratch / "flow.py", "import spooler\ndef WORKFLOW():\n    return spooler.Spool().submit(abs, -1)")
    run = spool.final(int(spool.ctl("workflow", "--detach", "flow.py").stdout))
    assert (run["state"], run["request"]["mem"], run["on_end"]) == ("completed", None, "true")
    assert spool.status(2)["request"]["mem"] == G
    spool.ctl("clean", "--yes")  # which waits for on_end


def test_refusal_says_which_options_are_defaults(spool):
    file = give_defaults(spool, "cpus = 64")
    assert f"(cpus comes from {file})" in spool.ctl("submit", "--", "true", code=1).stderr


def test_warnings_count_the_defaults_but_suggest_no_line_with_them(spool):
    give_defaults(spool, 'mem = "1G"\noutput = "/"')
    write(spool.scratch / "job.sh", "#SPOOL --mem 2G\ntrue")
    said = spool.ctl("submit", "--", "bash", "job.sh").stderr
    assert "goes without its --mem; write `spoolctl submit job.sh`" in said
    assert "not be able to write its output to /" in said


@pytest.mark.parametrize(
    ("text", "own", "expected"),
    [
        ('gpu_mem = "1G"', {"gpus": 0}, {}),
        ('gpu_mem = "1G"', {"gpus": 2}, {}),
        ('gpu_mem = "1G"', {"no_default": "gpus"}, {}),
        ("gpus = 0", {"gpu_mem": "1G"}, {}),
        ('signal = "USR1@90s"', {"time": "1m"}, {}),
        ('signal = "USR1@90s"', {}, {}),
        ('signal = "USR1@90s"', {"time": "2m"}, {"signal": "USR1@90s"}),
        ("preemptible = true\ncpus = 2", {"dask": "lab"}, {"cpus": 2}),
        ('dask = "lab"', {"preemptible": True}, {}),
        ("hold = true", {"hold": False}, {}),
        ('preload = "json"\nchunksize = 3', {}, {}),
        ('\ufeffMEM = "1 GB"\r\n', {}, {"mem": G}),
        ("", {}, {}),
    ],
)
def test_default_that_does_not_suit_the_job_is_passed_over(chosen, text, own, expected):
    assert chosen(text, **own) == expected


def test_signal_is_kept_for_the_spools_own_time_limit_and_a_caller_can_pass_over_more(idle, chosen):
    idle.configure(rest='[users]\ndefault_time = "1h"')
    assert chosen('signal = "USR1@90s"\nretries = 2') == {"signal": "USR1@90s", "retries": 2}
    options = with_defaults(parse_options({"cpus": 2}), SpoolClient(idle.layout, print), passed_over=["retries"])
    assert options.given() == {"cpus": 2, "signal": "USR1@90s"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('command = "hunter2"', "command belongs to one job"),
        ('array = "0-9"', "array belongs to one job"),
        ("after = 3", "after belongs to one job"),
        ('memory = "8G"', "did you mean mem?"),
        ("mem = 8", "mem has no unit"),
        ("time = 2h", "put the value of time in quotes"),
        ('[defaults]\nmem = "8G"', "take out [defaults]"),
        ('[env]\nA = "hunter2"\ntime = "2h"', "time stands below [env]"),
        ('notify = "hunter2"', "notify has a value that is not a URL"),
        ("notify = json://hunter2@localhost", "put the value of notify in quotes"),
        ('notify_on = "json://hunter2@localhost"', "belongs in notify"),
        ('env = "hunter2"', "env needs NAME=VALUE"),
        ('preload = "json://hunter2@localhost"', "preload has a value"),
        ('gpus = 0\ngpu_mem = "1G"', "take out one of them"),
    ],
)
def test_mistake_names_the_file_and_the_cause_and_quotes_no_value(idle, chosen, text, cause):
    with pytest.raises(SpoolError) as raised:
        chosen(text)
    said = str(raised.value)
    assert said.startswith(str(idle.home / ".config/spooler/defaults.toml"))
    assert cause in said
    assert "hunter2" not in said


def test_each_user_of_a_shared_spool_has_their_own_and_hears_if_others_can_read_a_secret(shared):
    alice, bob = shared.user("alice"), shared.user("bob")
    shared.start()
    file = give_defaults(alice, 'time = "1h"\nenv = { WANDB_API_KEY = "hunter2" }')
    for home_mode, file_mode, is_warned in ((0o755, 0o644, True), (0o700, 0o644, False), (0o755, 0o600, False)):
        os.chown(file, alice.home.stat().st_uid, -1)
        alice.home.chmod(home_mode), file.chmod(file_mode)
        done = alice.ctl("submit", "--", "true")
        assert ("other users can read the WANDB_API_KEY" in done.stderr) == is_warned
        assert "hunter2" not in done.stderr + json.dumps(job := alice.status(int(done.stdout)))
        assert job["request"]["time"] == 3600
    file.write_text('notify = "json://hunter2@127.0.0.1:9"')
    file.chmod(0o644)
    done = alice.ctl("submit", "--dry-run", "--", "true")
    assert "other users can read the notify" in done.stderr
    assert "--notify (hidden)" in done.stdout
    assert "hunter2" not in done.stdout + done.stderr
    assert bob.status(bob.submit("--", "true"))["request"]["time"] is None


def test_default_neither_silences_a_jobs_own_url_nor_gives_a_url_to_a_silent_job(chosen):
    url = "json://127.0.0.1:1"
    assert chosen('notify_on = "none"', notify=url) == chosen(f'notify = "{url}"', notify_on="none") == {}
    assert chosen(f'notify = "{url}"\nnotify_on = "none"', notify_on="end") == {"notify": (url,)}


def test_variable_of_the_shell_that_a_default_overrides_is_named(monkeypatch):
    monkeypatch.setenv("MODE", "online")
    monkeypatch.setenv("SAME", "1")
    said = origin_in_words(parse_options({"env": {"MODE": "offline", "SAME": "1", "NEW": "1"}}))
    assert said.startswith("env (over your own MODE) comes from")
