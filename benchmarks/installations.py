"""The installations of Spooler that compare.py measures: one that every user can run, and one of an earlier commit."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import lab
from harness import REPOSITORY


@contextlib.contextmanager
def current():
    """Yields the Python for every measure, and why there can be no shared spool, or None if there can.

    A shared spool's users may need another build of Python than this one. The other tools then get that one too.
    """
    with contextlib.ExitStack() as stack:
        try:
            python, lack = stack.enter_context(lab.public_python()), None
            _compile(python)
        except pytest.skip.Exception as skipped:
            python, lack = Path(sys.executable), skipped.msg
        yield python, lack


def of_commit(commit, python):
    """Returns a Python that has this commit's Spooler, and the interpreter and the other packages of ``python``."""
    archive = subprocess.run(["git", "archive", commit, "spooler"], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        sys.exit(
            f"cannot read the commit {commit} ({os.fsdecode(archive.stderr).strip()}); write BESIDE= to go without"
        )
    folder = Path(tempfile.mkdtemp(prefix="earlier-"))
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    earlier, spoolctl = folder / "bin/python", folder / "bin/spoolctl"
    subprocess.run(["tar", "-x", "--no-same-owner"], input=archive.stdout, cwd=_packages_of(earlier), check=True)
    (_packages_of(earlier) / "others.pth").write_text(f"{_packages_of(python)}\n")
    spoolctl.write_text(f"#!{earlier}\nfrom spooler.cli import main\nraise SystemExit(main())")
    spoolctl.chmod(0o755)
    subprocess.run(["chmod", "-R", "u=rwX,go=rX", folder], check=True)
    _compile(earlier)
    return earlier


def _packages_of(python):
    (packages,) = python.parents[1].glob("lib/*/site-packages")
    return packages


def _compile(python):
    """As pip does. Other users cannot write the bytecode, and would compile Spooler anew for each command."""
    subprocess.run([python, "-m", "compileall", "-q", _packages_of(python) / "spooler"], check=True, umask=0o022)
