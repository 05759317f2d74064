"""sbatch has Slurm's meanings. The expected values are those of Slurm 22.05."""

import os
import re

import pytest

from checkout import Checkout
from harness import write

HOST = os.uname().nodename.partition(".")[0]


def variables_in(path):
    return dict(line.removeprefix("SLURM_").split("=", 1) for line in path.read_text().splitlines())


def test_a_script_gets_its_arguments_and_one_file_for_both_streams(slurm):
    write(slurm.cwd / "job.sh", '#!/bin/bash\necho "$SLURM_JOB_NAME" "$@"; echo oops >&2; exit 7\n')
    done = slurm.run("sbatch", "--wait", "job.sh", "-c", "a b", code=7)
    assert (done.stdout, done.stderr) == ("Submitted batch job 1\n", "")
    assert (slurm.cwd / "slurm-1.out").read_text() == "job.sh -c a b\noops\n"


def test_a_script_comes_on_stdin_or_is_wrapped(slurm):
    assert slurm.sbatch("-W", input="#!/bin/sh\necho $SLURM_JOB_NAME\n") == 1
    assert slurm.sbatch("-W", "--wrap", "#SBATCH --mem=900T\necho $SLURM_JOB_NAME | tr a-z A-Z") == 2
    assert [(slurm.cwd / f"slurm-{job}.out").read_text() for job in (1, 2)] == ["sbatch\n", "WRAP\n"]


def test_a_line_that_is_indented_or_in_small_letters_is_a_comment_with_a_note(slurm):
    done = slurm.run(
        "sbatch", "-H", input="#!/bin/sh\n  #SBATCH -J indented\n#sbatch -t 7\n#SBATCH --comment=plain\ntrue"
    )
    assert re.findall(r"line (\d) has no effect", done.stderr) == ["2", "3"]
    assert slurm.out("squeue", "-h", "-o", "%j %l %k") == "sbatch UNLIMITED plain\n"


def test_flags_win_over_variables_and_those_over_the_header(slurm):
    header = "#SBATCH -J header -t 5 --mem 50 --parsable -W -o %j\n"
    write(slurm.cwd / "job.sh", f"#!/bin/bash\n{header}echo $SLURM_JOB_NAME\n")
    env = {"SBATCH_JOB_NAME": "variable"}
    assert slurm.out("sbatch", "job.sh") == "1\n"
    slurm.run("sbatch", "job.sh", env=env)
    slurm.run("sbatch", "-Jflag", "-t0", "-c2", "--mem-per-cpu=40", "job.sh", env=env)
    assert [(slurm.cwd / job).read_text() for job in "123"] == ["header\n", "variable\n", "flag\n"]
    assert slurm.spool.status(3)["request"] == {"cpus": 2, "mem": 80 << 20, "gpus": 0, "time": None}


@pytest.mark.parametrize(
    ("words", "stdin", "code", "said"),
    [
        (["--memory=8G", "--wrap=true"], "", 255, "unrecognized option '--memory' (is it --mem?)"),
        (["-c"], "", 255, "requires an argument"),
        ([], "#!/bin/sh\n#SBATCH --nonsense\ntrue", 255, "unrecognized option '--nonsense'"),
        ([], "true", 1, "does not look like a batch script"),
        ([], "", 1, "Batch script is empty"),
        (["missing.sh"], "", 1, "Unable to open file missing.sh"),
        (["--wrap=true", "extra"], "", 1, "not permitted with --wrap"),
        (["--mem=900T", "--wrap=true"], "", 1, "Batch job submission failed: asks for"),
        (["-N2", "--wrap=true"], "", 1, "a spool has one"),
        (["--open-mode=x", "--wrap=true"], "", 1, "neither append nor truncate"),
        (["-d", "afterok:999", "--wrap=true"], "", 1, "there is no job 999"),
        (["-d", "afterok:", "--wrap=true"], "", 1, "Job dependency problem"),
    ],
)
def test_what_cannot_be_queued_has_slurms_exit_code_and_no_id(idle_slurm, words, stdin, code, said):
    done = idle_slurm.run("sbatch", *words, input=stdin, code=code)
    assert done.stdout == ""
    assert done.stderr.startswith("sbatch: error: ")
    assert said in done.stderr


