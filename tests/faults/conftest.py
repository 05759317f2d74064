import random
import shutil
import subprocess
from pathlib import Path

import pytest

from faults.promises import Promises
from faults.rig import Rig


@pytest.fixture
def is_soak(request):
    return request.config.getoption("soak")


@pytest.fixture
def chance(request):
    return random.Random(f"{request.config.getoption('seed')} {request.node.name}")


@pytest.fixture(scope="session")
def interposer(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler, for the library that injects faults")
    library = tmp_path_factory.mktemp("interposer") / "interposer.so"
    source = Path(__file__).with_name("interposer.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


@pytest.fixture
def root(tmp_path):
    return tmp_path / "spool"


@pytest.fixture
def rig(root, tmp_path):
    """Not started yet."""
    rig = Rig(root, tmp_path)
    yield rig
    rig.close()


@pytest.fixture
def promises(rig):
    return Promises(rig)
