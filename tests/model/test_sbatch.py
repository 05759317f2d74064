"""#SBATCH lines have Slurm's meanings."""

import os
import re

import pytest

from harness import write
from spooler.daemon.launch import slurm_env
from spooler.model import sbatch
from spooler.model.errors import SpoolError
from spooler.model.layout import own_name
from spooler.model.options import Options
from spooler.model.script import read_script
from spooler.model.states import State
from spooler.model.status import Allocation, Request, Status
from spooler.model.sweep import Shape

M, G = 1 << 20, 1 << 30
HOST = os.uname().nodename.partition(".")[0]
STATUS = Status(7, "fit", "ada", State.RUNNING, "", "")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("sbatch") / "job.sh"

    def read(flags, body="true", shebang="#!/bin/bash", **chosen):
        return read_script(write(path, f"{shebang}\n#SBATCH {flags}\n{body}"), Options(**chosen))

    return read


MEANINGS = {
    "-J fit -c2 --ntasks=3 -N 1": Options(name="fit", cpus=6),
    "--mem 8 --time 90": Options(mem=8 * M, time=5400),
    "--mem=0 -t unlimited": Options(),
    "--mem=500K -t -1": Options(mem=M),
    "--mem=8 GB --time=1h30m": Options(mem=8 * G, time=5400),
    "-c 4 --mem-per-cpu=2G -t 1-12": Options(cpus=4, mem=8 * G, time=129600),
    "-t 1:30": Options(time=90),
    "--signal=B:SIGUSR1@90": Options(signal="script:USR1@90s"),
    "--signal B:10": Options(signal="script:USR1@60s"),
    "--signal=RB:term@120": Options(signal="script:TERM@120s"),
    "-t 0-2:05": Options(time=7500),
    "-t 72:0:0": Options(time=259200),
    "--time='1-12:00:60'": Options(time=129660),
    "--gres=gpu:2": Options(gpus=2),
    "--gres gpu": Options(gpus=1),
    "--gres=gpu:1080ti": Options(gpus=1),
    "--gres=gpu:0": Options(),
    "--gres=gpu:a100:2 --cpus-per-gpu 3 --mem-per-gpu 1G": Options(gpus=2, cpus=6, mem=2 * G),
    "--gres=gpu:a100:1,gpu:1g.5gb:2": Options(gpus=3),
    "--gpus=a100:1,v100:2": Options(gpus=3),
    "--gpus-per-node=v100l:2 --ntasks-per-node 2": Options(gpus=2, cpus=2),
    "-n 2 --gpus-per-task=2": Options(gpus=4, cpus=2),
    "-G 2 --ntasks-per-gpu=2 -c 3": Options(gpus=2, cpus=12),
    "-n 4 --ntasks-per-gpu=2": Options(gpus=2, cpus=4),
    "--mincpus=4": Options(cpus=4),
    "--nodes=1-4": Options(),
    "-N 2 -n 1": Options(cpus=1),
    "--cpus=8 --workdir=/data --job fit": Options(cpus=8, cwd="/data", name="fit"),
    "--tasks-per-node=2 --cpus_per_task=2 -mem=1G": Options(cpus=4, mem=G),
    "--ntask=3 --MEM=1g": Options(cpus=3, mem=G),
    "--mem=1G# it's per node": Options(mem=G),
    r"-J 'run #1 \'a\''	# a name": Options(name="run #1 'a'"),
    "--mem = 8GB --job-name = fit --time= 90": Options(mem=8 * G, name="fit", time=5400),
    "--ntasks-per-node=0 --job-name= -c 02": Options(cpus=2),
    "-J -x": Options(name="-x"),
    "--array=[1-50]%20": Options(array="1-50%20"),
    "-a 0-9:2,15%0": Options(array="0-9:2,15"),
    "-d afterok:3:4_1,afterany:5,6": Options(after=("3", "4.1"), after_any=("5", "6")),
    "--dependency= --export=ALL --open-mode=append": Options(),
    "-J fit -o %x-%j.out -e %x-%j.out": Options(name="fit", output="fit-{id}.out"),
    "-a 1-2 --out logs/%A_%a.%J": Options(array="1-2", output="logs/{id}_{task}.{id}_{task}"),
    "-o %u/%N.%x.%n%t.100%%.%q": Options(output=f"{own_name()}/{HOST}.job.sh.00.100%.%q"),
    "-o a.out -e %j.err -p main --requeue --comment my job": Options(output="a.out", error="{id}.err"),
    "-o /dev/null -e a.err": Options(output="/dev/null", error="a.err"),
    "-a 1-2 -o %3a.%4j.%2t": Options(array="1-2", output="{task:03}.{id:04}_{task}.00"),
    "--exclusive -c 2 --mem-per-cpu 1G": Options(mem=2 * G),
    "-o none": Options(output="/dev/null"),
}


@pytest.mark.parametrize("flags", MEANINGS)
def test_flags_mean_what_they_mean_to_slurm(read, flags):
    script = read(flags)
    assert (script.options._replace(env={}, no_default=()), script.notes) == (MEANINGS[flags], ())


