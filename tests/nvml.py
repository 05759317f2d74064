"""What the stand-in for NVIDIA's library reports."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

import pytest

M, G = 1 << 20, 1 << 30

DRIVERS = {
    "440": ["-DSUFFIX=", "-DENTRY=16"],
    "470": ["-DSUFFIX=_v2", "-DENTRY=24"],
    "535.54": ["-DSUFFIX=_v3", "-DENTRY=32"],
    "580": ["-DSUFFIX=_v3", "-DENTRY=24"],
}


def build_library(folder, driver="580"):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler, for the stand-in NVML library")
    source = Path(__file__).with_name("nvml_stand_in.c")
    subprocess.run(["cc", "-shared", "-fPIC", *DRIVERS[driver], "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


class Driver:
    def __init__(self, folder):
        folder.mkdir()
        self.path = folder / "state"
        self.set()

    def set(self, cards=((16 * G, 0, 0),) * 2, processes=(), error=0, **other_lines):
        """Each keyword is a kind of line in nvml_stand_in.c, with the values of each such line."""
        rows = {"driver": [[error]], "card": cards, "process": processes, **other_lines}
        lines = [" ".join(map(str, [kind, *row])) for kind in rows for row in rows[kind]]
        self.path.with_name("new").write_text("\n".join(lines) + "\n")
        self.path.with_name("new").rename(self.path)

    def is_open(self):
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(folder)
        return False
