"""A command that is going to fail gets a warning with the way out, and an ordinary one gets none."""

import os
import shlex
import sys

import pytest

from harness import needs_no_root, write
from spooler.client.preflight import warnings_for
from spooler.client.preflight.script import CopiedScript
from spooler.model.flags import parse_flags
from spooler.model.options import Options
from spooler.model.script import read_script

PROGRAMS = {
    "job.sh": "#!/bin/bash\n#SBATCH --gres=gpu:1 --mem=300M -p big\ntrue",
    "plain.sh": "#!/usr/bin/env bash\ntrue",
    "broken.sh": "#!/no/such/bash\ntrue",
    "my prog": "true",
    "dos.sh": "#!/bin/bash\r\ntrue\r\n",
}
FILES = {
    "train.py": "#SPOOL --gpus 2 --env A=1\npass",
    "fit.py": "pass",
    "folders": "sub\ngone\n",
    "cards.py": "import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '3'",
    "elsewhere.sh": "#SPOOL --cwd /\ntrue",
    "defaults.sh": "#SBATCH -p big -n 1\ntrue",
    "nodes.sh": "#SBATCH --nodes=4\ntrue",
    "sub": {"inner.sh": "#SPOOL --cpus 2\ntrue"},
    "venv": {"bin": {}},
    "tools": {},
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    folder = write(tmp_path / "project", FILES | PROGRAMS)
    for name in ("venv/bin/tool", "tools/torchrun", "tools/uv", "tools/python", "venv/bin/python"):
        (folder / name).symlink_to(sys.executable)
    for name in PROGRAMS:
        (folder / name).chmod(0o755)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", f"{folder}/tools:/usr/bin:/bin")
    monkeypatch.delenv("BASH_ENV", raising=False)
    return folder


def warnings(line):
    options, rest = parse_flags(shlex.split(line))
    return warnings_for(options._replace(command=options.command or tuple(rest[1:])))


@pytest.mark.parametrize(
    "line",
    [
        "-- true",
        "-- ./plain.sh a",
        "-- './my prog'",
        "-- python -u -W ignore -X dev fit.py missing.py",
        "-- python -m pytest train.py",
        "-- python -c pass",
        "-- python --version",
        "-- python sub",
        "-- bash -n job.sh",
        "-- bash -o pipefail plain.sh",
        "-- bash -lc 'from-my-profile'",
        "-- cat job.sh",
        "-- uv run ruff check train.py",
        "-- torchrun --out missing.py",
        "-- env -i PATH=/opt/bin missing",
        "-- env -C sub bash inner.sh",
        "-- timeout -s KILL 5 nice -n 3 env A=1 python fit.py",
        "-- echo A=1 'a | b' 1\u20132",
        "-- bash defaults.sh",
        "--cpus 2 -- bash nodes.sh",
        "--gpus 1 --mem 1G -- bash job.sh",
        "--gpus 0 --env A=2 -- python train.py",
        "--cwd sub --cpus 1 -- bash inner.sh",
        "--cwd sub --env PATH=../venv/bin -- tool",
        "--python venv -- tool",
        "--python python -- true",
        "--after 1 --cwd made --python made --output fit.py/a -- ./made.sh",
        "--after-any 1 -- python made.py",
        "--after 1 -- './made by it'",
        "--dask head:8786 --cwd /there -- there",
        "--param s=sub,venv --cwd './{s}' -- python only_there.py",
        "--param s=a,b --cwd 'sub/{s}/{id}' -- python only_there.py",
        "--param s=a,b -- python '{s}.py'",
        "--array 0-1 --cwd '{dir}' --output '{dir}/log' -- './run{task}'",
        "--each list -- bash",
        "--each list -- '{}'",
        "--each list --command python",
        "--output new/folders/{id}.log -- true",
        "--output /dev/null -- true",
        "--env CUDA_VISIBLE_DEVICES= -- true",
        "--command 'cd sub && bash missing.sh'",
        "--command 'A=1 python fit.py 2>&1 | tee log'",
        "--command 'PATH=/opt/bin missing'",
        "--command 'missing || true'",
        "--command 'f() { true; }; f'",
        "--command 'for a in 1; do true; done'",
        "--command 'bash < plain.sh'",
        "--command 'python $SCRIPT'",
        "--command '~/bin/mine'",
        "--command 'conda activate a; python missing.py'",
        "--command '# only a comment'",
        '--command "it\'s"',
        "--env 'BASH_FUNC_mine%%=() { true; }' --command mine",
    ],
)
def test_ordinary_command_gets_no_warning(line):
    assert warnings(line) == []


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("-- pyhton fit.py", "pyhton is not on the job's PATH"),
        ("-- nice -n 5 pyhton", "pyhton is not on the job's PATH"),
        ("--command 'pyhton fit.py > log'", "pyhton is not on the job's PATH"),
        ("-- bash -ec 'pyhton fit.py'", "pyhton is not on the job's PATH"),
        ("--env PATH=/nowhere -- cat", "cat is not on the job's PATH"),
        ("-- plain.sh", "write ./plain.sh"),
        ("-- ./fit.py", "./fit.py is not executable; run `chmod +x /"),
        ("-- ./sub", "./sub is a folder"),
        ("--cwd sub -- ./plain.sh", "there is no program ./plain.sh in sub"),
        ("-- ./broken.sh", "the #! line of ./broken.sh will fail: there is no program /no/such/bash"),
        ("-- ./dos.sh", "Windows line endings"),
        ("-- bash dos.sh", "Windows line endings"),
        ("-- python -u trian.py", "there is no script trian.py"),
        ("--cwd sub -- python fit.py", "there is no script fit.py in sub"),
        ("--param s=a -- bash '${s}.sh'", "there is no script ${s}.sh"),
        ("--cwd nowhere -- python fit.py", "there is no folder nowhere;"),
        ("--param s=a --cwd 'nowhere/run{s}' -- true", "there is no folder nowhere;"),
        ("--param s=sub,b --cwd '{s}' -- true", "there is no folder b; its task will fail"),
        ("--array 3-4 --cwd 'sub/run{task}' -- true", "there is no folder sub/run3;"),
        ("--each folders --cwd '{}' -- true", "there is no folder gone;"),
        ("--python sub -- tool", "no interpreter, venv or conda prefix at sub"),
        ("--python fit.py -- true", "fit.py is not executable"),
        ("--output sub -- true", "that is a folder"),
        ("--output 'fit.py/logs/{id}' -- true", "fit.py is not a folder"),
        ("--cpus 2 -- 'python fit.py > log'", "`spoolctl submit --cpus 2 --command 'python fit.py > log'`"),
        ("--after 1 -- './plain.sh a' 'b c'", """--command './plain.sh a '"'"'b c'"'"''`"""),
        ("-- source plain.sh", "`spoolctl submit --command 'source plain.sh'`"),
        ("-- A=1 'B=x y' printenv", "`spoolctl submit --env A=1 --env 'B=x y' -- printenv`"),
        ("-- CUDA_VISIBLE_DEVICES=2,3 python fit.py", "`spoolctl submit --gpus 2 -- python fit.py`"),
        ("-- python fit.py \u2013lr 1", "starts with an en dash"),
        ("-- bash", "write `spoolctl submit -`"),
        ("--time 90m -- sh -es -- a 'b c'", "write `spoolctl submit --time 1h30m - a 'b c'`"),
        ("-- python -u - a", "start it with #!/usr/bin/env python and write `spoolctl submit - a`"),
        ("-- bash /dev/stdin", "bash will run nothing"),
        ("--each list -- bash -s", "bash will run nothing"),
        ("-- bash job.sh 'a b'", "goes without its --mem, --gpus; write `spoolctl submit job.sh 'a b'`"),
        ("--mem 1G -- ./job.sh", "goes without its --gpus; write `spoolctl submit --mem 1G ./job.sh`"),
        ("--command 'python train.py'", "`spoolctl submit train.py`"),
        ("-- bash -x job.sh", "`spoolctl submit --mem 300M --gpus 1 -- bash -x job.sh`"),
        ("-- torchrun -n 2 train.py", "`spoolctl submit --env A=1 --gpus 2 -- torchrun -n 2 train.py`"),
        ("-- uv run python train.py", "--gpus 2 -- uv run python train.py`"),
        ("--command './job.sh > log'", "`spoolctl submit --command './job.sh > log' --mem 300M --gpus 1`"),
        ("--cwd sub -- bash inner.sh", "/project/sub/inner.sh`"),
        ("-- nice bash elsewhere.sh", "--cwd / -- nice bash /"),
        ("-- bash nodes.sh", "which has an error: nodes.sh, #SBATCH: --nodes asks for 4 machines"),
        ("-- python cards.py", "line 2 of cards.py sets CUDA_VISIBLE_DEVICES"),
        ("-- env CUDA_VISIBLE_DEVICES=1 true", "the command sets CUDA_VISIBLE_DEVICES"),
        ("--command 'CUDA_VISIBLE_DEVICES=1 python fit.py'", "the command sets CUDA_VISIBLE_DEVICES"),
    ],
)
def test_command_that_will_go_wrong_gets_one_warning(line, said):
    (warning,) = warnings(line)
    assert said in warning


