"""srun inside a job. Where a test names no difference, Slurm 22.05 gave the same values."""

import os
import signal
import sys

import pytest

from harness import is_alive, text_of, until, write


def start(slurm, body, *flags):
    return slurm.sbatch(*flags, write(slurm.cwd / "job.sh", f"#!/bin/bash\n{body}\n"))


def log_of(slurm, job):
    return text_of(slurm.cwd / f"slurm-{job}.out")


def lines_of(slurm, body, *flags):
    slurm.spool.final(job := start(slurm, body, *flags))
    return log_of(slurm, job).splitlines()


def test_each_rank_has_its_variables(slurm):
    show = "echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NTASKS $SLURM_NPROCS $SLURM_STEP_ID $SLURM_GTIDS $OMP_NUM_THREADS"
    body = f"srun sh -c '{show}' | sort; srun -n1 sh -c '{show}'; srun -n1 -c1 sh -c '{show}'"
    assert lines_of(slurm, body, "-n2", "-c2") == [
        "0 0 2 2 0 0,1 2",
        "1 1 2 2 0 0,1 2",
        "0 0 1 1 1 0 4",
        "0 0 1 1 2 0 1",
    ]


def test_a_thread_count_of_the_user_stays(slurm):
    body = "OMP_NUM_THREADS=7 srun sh -c 'echo $OMP_NUM_THREADS ${MKL_NUM_THREADS-unset}'"
    assert lines_of(slurm, body, "-n2") == ["7 unset"] * 2


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_each_rank_is_pinned_to_cores_of_its_own(slurm):
    body = "srun grep Cpus_allowed_list /proc/self/status; srun --cpu-bind=none env -u OMP_NUM_THREADS nproc"
    first, second, *unbound = lines_of(slurm, body, "-n2")
    assert first != second and first.split()[1].isdecimal() and unbound == ["2", "2"]


def test_the_exit_code_is_the_highest_and_errors_are_slurms(slurm):
    cases = {
        "bash -c 'exit $((SLURM_PROCID + 3))'": 4,
        "bash -c '[ $SLURM_PROCID = 0 ] && exit 200; kill -9 $$'": 137,
        "nonesuch": 2,
        "/etc/passwd": 13,
        "-n3 true": 1,
        "-n2 -c2 true": 1,
        "-n3 -O true": 0,
        "-N2 true": 1,
        "-n0 true": 1,
        "-n x true": 1,
        "--gpus-per-task=1 true": 1,
        "-D /nonesuch true": 1,
        "--multi-prog a.conf": 1,
        "-n1 true : -n1 true": 1,
        "--mpi=list": 0,
        "--bogus true": 255,
        "": 1,
        "-K bash -c '[ $SLURM_PROCID = 0 ] && exit 3; sleep 600'": 143,
        "-t 0:01 sleep 600": 143,
        "-n1 srun -n2 true": 0,
    }
    lines = lines_of(slurm, "\n".join(f"srun {case}; echo code $?" for case in cases), "-n2")
    assert dict(zip(cases, (int(line[5:]) for line in lines if line.startswith("code ")), strict=True)) == cases
    assert any(line.endswith("task 1: Exited with exit code 4") for line in lines)


def test_labels_keep_lines_whole(slurm):
    body = "srun -l bash -c 'printf a; sleep 0.1; echo b; printf c' | sort"
    assert lines_of(slurm, body, "-n2") == ["0: ab", "0: c", "1: ab", "1: c"]


def test_every_rank_gets_all_of_stdin_even_if_one_never_reads(slurm):
    body = """
        echo hi | srun -l cat | sort
        echo hi | srun -l -i0 cat
        echo hi | srun -i none cat
        seq 3 > in; srun wc -l < in
        seq 200000 | srun bash -c '[ $SLURM_PROCID = 0 ] && wc -l && touch done; until [ -e done ]; do sleep 0.1; done'
        srun yes | head -1
    """
    assert lines_of(slurm, body, "-n2") == ["0: hi", "1: hi", "0: hi", "3", "3", "200000", "y"]


