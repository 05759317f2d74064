"""A Python from conda can serve a shared spool. These run under make test-conda."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.xdist_group("shared"),
    pytest.mark.skipif(not Path(sys.base_prefix, "conda-meta").is_dir(), reason="needs conda's Python"),
]


def refusal(python):
    check = "from spooler.client.admin import interpreter; interpreter.check()"
    return subprocess.run([python, "-c", check], capture_output=True, text=True, cwd="/").stderr


def test_files_that_roots_group_can_write_are_accepted(public_python):
    module = next(public_python.resolve().parent.parent.glob("lib/python3*/os.py"))
    module.chmod(module.stat().st_mode | stat.S_IWGRP)
    assert refusal(public_python) == ""


def test_c_library_that_a_user_owns_is_refused(public_python):
    library = (public_python.resolve().parent.parent / "lib/libsqlite3.so").resolve()
    try:
        os.chown(library, 61001, -1)
        assert f"uid 61001 owns {library}" in refusal(public_python)
    finally:
        os.chown(library, 0, -1)