def test_suggested_line_names_the_spool_and_keeps_secrets():
    (warning,) = warnings_for(Options(command=("bash", "job.sh"), env={"KEY": "hunter2"}), spool="/my spool")
    assert warning.endswith("`spoolctl --spool '/my spool' submit job.sh`, with your --env flags")


def test_pipe_of_the_submitters_shell_is_gone_by_the_start():
    with open(os.devnull) as file:
        assert "open only during this submit" in warnings(f"-- cat /dev/fd/{file.fileno()}")[0]


@needs_no_root
def test_folders_that_the_user_may_not_use(project):
    (project / "sub").chmod(0o500)
    assert "you may not write in" in warnings("--output sub/logs/a -- true")[0]
    (project / "tools").chmod(0o600)
    assert "you may not enter" in warnings("--cwd tools -- true")[0]
    (project / "tools").chmod(0o700)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("#!/usr/bin/env -S bash -e\ntrue", None),
        ("#!/usr/bin/env tool\n#SPOOL --python venv\ntrue", None),
        ("#!/no/such/bash\n#SPOOL --after 1 --cwd made\ntrue", None),
        ("#!/no/such/bash\ntrue", "there is no program /no/such/bash"),
        ("#!/usr/bin/env tool\ntrue", "tool is not on the job's PATH"),
        ("#!/usr/bin/env bash -e\ntrue", "write env -S bash -e"),
        ("#SBATCH --chdir=/scratch/nobody\ntrue", "there is no folder /scratch/nobody"),
        ("#SPOOL --cpus 2\ncd $(dirname $0)", "in place, write `spoolctl submit --cpus 2 -- bash a.sh 'x y'`"),
    ],
)
def test_copied_script_is_checked_with_its_header(project, text, said):
    found = warnings_for(Options(), CopiedScript(read_script(write(project / "a.sh", text)), "a.sh", ["x y"]))
    assert [said in warning for warning in found] == ([True] if said else [])