@pytest.mark.parametrize(("mode", "text"), [("truncate", "1: b\n"), ("append", "1: a\n1: b\n")])
def test_files_are_named_by_pattern_and_opened_as_the_job_says(slurm, mode, text):
    body = """
        srun -o 'o-%j-%J-%s-%t-%2t-%n-%x-%A-%a' -e new/%t.err sh -c 'echo out; echo err >&2'
        srun -l -o %t.log echo a; srun -l -o %t.log echo b
        mkdir sub; srun -D sub -o both sh -c 'basename $PWD >&2'
    """
    assert lines_of(slurm, body, "-n2", "-J", "g", "--open-mode", mode) == []
    assert text_of(slurm.cwd / "o-1-1.0-0-1-01-0-g-1-4294967294") == "out\n"
    assert text_of(slurm.cwd / "new/1.err") == "err\n"
    assert text_of(slurm.cwd / "1.log") == text
    assert text_of(slurm.cwd / "both") == "sub\nsub\n"


def test_output_that_cannot_be_written_fails_the_step(slurm):
    lines = lines_of(slurm, "srun -l -o /dev/full echo a; echo $?")
    assert "No space left on device" in lines[0] and lines[1] == "1"


def test_export_chooses_the_variables(slurm):
    show = "sh -c 'echo ${A--} ${B--} ${C--} $SLURM_PROCID'"
    cases = {"ALL,C=3": "1 2 3 0", "NONE": "- - - 0", "A,C=3": "1 - 3 0", "'C=\"3,4\"'": '- - "3,4" 0'}
    body = "export A=1 B=2\n" + "\n".join(f"srun --export={each} {show}" for each in cases)
    assert lines_of(slurm, body) == list(cases.values())


def test_variables_stand_for_flags_and_a_flag_wins(slurm):
    body = """
        SLURM_LABELIO=1 srun -n1 echo a; SLURM_LABELIO=0 srun -n1 echo b
        export SRUN_CPUS_PER_TASK=2; srun -n1 printenv SLURM_CPUS_PER_TASK; srun -n1 -c1 printenv SLURM_CPUS_PER_TASK
        srun -n1 sh -c 'touch began; exec sleep 600' & until [ -e began ]; do sleep 0.05; done
        SLURM_OVERLAP=1 srun -n1 -I0 echo beside
    """
    assert lines_of(slurm, body, "-n2")[:5] == ["0: a", "b", "2", "1", "beside"]


def test_a_rank_ignores_no_signal_because_srun_does(slurm):
    lines = lines_of(slurm, "trap '' USR1; nohup srun grep SigIgn /proc/self/status & wait")
    assert int(lines[0].split()[1], 16) & 0x7FFFFFFF == 0


def test_steps_run_side_by_side_and_wait_once_the_cpus_are_taken(slurm):
    step = "touch started-$SLURM_STEP_ID; echo $OMP_NUM_THREADS; until [ -e go ]; do sleep 0.05; done"
    job = start(slurm, f"for i in 1 2 3; do srun -n1 sh -c '{step}' & done; wait", "-n2")
    until(lambda: "waits for the CPUs" in log_of(slurm, job) and len(list(slurm.cwd.glob("started-*"))) == 2)
    assert slurm.out("srun", f"--jobid={job}", "--overlap", "-n1", "printenv", "SLURM_JOB_ID") == f"{job}\n"
    assert "busy" in slurm.run("srun", f"--jobid={job}", "-I0", "true", code=1).stderr
    (slurm.cwd / "go").touch()
    assert slurm.spool.final(job)["state"] == "completed"
    assert log_of(slurm, job).splitlines().count("1") == 3


def test_gpus_are_shared_out_among_ranks_and_steps(driver, idle_slurm):
    (slurm := idle_slurm).spool.configure(cpus=4).start()
    show = "sh -c 'echo $CUDA_VISIBLE_DEVICES; touch $0.$$; until [ $(ls $0.* | wc -l) = 2 ]; do sleep 0.05; done'"
    body = f"""
        srun {show} a
        srun --gpus-per-task=1 {show} b | sort
        {{ srun -n1 --gres=gpu:1 {show} c & srun -n1 -G1 {show} c & wait; }} | sort
        {{ srun -n1 --overlap -G1 {show} f & srun -n1 --overlap -G1 {show} f & wait; }} | sort
        srun -n1 {show} d >/dev/null & srun -n1 {show} d >/dev/null & wait
    """
    *cards, warning = lines_of(slurm, body, "-n2", "--gres=gpu:2")
    assert cards == ["0,1", "0,1", "0", "1", "0", "1", "0", "1"] and "shares GPUs with another" in warning
    assert lines_of(slurm, f"srun {show} e | sort", "-n2", "--gpus-per-task=1") == ["0", "1"]