def test_wait_gives_an_arrays_highest_code_and_1_after_a_signal(slurm):
    slurm.run("sbatch", "-W", "-a", "0-3", "--wrap", "exit $((SLURM_ARRAY_TASK_ID * 3 % 7))", code=6)
    slurm.run("sbatch", "-W", "--wrap", "kill -9 $$", code=1)
    line = "[ $SLURM_ARRAY_TASK_ID = 0 ] && exit 4; scancel $SLURM_ARRAY_JOB_ID"
    slurm.run("sbatch", "-W", "-a", "0-9999999%1", "--wrap", line, code=4)


def test_files_are_truncated_unless_appended_to_and_their_folders_are_made(slurm):
    for mode in ([], [], ["--open-mode=append"]):
        line = "echo out $SLURM_JOB_ID $SLURM_OPEN_MODE; echo err $SLURM_JOB_ID >&2"
        slurm.sbatch("-W", "-o", "new/o", "-e", "other/e", *mode, "--wrap", line)
    assert (slurm.cwd / "new/o").read_text() == "out 2\nout 3 a\n"
    assert (slurm.cwd / "other/e").read_text() == "err 2\nerr 3\n"


def test_file_patterns_are_filled_in_and_padded(slurm):
    write(slurm.cwd / "in-1", "read\n")
    slurm.sbatch("-W", "-J", "fit", "-o", "%x.%4j.%J.%A.%a.%%.%2t.%N.$%j", "-i", "in-%j", "--wrap", "cat")
    assert (slurm.cwd / f"fit.0001.1.1.4294967294.%.00.{HOST}.$1").read_text() == "read\n"
    slurm.sbatch("-W", "-a", "7", "-e", "%3A_%3a.err", "--wrap", "echo out; echo err >&2")
    assert [(slurm.cwd / name).read_text() for name in ("slurm-2_7.out", "002_007.err")] == ["out\n", "err\n"]


def test_every_task_has_an_id_of_its_own_within_slurms_range_through_a_restart(slurm):
    def run_array(tasks):
        slurm.sbatch("-W", "-a", tasks, "-o", "id-%j", "--wrap", "echo $SLURM_JOB_ID")

    run_array("0-2")
    slurm.spool.crash()
    slurm.spool.start()
    run_array("1,5000")
    ids = {int(path.name[3:]): int(path.read_text()) for path in slurm.cwd.glob("id-*")}
    assert len(ids) == 5
    assert all(2 < named == told < 2**26 for named, told in ids.items())
    assert slurm.spool.status(slurm.sbatch("-d", f"afterok:{max(ids)}", "--wrap", "true"))["after"] == ["2.5000"]


def test_an_arrays_arguments_have_no_placeholders(slurm):
    write(slurm.cwd / "job.sh", '#!/bin/sh\necho "$@"\n')
    slurm.sbatch("-W", "-a", "3", "job.sh", "{task}")
    assert (slurm.cwd / "slurm-1_3.out").read_text() == "{task}\n"


def test_a_job_gets_slurms_variables_and_the_task_count_only_if_it_asked(slurm):
    (elsewhere := slurm.cwd / "elsewhere").mkdir()
    line = "env | grep ^SLURM_"
    slurm.sbatch("-W", "-D", "elsewhere", "--wrap", line, env={"SLURM_NTASKS": "9"})
    plain = variables_in(elsewhere / "slurm-1.out")
    expected = {
        **dict.fromkeys(["JOB_ID", "JOBID", "JOB_NUM_NODES", "NNODES", "CPUS_ON_NODE", "JOB_CPUS_PER_NODE"], "1"),
        **dict.fromkeys(["JOB_NODELIST", "NODELIST", "SUBMIT_HOST"], HOST),
        **dict.fromkeys(["PROCID", "LOCALID", "NODEID"], "0"),
        "TASKS_PER_NODE": "1",
        "JOB_NAME": "wrap",
        "JOB_UID": str(os.getuid()),
        "SUBMIT_DIR": str(slurm.cwd),
    }
    assert {name: plain.get(name) for name in expected} == expected
    assert plain.keys() - expected.keys() - {"TMPDIR"} == {"JOB_USER", "JOB_PARTITION", "CLUSTER_NAME"}
    slurm.sbatch("-W", "--ntasks-per-node=2", "-c2", "--mem=100", "--wrap", line)
    asked = variables_in(slurm.cwd / "slurm-2.out")
    assert {name: asked[name] for name in asked.keys() - plain.keys()} == {
        **dict.fromkeys(["NTASKS", "NPROCS", "NTASKS_PER_NODE", "CPUS_PER_TASK"], "2"),
        "MEM_PER_NODE": "100",
    }


