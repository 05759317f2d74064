"""The line that a missing extra's message gives must be one that the user's installer accepts."""

import json
import shlex
import subprocess
import sys

import pytest

from harness import REPOSITORY, write

COMMIT = {"vcs": "git", "commit_id": "abc123"}


@pytest.mark.parametrize(
    ("origin", "words"),
    [
        (
            {"url": "file:///src/my clone", "vcs_info": COMMIT},
            ["batch-spooler[dask] @ git+file://localhost/src/my%20clone@abc123"],
        ),
        (
            {"url": "https://example.org/s.git", "vcs_info": COMMIT},
            ["batch-spooler[dask] @ git+https://example.org/s.git@abc123"],
        ),
        ({"url": "file://localhost/src/my%20clone", "dir_info": {}}, ["/src/my clone[dask]"]),
        ({"url": "file:///src/clone", "dir_info": {"editable": True}}, ["-e", "/src/clone[dask]"]),
    ],
)
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_line_installs_from_where_this_copy_came_with_the_tool_that_is_there(tmp_path, origin, words, installer):
    files = {"METADATA": "Name: batch-spooler\n", "INSTALLER": f"{installer}\n", "direct_url.json": json.dumps(origin)}
    write(tmp_path / "batch_spooler-0.2.0.dist-info", files)
    code = "from spooler.model.extras import install_line; print(install_line('dask'))"
    line = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=tmp_path, env={"PYTHONPATH": REPOSITORY})
    tool = [sys.executable, "-m", "pip", "install"]
    if installer == "uv":
        tool = ["uv", "pip", "install", "--python", sys.executable]
    assert shlex.split(line.decode()) == tool + words
