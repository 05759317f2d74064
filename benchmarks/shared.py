"""A measure of measures.py on a shared spool: python benchmarks/shared.py NAME PYTHON prints a JSON value.

It starts the tests' shared spool, which has real uids and so needs root, and takes the measure as one of its users.
PYTHON runs both the daemon and that user's side, so every user must be able to run it.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import measures

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import lab


def measure(name, python):
    """The folder is left for compare.py to delete, as in ``measures.main``."""
    (folder := Path(tempfile.mkdtemp(prefix="shared-"))).chmod(0o755)
    measures.keep_to_two_cores()
    spool = lab.SharedSpool(folder, python).configure().start()
    try:
        user = spool.user("carol" if name == "commands" else "alice")  # only an admin can pause
        os.chmod(script := shutil.copy(measures.__file__, folder), 0o644)
        env = os.environ | user.env | {"TMPDIR": str(user.home), measures.STARTED_SPOOL: str(spool.root)}
        return subprocess.run([python, script, name], env=env, cwd=user.home, **lab.identity(user.name)).returncode
    finally:
        spool.close()


if __name__ == "__main__":
    sys.exit(measure(sys.argv[1], Path(sys.argv[2])))
