"""``conda activate`` and ``module load`` in a job's shell, and the activation of ``--python PREFIX``.

The stand-ins behave as conda 26, mamba 2 and Lmod 8 do: the programs cannot activate, the functions that can are not
exported and call helpers of their own, and ``conda init`` writes below the guard in ~/.bashrc.
"""

import json
import os
import shlex
import sys

import pytest

from harness import write
from spooler.model.shell_tools import calls_in

ACTIVATE = """\
__activate() {{
  [ -d "{root}/envs/$1" ] || {{ echo "Could not find conda environment: $1" >&2; return 1; }}
  export CONDA_PREFIX="{root}/envs/$1"
}}
{tool}() {{ if [ "$1" = activate ]; then __activate "$2"; else "{root}/bin/{tool}" "$@"; fi; }}
"""
GUARD = "case $- in *i*) ;; *) return;; esac\n"
SHOW = 'echo "${CONDA_PREFIX##*/}"'
NO_TOOLS = {"PATH": "/usr/bin:/bin"}


@pytest.fixture(autouse=True)
def without_the_developers_tools(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("CONDA", "MAMBA", "MODULE", "LMOD", "BASH_", "VIRTUAL_ENV")):
            monkeypatch.delenv(name)


def install(where):
    """Returns an installation that has conda, mamba, micromamba, modules, and the environment lab."""
    root = where / "mini forge"
    programs = {"conda": '#!/bin/sh\n[ "$1" = list ] && echo listed || { echo "Run conda init first" >&2; exit 1; }'}
    for tool in ("mamba", "micromamba"):
        hook = shlex.quote(ACTIVATE.format(root=root, tool=tool))
        programs[tool] = f'#!/bin/sh\n[ "$1 $2" = "shell hook" ] && echo {hook}'
    module = 'module() { export LOADEDMODULES="$2"; }'
    profile = {"profile.d": {"conda.sh": ACTIVATE.format(root=root, tool="conda")}}
    write(root, {"bin": programs, "etc": profile, "envs": {"lab": {}}, "init": {"sh": module, "bash": module}})
    for program in (root / "bin").iterdir():
        program.chmod(0o755)
    return root


def environment_at(prefix, scripts=None, variables=None, python=sys.executable):
    state = {"state": json.dumps({"env_vars": variables or {}})}
    write(prefix, {"bin": {}, "conda-meta": state, "etc": {"conda": {"activate.d": scripts or {}}}})
    write(prefix / "bin/python", f'#!/bin/sh\nexec {shlex.quote(str(python))} "$@"').chmod(0o755)
    return prefix


@pytest.fixture
def root(tmp_path):
    return install(tmp_path)


@pytest.fixture
def prompt(root):
    """What a prompt exports after ``conda init`` and ``micromamba shell init``."""
    return NO_TOOLS | {"CONDA_EXE": f"{root}/bin/conda", "MAMBA_EXE": f"{root}/bin/micromamba"}


def output_of(spool, job):
    job = spool.final(job)
    assert (job["state"], job["notes"], spool.stderr(job)) == ("completed", [], "")
    return spool.stdout(job).removesuffix("\n")


def test_each_tool_activates_in_a_script(spool, tmp_path, prompt):
    for tool in ("conda", "mamba", "micromamba", "source"):
        write(tmp_path / "job.sh", f"#!/bin/bash -eu\n{tool} activate lab\n{SHOW}")
        assert output_of(spool, spool.submit("job.sh", env=prompt)) == "lab", tool


@pytest.mark.parametrize("header", ["#!/bin/sh", "#!/bin/sh -e", "#!/usr/bin/env sh", "#!/bin/sh\n#SBATCH -c 1"])
def test_script_for_sh_activates_and_keeps_its_arguments(spool, tmp_path, prompt, header):
    write(tmp_path / "job.sh", f'{header}\nconda activate lab\n{SHOW} "${{0##*/}}" "$#" "$2"')
    assert output_of(spool, spool.submit("job.sh", "a", "$b c", env=prompt)) == "lab job.sh 2 $b c"


def test_command_activates_however_it_starts_its_shell(spool, tmp_path, prompt):
    line = f"conda activate lab; {SHOW}"
    write(tmp_path / "inner.sh", f"#!/bin/bash\n{line}").chmod(0o755)
    write(tmp_path / "unseen", line)
    ways = ("--command", line), ("sh", "-c", line), ("sh", "inner.sh"), ("--", "./inner.sh"), ("nice", "bash", "unseen")
    for words in ways:
        assert output_of(spool, spool.submit(*words, env=prompt)) == "lab", words