@pytest.mark.parametrize(
    ("export", "seen"),
    [("ALL,C=3", "1 2 3"), ("C=3,ALL,B='x,y'", "1 'x,y' 3"), ("NONE", "- - -"), ("NIL", "- - -"), ("A,C=3", "1 - 3")],
)
def test_export_chooses_the_variables_and_shows_no_value(slurm, export, seen):
    slurm.sbatch("-W", f"--export={export}", "--wrap", "echo ${A--} ${B--} ${C--}", env={"A": "1", "B": "2"})
    assert (slurm.cwd / "slurm-1.out").read_text() == f"{seen}\n"
    assert not [path for path in slurm.spool.folder(1).iterdir() if re.search(b"C=3", path.read_bytes())]


def test_singleton_waits_for_the_live_jobs_of_that_name(slurm):
    held, _ = (slurm.sbatch("-H", "-J", name, "--wrap", "true") for name in ("chain", "other"))
    status = slurm.spool.status(slurm.sbatch("-J", "chain", "-d", "singleton", "--wrap", "true"))
    assert (status["state"], status["after_any"]) == ("queued", [held])


def test_hold_and_begin_keep_a_job_waiting(slurm):
    held, later = (slurm.sbatch(flag, "--wrap", "true") for flag in ("--hold", "--begin=now+1hour"))
    assert slurm.spool.status(held)["state"] == "held"
    slurm.sbatch("-W", "--wrap", "true")
    assert slurm.spool.status(later)["reason_code"] == "begin"


def test_exclusive_books_all_cpus_and_test_only_queues_nothing(slurm):
    assert "book 4 CPUs" in slurm.run("sbatch", "--test-only", "--exclusive", "--wrap", "true").stderr
    assert slurm.sbatch("-W", "--exclusive", "-n1", "--wrap", "echo $SLURM_CPUS_ON_NODE") == 1
    assert (slurm.cwd / "slurm-1.out").read_text() == "4\n"


def test_a_script_that_is_submitted_keeps_our_defaults(slurm):
    line = "echo ${SLURM_NTASKS-none} $SLURM_JOB_ID; echo err >&2"
    write(slurm.cwd / "job.sh", f"#!/bin/bash\n#SBATCH -n 1 -a 3 -e err\n{line}\n")
    jobs = [slurm.spool.final(slurm.spool.submit("job.sh"))["id"] for _ in range(2)]
    assert [slurm.spool.ctl("logs", f"{job}.3").stdout for job in jobs] == ["none 40000000\n", "none 40000001\n"]
    assert ((slurm.cwd / "err").read_text(), list(slurm.cwd.glob("slurm-*"))) == ("err\nerr\n", [])


def test_signal_reaches_the_script_before_its_time_limit(slurm):
    slurm.sbatch("-W", "-t", "1", "--signal=B:USR1@58", "--wrap", "trap 'echo warned; exit 0' USR1; sleep 600 & wait")
    assert (slurm.cwd / "slurm-1.out").read_text() == "warned\n"


