"""``--help`` groups the commands, fits a terminal, and has examples that work."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from harness import SPOOLCTL
from spooler.cli.app import COMMAND_GROUPS
from spooler.cli.commands import app

COMMANDS = typer.main.get_command(app).commands
# Two never return, two would change this machine, and the rest need a terminal or a running job.
NOT_RUN = ("daemon", "web", "install", "uninstall", "attach", "exec")
FILES = {
    "train.py": "import pathlib, os\n"
    "pathlib.Path(os.environ['SPOOL_JOB_DIR'], 'metrics.csv').write_text('step,loss,accuracy\\n0,2,1\\n1,1,2\\n')",
    "job.sh": "#!/bin/sh\n#SPOOL --time 1m\ntrue",
    "data.txt": "a\na",
    "flow.py": "def WORKFLOW(n): return n",
}


def help_of(*command):
    return subprocess.check_output([SPOOLCTL, *command, "--help"], env={"COLUMNS": "80"}, text=True)


def examples_in(text):
    assert max(map(len, text.split("\n"))) <= 80
    assert not re.search(r"[a-z,]\.\.\.", text)  # as opposed to JOB...
    examples = [line.strip() for line in text.partition("\nExamples:\n")[2].splitlines()]
    assert examples and all(example.startswith("spoolctl ") for example in examples)
    return examples


def test_help_lists_every_command_in_a_group_with_its_whole_description():
    text = help_of()
    sections = dict(re.findall(r"(?m)^(\w.*):\n((?:  .*\n)+)", text))
    assert list(sections) == [
        *("Options", "Run jobs", "Look at jobs", "See the server", "Change jobs", "Run the spool", "Examples")
    ]
    listed = [name for heading in COMMAND_GROUPS for name in re.findall(r"(?m)^  (\w+)", sections[heading])]
    assert sorted(listed) == sorted(COMMANDS)
    for name, command in COMMANDS.items():
        assert " ".join([name, *command.help.partition("\n\n")[0].split()]) in " ".join(text.split())


def test_arguments_are_shown_without_python_types():
    text = help_of("retry")
    assert text.startswith("Usage: spoolctl retry [OPTIONS] [JOB]...\n") and "\n  [JOB]...  Ids, names" in text


def test_help_and_status_do_not_import_rich(idle):
    for words in (["--help"], ["logs", "--help"], ["status", "--state", "failed"]):
        imported = idle.ctl(*words, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        assert "typer" in imported and not re.search(r"(?m)\| +rich$", imported)


@pytest.mark.parametrize("name", NOT_RUN)
def test_examples_that_cannot_run_here_parse(name):
    for example in examples_in(help_of(name)):
        words = shlex.split(example, comments=True)
        COMMANDS[name].make_context(name, words[words.index(name) + 1 :])


@pytest.mark.parametrize("name", ["spoolctl", *sorted(COMMANDS.keys() - NOT_RUN)])
def test_examples_run(idle, request, name):
    """Job 6 is a sweep called grid, and job 7 is called train. Both have completed, unless they need to be waiting."""
    if name in ("pause", "resume", "run"):
        request.getfixturevalue("driver").set(cards=[(1 << 34, 0, 0)] * 3)
    spool, executor = request.getfixturevalue("spool"), request.getfixturevalue("executor")
    if name == "resume":
        spool.ctl("pause", "--gpu", 2)
    examples = examples_in(help_of() if name == "spoolctl" else help_of(name))
    for file, text in FILES.items():
        (spool.scratch / file).write_text(f"{text}\n")
    if must_wait := name in ("kill", "hold", "release", "update"):
        spool.ask("pause", reason="")
    if re.search(r"\b(7|grid|train)\b", " ".join(examples)):
        for _ in range(5):
            executor.options(command="true").submit()
        grid = [sys.executable, str(spool.scratch / "train.py")] if name == "result" else "true"
        executor.options(name="grid", command=grid, param={"seed": [1, 2]}).submit()
        executor.options(name="train", time="1h", command=[sys.executable, str(spool.scratch / "train.py")]).submit()
        if name == "release":
            spool.ctl("hold", 7)
        if not must_wait:
            spool.ctl("wait", 6, 7)
    env = spool.env | {"PATH": f"{Path(sys.executable).parent}:{spool.env['PATH']}"}
    for example in examples:
        done = subprocess.run(example, shell=True, env=env, cwd=spool.scratch, text=True, capture_output=True, input="")
        assert done.returncode == 0, f"{example}: {done.stderr}"
    if must_wait:
        executor.shutdown(cancel_futures=True)
    elif name in ("spoolctl", "submit", "workflow", "retry"):
        spool.ctl("wait", *(job["id"] for job in spool.jobs()))