def test_script_that_loads_conda_itself_leaves_it_whole_for_its_children(spool, root, prompt):
    line = f". '{root}/etc/profile.d/conda.sh'; bash -c 'conda list; conda activate lab; {SHOW}'"
    assert output_of(spool, spool.submit("--command", line, env=prompt)) == "listed\nlab"


def test_module_loads_where_it_is_not_exported(spool, root):
    for shell in ("bash", "sh"):
        job = spool.submit(shell, "-c", "module load gcc; echo $LOADEDMODULES", env={"MODULESHOME": str(root)})
        assert output_of(spool, job) == "gcc"


def test_users_own_bash_env_is_read_also_by_a_job_that_a_job_submits(spool, tmp_path, prompt):
    own = write(tmp_path / "own", 'module() { echo "own $2"; }')
    line = f"module load a; {spool.spoolctl} submit --name inner --command 'module load b' >/dev/null"
    assert output_of(spool, spool.submit("--command", line, env=prompt | {"BASH_ENV": str(own)})) == "own a"
    assert output_of(spool, "inner") == "own b"


def test_job_without_the_tools_gets_nothing(spool):
    assert "BASH_ENV" not in output_of(spool, spool.submit("env"))


def test_submit_says_what_cannot_work(spool, tmp_path, prompt):
    def said(*words, env=prompt):
        return spool.ctl("submit", *words, env=env).stderr

    assert "conda activate will fail: no conda was found" in said("--command", "conda activate lab", env=NO_TOOLS)
    assert "module load will fail: neither Lmod nor" in said("--command", "module load gcc")
    assert "there is no environment lba" in said("--command", "mamba activate lba")
    write(tmp_path / "job.sh", "#!/bin/tcsh\nconda activate lab")
    assert "cannot set it up for this tcsh script" in said("job.sh")
    write(tmp_path / "job.sh", "#!/bin/sh\nconda activate lab")
    assert "cannot set it up for this sh script" in said("--", "./job.sh")
    for line in ("conda create -n new; conda activate new", "conda activate $X", "echo 'conda activate x' # ml y"):
        assert said("--command", line) == ""
    assert said("--command", ". /opt/conda.sh; conda activate lab", env=NO_TOOLS) == ""


@pytest.mark.parametrize("init", ['export CONDA_EXE="{}/bin/conda"', 'PATH="{}/bin:$PATH"'])
def test_drop_finds_conda_behind_the_guard_of_bashrc(spool, root, init):
    write(spool.home / ".bashrc", f"{GUARD}{init.format(root)}\nexport UNRELATED=1")
    assert output_of(spool, spool.drop("a.sh", f"source activate lab\n{SHOW}$UNRELATED")) == "lab"
    bundle = {"job.toml": 'command = "bash run.sh"', "run.sh": f"conda activate lab\n{SHOW}"}
    assert output_of(spool, spool.drop("b", bundle)) == "lab"


def test_drop_is_told_in_its_notes_what_cannot_work(spool, root):
    (note,) = spool.run("a.sh", "#SPOOL --array 0-2\nmodule load gcc; true")["notes"]
    assert note.startswith("module load will fail")
    write(spool.home / ".bashrc", f'{GUARD}export CONDA_EXE="{root}/bin/conda"')
    assert "there is no environment lba" in spool.run("b.sh", "conda activate lba; true")["notes"][0]


def test_users_files_run_as_that_user(shared):
    alice = shared.start().user("alice")
    root = install(shared.scratch)
    write(alice.home / ".bashrc", f'{GUARD}export CONDA_EXE="{root}/bin/conda"; id -u > ~/read-by')
    assert output_of(alice, alice.drop("a.sh", f"conda activate lab\n{SHOW}")) == "lab"
    assert (alice.home / "read-by").read_text() == f"{alice.uid}\n"
    job = alice.submit("sh", "-c", f"mamba activate lab; {SHOW}", env={"CONDA_EXE": f"{root}/bin/conda"})
    assert output_of(alice, job) == "lab"
    prefix = environment_at(alice.home / "env", {"who.sh": "export WHO=$(id -u)"}, python=shared.python)
    assert output_of(alice, alice.submit("--python", prefix, "printenv", "WHO")) == str(alice.uid)