def test_a_rebuilt_ledger_keeps_the_flags_and_the_ids(slurm):
    job = slurm.sbatch("-H", "-a", "4-5", "--comment=kept", "-o", "id-%j", "--wrap", "echo $SLURM_JOB_ID")
    before = slurm.spool.status(job)
    slurm.spool.end()
    for path in slurm.spool.layout.state.glob("ledger.sqlite*"):
        path.unlink()
    after = slurm.spool.start().status(job)
    assert (after["slurm"], after["task_ids"]) == (before["slurm"], before["task_ids"])
    slurm.spool.ctl("release", job)
    slurm.spool.final(job)
    assert (slurm.cwd / "id-40000001").read_text() == "40000001\n"


def test_a_job_that_can_get_no_id_is_taken_back(idle_slurm):
    write(idle_slurm.spool.layout.settings, "nonsense = 1")  # which keeps the daemon from starting
    assert "Batch job submission failed" in idle_slurm.run("sbatch", "--wrap", "true", code=1).stderr
    assert os.listdir(idle_slurm.spool.inbox) == []


def test_a_script_is_looked_for_in_the_jobs_folder_then_here_and_then_on_path(slurm):
    for path in ("sub/a.sh", "a.sh", "b.sh", "tools/b.sh", "tools/c.sh"):
        (slurm.cwd / path).parent.mkdir(exist_ok=True)
        write(slurm.cwd / path, f"#!/bin/sh\necho {path}\n")
    env = {"PATH": f"{slurm.cwd}/tools:{slurm.spool.env['PATH']}"}
    for name in ("a.sh", "./a.sh", "b.sh", "c.sh"):
        slurm.sbatch("-W", "-D", "sub", "-o", "ran", "--open-mode=append", name, env=env)
    assert (slurm.cwd / "sub/ran").read_text().split() == ["sub/a.sh", "a.sh", "b.sh", "tools/c.sh"]


def test_defaults_fill_in_what_the_flags_leave_and_no_requeue_wins_over_them(slurm):
    (slurm.cwd / "spooler").mkdir()
    write(slurm.cwd / "spooler/defaults.toml", 'time = "1h"\ncpus = 2\nrequeue = 3\nretries = 2\npreemptible = true')

    def settings(*flags):
        job = slurm.spool.status(slurm.sbatch("-H", *flags, "--wrap=true", env={"XDG_CONFIG_HOME": str(slurm.cwd)}))
        again = [job.get(key) or None for key in ("requeues_left", "retries_left", "preemptible")]
        return [job["request"]["time"], job["request"]["mem"], *again]

    assert settings("--mem-per-cpu=10") == [3600, 20 << 20, 3, 2, True]
    assert settings("--no-requeue", "-t0") == [None] * 5


def test_a_job_in_a_snapshot_submits_one_that_outlives_its_copy(slurm):
    files = {
        "first.sh": "#!/bin/sh\n#SPOOL --snapshot\nsbatch -d afterok:$SLURM_JOB_ID -i $PWD/input second.sh\n",
        "second.sh": "#!/bin/sh -e\ncd $SLURM_SUBMIT_DIR\ncat > result\n",
        "input": "read",
    }
    project = Checkout(slurm.cwd / "project", files)
    slurm.sbatch("-W", "first.sh", cwd=project.path)
    assert slurm.spool.final(2)["state"] == "completed"
    assert (project / "result").read_text() == "read"
    assert slurm.out("squeue", "-hj2", "-tall", "-o%o") == f"{project / 'second.sh'}\n"


def test_a_script_with_no_file_is_told_of_a_path_out_of_its_snapshot(slurm):
    project = Checkout(slurm.cwd / "project", {"train.py": ""})
    script = f"#!/bin/sh\n#SPOOL --snapshot\npython {project / 'train.py'}\n"
    assert "leads out of the snapshot" in slurm.run("sbatch", "-H", input=script, cwd=project.path).stderr


def test_the_id_is_the_fourth_word_and_the_last_also_with_notes_in_the_same_stream(slurm):
    said = slurm.out("sh", "-c", "sbatch -H --qos=long --wrap=true 2>&1")
    assert said == "sbatch: batch job 1 has a note: #SBATCH --qos has no effect here\nSubmitted batch job 1\n"
