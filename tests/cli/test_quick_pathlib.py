import subprocess

import pytest

from harness import REPOSITORY, python_or_skip

CHECK = """
import sys
from spooler.cli.quick_pathlib import import_pathlib
import_pathlib()
from pathlib import Path
print("urllib.parse" in sys.modules, Path("/a b").as_uri())
import urllib.parse
print(urllib.parse.urlsplit("file:///c").path)
"""


@pytest.mark.parametrize("minor", [10, 11, 12, 13])
def test_pathlib_comes_without_urllib_and_both_still_work(minor):
    printed = subprocess.check_output([python_or_skip(minor), "-BS", "-c", CHECK], cwd=REPOSITORY, text=True)
    assert printed == "False file:///a%20b\n/c\n"