def test_ranks_are_bound_to_gpus_as_slurms_manual_says(driver, idle_slurm):
    (slurm := idle_slurm).spool.configure(cpus=4).start()
    cases = {
        "": "0 0 1 1",
        "--gpu-bind=verbose,single:1": "0 1 0 1",
        "--gpu-bind=map_gpu:1,0": "1 0 1 0",
        "-n1 --gpu-bind=per_task:2": "0,1",
        "-n2 --gpus-per-task=1 --gpu-bind=none": "0,1 0,1",
        "-n1 --gpu-bind=mask_gpu:1": "0,1",
    }
    show = "printenv CUDA_VISIBLE_DEVICES 2>/dev/null | sort | cut -c4- | xargs"
    body = "\n".join(f"srun -l {flags} {show}" for flags in cases)
    assert lines_of(slurm, body, "--gpus=2", "--ntasks-per-gpu=2") == list(cases.values())


RANK = """
import os, signal, sys, time
rank = os.environ["SLURM_PROCID"]
def say(text):
    os.write(1, f"{text} {rank}\\n".encode())
def save(*_):
    signal.signal(signal.SIGTERM, lambda *_: say("twice"))
    time.sleep(int(rank))
    say("saved")
    sys.exit(1)
signal.signal(signal.SIGUSR1, lambda *_: say("usr1"))
signal.signal(signal.SIGTERM, save)
say("ready")
time.sleep(600)
"""
TRAP = "trap 'echo usr1 shell' USR1"


def with_ranks(slurm, body, *flags):
    write(slurm.cwd / "rank.py", RANK)
    job = start(slurm, body.replace("RANK", f"{sys.executable} rank.py"), "-n2", *flags)
    until(lambda: log_of(slurm, job).count("ready") == 2)
    return job


def said(slurm, job, word):
    return sorted(line.split()[-1] for line in log_of(slurm, job).splitlines() if word in line)


@pytest.mark.parametrize(("prefix", "reached"), [("", ["0", "1"]), ("B:", ["shell"])])
def test_the_early_signal_reaches_the_tasks_or_the_shell(slurm, prefix, reached):
    job = with_ranks(slurm, f"{TRAP}; srun RANK & wait; wait", "-t120", f"--signal={prefix}USR1@3600")
    slurm.spool.ask("update", jobs=[str(job)], options={"time": "1h"})
    until(lambda: len(said(slurm, job, "usr1")) == len(reached))
    slurm.spool.kill(job)
    assert slurm.spool.final(job)["state"] == "cancelled" and said(slurm, job, "usr1") == reached


@pytest.mark.parametrize("then", ["exit 0", "scontrol requeue $SLURM_JOB_ID"])
def test_the_script_goes_on_after_an_early_term_to_its_tasks(slurm, then):
    body = f"[ $SLURM_RESTART_COUNT ] && exit; srun RANK; echo next 0; {then}"
    job = with_ranks(slurm, body, "-t120", "--signal=TERM@3600", "--open-mode=append")
    slurm.spool.ask("update", jobs=[str(job)], options={"time": "1h"})
    status = slurm.spool.final(job)
    assert (status["state"], status["attempt"]) == ("completed", 1 + ("requeue" in then))
    assert said(slurm, job, "saved") == ["0", "1"] and said(slurm, job, "next") == ["0"]


def test_a_job_that_outlives_an_early_term_is_stopped_at_its_limit(slurm):
    job = start(slurm, "trap 'echo term' TERM; echo ready; sleep 600 & wait; trap - TERM; wait", "--signal=B:TERM@3600")
    until(lambda: log_of(slurm, job))
    slurm.spool.ask("update", jobs=[str(job)], options={"time": "1h"})
    until(lambda: "term" in log_of(slurm, job))
    slurm.spool.ask("update", jobs=[str(job)], options={"time": "1ms"})
    assert slurm.spool.final(job)["reason"].startswith("ran past its time limit")