def test_prefix_is_active_for_commands_scripts_and_functions(spool, executor, tmp_path):
    scripts = {"a.sh": 'echo noise; export FROM_SCRIPT="$SET in ${CONDA_PREFIX##*/}"', "b.csh": "exit 1"}
    prefix = environment_at(tmp_path / "my $env", scripts, {"SET": "a 'b'", "OMP_NUM_THREADS": "7"})
    names = "CONDA_PREFIX", "FROM_SCRIPT", "OMP_NUM_THREADS"
    expected = [str(prefix), "a 'b' in my $env", "7"]
    write(tmp_path / "job.py", f"import os\nfor name in {names}: print(os.environ[name])")
    for words in (("printenv", *names), ("job.py",)):
        assert output_of(spool, spool.submit("--python", prefix, *words)).split("\n") == expected
    assert executor.options(python=str(prefix)).submit(lambda: [os.environ[n] for n in names]).result() == expected


def test_prefix_takes_the_place_of_the_submitters_environment_but_not_of_env(spool, tmp_path):
    old = environment_at(tmp_path / "old", variables={"OLD": "1"})
    write(old / "etc/conda/deactivate.d", {"a.sh": "unset OLD_SCRIPT"})
    new = environment_at(tmp_path / "new", variables={"GIVEN": "theirs"})
    active = {"CONDA_PREFIX": str(old), "CONDA_SHLVL": "1", "OLD": "1", "OLD_SCRIPT": "1", "VIRTUAL_ENV": "/venv"}
    line = 'echo "$PATH $CONDA_SHLVL $CONDA_PREFIX_1 $GIVEN$OLD$OLD_SCRIPT$VIRTUAL_ENV"'
    words = "--python", new, "--env", "GIVEN=mine", "--command", line
    job = spool.submit(*words, env=active | {"PATH": f"{old}/bin:/usr/bin:/bin"})
    assert output_of(spool, job) == f"{new}/bin:/usr/bin:/bin 2 {old} mine"


def test_prefix_is_activated_once_for_a_sweep_and_again_after_a_change(spool, tmp_path):
    prefix = environment_at(tmp_path / "env", {"a.sh": f"echo >> {tmp_path}/count"}, {"SET": "1"})
    spool.final(spool.submit("--python", prefix, "--array", "0-3", "true"))
    assert (tmp_path / "count").read_text() == "\n"
    write(prefix / "conda-meta/state", '{"env_vars": {"SET": "2"}}')
    assert output_of(spool, spool.submit("--python", prefix, "printenv", "SET")) == "2"


def test_failed_activation_is_never_silent(spool, tmp_path):
    prefix = environment_at(tmp_path / "env", {"a.sh": "true", "b.sh": "echo no licence >&2; exit 3"})
    job = spool.final(spool.submit("--python", prefix, "true"))
    assert (job["state"], job["reason_code"]) == ("failed", "bad_interpreter")
    assert job["reason"].endswith("b.sh ended the shell with exit code 3: no licence")
    script = write(prefix / "etc/conda/activate.d/b.sh", "echo no licence >&2; return 3")
    assert spool.final(spool.submit("--python", prefix, "true"))["notes"] == [f"{script} returned 3: no licence"]
    write(prefix / "conda-meta/state", "{")
    assert "conda-meta/state" in spool.final(spool.submit("--python", prefix, "true"))["reason"]


def test_slow_activation_delays_no_other_job(spool, tmp_path, gate):
    slow = spool.submit("--python", environment_at(tmp_path / "env", {"a.sh": gate.wait}), "true")
    assert spool.final(spool.submit("true"))["state"] == "completed"
    assert spool.status(slow)["state"] == "running"
    gate.open()
    assert spool.final(slow)["state"] == "completed"


def test_daemon_whose_python_lacks_memfd_create_activates_a_prefix(idle, tmp_path):
    """conda-forge's builds are such Pythons."""
    main = (
        "import os, runpy; vars(os).pop('memfd_create', None); runpy.run_module('spooler.daemon', run_name='__main__')"
    )
    spool, prefix = idle.start((sys.executable, "-c", main)), environment_at(tmp_path / "env")
    assert output_of(spool, spool.submit("--python", prefix, "printenv", "CONDA_PREFIX")) == str(prefix)


def test_venv_gets_virtual_env(spool):
    job = spool.submit("--python", sys.prefix, "printenv", "VIRTUAL_ENV", env={"VIRTUAL_ENV": "/another"})
    assert output_of(spool, job) == sys.prefix


def test_search_for_calls_is_quick_on_any_text():
    """The daemon runs it on what users drop. A pattern that backtracked would reach the test's time limit."""
    for piece in (" ", ". ", "a.", "if ", "; ", " -c ", "source activate "):
        assert len(calls_in(["bash", "-c", "module .sh " + piece * 200_000], "/nowhere")) <= 8
