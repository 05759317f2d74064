"""Runs the console sessions of a page of the manual, or of a part of one."""

import re
import subprocess
import sys
from pathlib import Path

SESSION = re.compile(r"^```console\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_FILE = re.compile(r"^```(?:python|yaml)\n(# (\S+\.(?:py|yaml))\n.*?)^```$", re.MULTILINE | re.DOTALL)
_MEASURED = re.compile(r"\b[\d.]+s\b|peak \S+|\d{4}-\d\d-\d\dT\S+")


def steady(output):
    """Each line's words, without the times and peaks that differ from run to run."""
    return [_MEASURED.sub("…", line).split() for line in output.splitlines()]


def run_sessions(spool, text):
    """A block that starts with a file's name is that file. A command shown with no output need only succeed.

    Returns what the commands wrote to stderr.
    """
    for source, name in _FILE.findall(text):
        (spool.scratch / name).write_text(source)
    env, said = spool.env | {"PATH": f"{Path(sys.executable).parent}:{spool.env['PATH']}"}, ""
    for step in re.split(r"^\$ ", "".join(SESSION.findall(text)), flags=re.MULTILINE)[1:]:
        command, _, shown = step.partition("\n")
        done = subprocess.run(["bash", "-c", command], env=env, cwd=spool.scratch, text=True, capture_output=True)
        assert done.returncode == 0, f"{command}: {done.stderr}"
        assert not shown or steady(done.stdout) == steady(shown), f"{command}: {done.stdout}"
        said += done.stderr
    return said