HYDRA_APP = "import hydra\n@hydra.main(config_path='conf', config_name='a')\ndef main(config): pass"
BY_TIME = "hydra:\n  run:\n    dir: ${logs}/${now:%H-%M-%S}"


@pytest.mark.parametrize(
    ("line", "config", "is_shared"),
    [
        ("--param lr=1,2 -- python app.py lr={lr}", "", True),
        ("--array 0-3 -- python -m app", "", True),
        ("--array 0-3 --command 'python app.py seed={task}'", "", True),
        ("--array 0-3 -- python app.py hydra.run.dir=out/{id}", "", True),
        ("--array 0-3 -- python app.py 'hydra.run.dir=out/${now:%H}'", "", True),
        ("--array 0-3 -- bash app.sh", "", True),
        ("--array 0-3 -- python app.py", BY_TIME, True),
        ("-- python app.py", "", False),
        ("--array 0-3 -- python fit.py", "", False),
        ("--array 0-3 --cwd {dir} -- python PROJECT/app.py", "", False),
        ("--array 0-3 -- python app.py hydra.run.dir={dir}", "", False),
        ("--param lr=1,2 -- python app.py lr={lr} 'hydra.run.dir=runs/${lr}'", "", False),
        ("--param logs=a,b -- python app.py logs={logs}", BY_TIME, False),
        ("--array 0-3 -- python app.py", BY_TIME + "-${oc.env:SPOOL_TASK_ID}", False),
        ("--array 0-3 -- python app.py", "hydra:\n  run:\n    dir: runs/${name}", False),
    ],
)
def test_a_sweep_whose_tasks_would_share_hydras_folder_gets_a_warning(project, line, config, is_shared):
    write(project / "app.py", HYDRA_APP)
    write(project / "app.sh", "cd $SLURM_SUBMIT_DIR\npython app.py seed=$SLURM_ARRAY_TASK_ID")
    write(project / "conf", {"a.yaml": config})
    found = warnings(line.replace("PROJECT", str(project)))
    assert ["Hydra folder of app.py" in warning for warning in found] == [True] * is_shared


@pytest.mark.parametrize("folder", ["", "hydra.run.dir=outputs/$SPOOL_JOB_ID/$SPOOL_TASK_ID"])
def test_an_array_script_is_told_of_a_hydra_folder_that_a_shell_can_spell(project, folder):
    write(project / "app.py", HYDRA_APP)
    script = write(project / "array.slurm", f"#!/bin/bash\n#SBATCH --array=0-3\nsrun python app.py {folder}")
    found = warnings_for(Options(), CopiedScript(read_script(script), "array.slurm", ()))
    assert [warning.split()[-1] for warning in found] == ["hydra.run.dir=outputs/$SPOOL_JOB_ID/$SPOOL_TASK_ID"] * (
        not folder
    )