@pytest.mark.parametrize(
    ("flags", "notes"),
    [
        (
            "-p gpu -A lab -C a100",
            [f"#SBATCH --{n} has no effect here" for n in ("partition", "account", "constraint")],
        ),
        ("--mail-type=BEGIN, STAGE_OUT --mail-user=", ['--mail-type "STAGE_OUT" has no effect']),
        ("--mail-type=END --mail-user=<your_email>", ["no mail is sent, since --mail-user"]),
        ("--exclusive=user", ["--exclusive=user has no effect"]),
        ("--memory=8G", ["--memory has no effect here; did you mean --mem?"]),
        ("--gres=gpu:1,lscratch:100", ['--gres "lscratch:100" has no effect']),
        ("-d singleton", ["jobs of one name may run together"]),
        ("--export=NONE", ["holds back no variable"]),
        ("-o run$%j.out", ["$%j is not filled in"]),
        ("settings that don't count", ["line 2 has no effect"]),
    ],
)
def test_what_has_no_meaning_here_is_noted_and_not_fatal(read, flags, notes):
    assert [part for note, part in zip(read(flags).notes, notes, strict=True) if part in note] == notes


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nodes=4", "job.sh, #SBATCH: --nodes asks for 4 machines, and a spool has one; write --nodes=1"),
        ("-N2-4", "asks for 2 machines"),
        ("-n 9 --ntasks-per-node 4", "--ntasks with --ntasks-per-node asks for 3 machines"),
        ("--gpus 8 --gpus-per-node 4", "asks for 2 machines"),
        ("-w node[01-04]", "--nodelist asks for several machines"),
        ("hetjob", "line 2: a heterogeneous job"),
        ("-d afternotok:3", "only afterok"),
        ("-d afterok:3?afterok:4", "only afterok"),
        ("-c many", '--cpus-per-task "many" is not a whole number'),
        ("--gres=gpu:$N", '--gres "$n" is not a whole number'),
        ("-c 1000000 -n 1000000", "is not between"),
        ("--time soon", "is not a time as Slurm writes it"),
        ("--mem", "--mem needs a value"),
        ("-J my job", '"job" is not an option; put a value that holds spaces in quotes'),
        ("\u2013-mem=8G", "is not an option; write them as in"),
        ("-J 'open", "a ' is not closed"),
    ],
)
def test_what_cannot_be_kept_is_rejected_with_the_reason(read, flags, message):
    with pytest.raises(SpoolError, match=re.escape(message)):
        read(flags)


def test_our_own_options_win_and_count_in_what_follows_from_slurms(read):
    script = read("-c 8 --mem-per-cpu 1G -o %x_%a\n#SPOOL --cpus 2", name="mine", array="0-3")
    env = {"SLURM_CPUS_PER_TASK": "2"}
    assert script.options == Options(name="mine", array="0-3", cpus=2, mem=2 * G, output="mine_{task}", env=env)


def test_cpus_per_task_is_each_tasks_share_and_export_sets_variables(read):
    env = read("-n 4 -c 2 --export=ALL,A=1,B").options.env
    assert env == {"A": "1", "SLURM_CPUS_PER_TASK": "2", sbatch.TASKS: "4"}


def test_what_the_commands_will_miss_is_noted(read):
    body = (
        "srun a $SLURM_JOBID ${SLURM_JOB_QOS} ${SLURM_NTASKS:-1} $SLURM_JOB_ID\n# $SLURM_PROCID\nSLURM_X=1; a $SLURM_X"
    )
    assert read("-n 2", body).notes == (
        "srun runs its command 2 times at once, as --ntasks says; write srun -n 1 for one copy",
        "$SLURM_JOBID is not set here; see $SLURM_JOB_ID",
        "$SLURM_JOB_QOS is not set here",
    )
    assert "srun is a function of bash here" in read("-n 1", "srun a", "#!/bin/tcsh").notes[0]
    assert read("-n 1", "srun a", "#!/usr/bin/env bash").notes == read("-n 1", "srun a", "#!/bin/sh").notes == ()


@pytest.mark.parametrize("body", ["exec srun a", "timeout 1h srun a", "srun a &\nPID=$!\nkill -USR1 $PID"])
def test_what_the_function_srun_cannot_do_is_noted(read, body):
    assert "srun is a function of bash here" in read("-n 1", body).notes[0]


def test_a_signal_without_b_is_for_the_tasks_of_srun_and_is_noted_if_there_are_none(read):
    script = read("--signal=USR1@90", "srun a")
    assert (script.options.signal, script.notes) == ("srun:USR1@90s", ())
    assert "write --signal=B:" in read("--signal=USR1@90", "a").notes[0]


def test_notes_know_exactly_the_variables_that_a_script_can_get():
    status = STATUS._replace(request=Request(2, G, 1), allocation=Allocation((0, 1), (3,)), attempt=2, task=1)
    status = status._replace(slurm={"account": "lab", "gpus_per_task": 1})
    given = {name for name in slurm_env.variables(status, "/", Shape.of("1-2", {}, 0), 0) if name.startswith("SLURM_")}
    assert given | {"SLURM_CPUS_PER_TASK", "SLURM_TMPDIR"} == {f"SLURM_{name}" for name in sbatch.VARIABLES}
    assert not given & {"SLURM_NTASKS", "SLURM_JOBID", "SLURM_NODELIST"}
