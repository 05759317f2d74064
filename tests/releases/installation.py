"""Real installations of Spooler, made by pip from wheels, with this environment's other packages and no network."""

import subprocess
import sys
import sysconfig

import pytest

from harness import REPOSITORY

RELEASES = {"0.1.0": "bc5c403"}
"""The commit of each release."""


def wheel_of_release(version, folder):
    archive = subprocess.run(["sh", "-c", f"git archive {RELEASES[version]}"], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the git history, for the commit of {version}")
    (tree := folder / "tree").mkdir(parents=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tree, check=True)
    return wheel_of(tree, folder)


def wheel_of(tree, folder):
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(command, cwd=tree, check=True, capture_output=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


class Installation:
    def __init__(self, folder, wheel):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        self.python, self.spoolctl = folder / "bin/python", folder / "bin/spoolctl"
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "dependencies.pth").write_text(f"{sysconfig.get_path('purelib')}\n")
        self.install(wheel)

    def install(self, wheel):
        pip = [sys.executable, "-m", "pip", "--python", self.python, "install", "--no-index", "--no-deps"]
        subprocess.run([*pip, "--force-reinstall", "--no-compile", wheel], check=True, capture_output=True)