def test_srun_passes_on_a_signal_from_the_script(slurm):
    job = with_ranks(slurm, "srun RANK & until [ -e go ]; do sleep 0.05; done; kill -USR1 $!; sleep 0.2; kill $!; wait")
    (slurm.cwd / "go").touch()
    slurm.spool.final(job)
    assert said(slurm, job, "usr1") == said(slurm, job, "saved") == ["0", "1"]


@pytest.mark.parametrize(
    "body",
    ["srun -l -K RANK; echo next", "trap 'echo bye' TERM; srun RANK & wait; wait", "exec srun sh -c 'RANK; echo next'"],
)
def test_a_stop_gives_every_rank_one_term_and_its_grace(slurm, body):
    slurm.spool.kill(job := with_ranks(slurm, body))
    status = slurm.spool.final(job)
    assert said(slurm, job, "saved") == ["0", "1"] and status["signal"] != signal.SIGKILL
    assert said(slurm, job, "twice") == said(slurm, job, "next") == []


def test_a_step_that_waits_does_not_start_during_a_stop(slurm):
    job = with_ranks(slurm, "srun RANK & until grep -q ready slurm-*; do sleep 0.05; done; srun echo next & wait")
    until(lambda: "waits for" in log_of(slurm, job))
    slurm.spool.kill(job)
    slurm.spool.final(job)
    assert said(slurm, job, "saved") == ["0", "1"] and said(slurm, job, "next") == []


def test_a_step_that_overlaps_is_not_pinned_to_the_first_cores(slurm):
    (count,) = lines_of(slurm, "srun -n1 -c1 --overlap env -u OMP_NUM_THREADS nproc", "-n2")
    assert int(count) == min(2, len(os.sched_getaffinity(0)))


def test_the_ranks_end_if_srun_is_killed(slurm):
    job = start(slurm, "srun sh -c 'echo $$ $PPID; exec sleep 600'; srun echo next; sleep 600")
    rank, srun = map(int, until(lambda: log_of(slurm, job)).split())
    os.kill(srun, signal.SIGKILL)
    until(lambda: not is_alive(rank) and "next" in log_of(slurm, job))


def test_a_login_shell_finds_the_commands_after_its_profile_has_reset_path(slurm):
    write(slurm.spool.home / ".bash_profile", "PATH=/usr/bin:/bin\n")
    job = slurm.sbatch(write(slurm.cwd / "job.sh", "#!/bin/bash -el\nsrun scontrol show hostnames a\necho $PATH\n"))
    slurm.spool.final(job)
    assert log_of(slurm, job).splitlines()[-2:] == ["a", f"{slurm.programs}:/usr/bin:/bin"]


def test_a_script_that_reads_tmpdir_gets_its_scratch_folder_and_passes_that_to_no_other_job(slurm):
    slurm.spool.env.pop("TMPDIR", None)
    inner = "sbatch -WQ -o inner --wrap 'printenv TMPDIR CACHE PMI_FD KEPT'"
    body = f"echo $TMPDIR; CACHE=$SLURM_TMPDIR/cache PMI_FD=9 KEPT=1 {inner}"
    assert lines_of(slurm, body)[0] == f"{slurm.spool.boxes.scratch}/1-1" and text_of(slurm.cwd / "inner") == "1\n"
    slurm.spool.env["TMPDIR"] = str(slurm.cwd)
    assert lines_of(slurm, "echo $TMPDIR") == [str(slurm.cwd)]


def test_a_script_gets_srun_with_no_commands_installed(spool):
    write(spool.scratch / "here", "exit 7").chmod(0o755)
    script = f"""#!/bin/bash
#SBATCH --ntasks=2 --chdir={spool.scratch}
srun sh -c 'echo $SLURM_PROCID of $SLURM_NTASKS' | sort
srun -u -c 4 -n1 -N1 --gres gpu:1 --exclusive -K1 -- printf '<%s>' -n 'a b'
srun -n1 sh -c 'echo $OMP_NUM_THREADS ${{SLURM_NTASKS-unset}}'
type -P srun
srun here
"""
    status = spool.run("job.sh", script)
    assert spool.stdout(status) == "0 of 2\n1 of 2\n<-n><a b>2 unset\n" and status["exit_code"] == 7
    assert status["notes"][0] == "srun runs its command 2 times at once, as --ntasks says; write srun -n 1 for one copy"
