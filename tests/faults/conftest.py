import contextlib
import random
import shutil
import subprocess
from pathlib import Path

import pytest

import lab
from faults.promises import Promises
from faults.rig import Rig, SharedRig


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
def kind():
    return "personal"


@pytest.fixture
def rig(kind, root, tmp_path, request):
    """Not started yet."""
    with contextlib.ExitStack() as cleanup:
        if kind == "personal":
            rig = Rig(root, tmp_path)
        else:
            python = request.getfixturevalue("public_python")
            folder = cleanup.enter_context(lab.public_folder())
            if root.parent != tmp_path:  # the test has put the spool on a disk of its own
                root.mkdir()
                cleanup.enter_context(mounted(folder / "spool", "--bind", root))
            rig = SharedRig(folder, python)
            cleanup.enter_context(mounted(rig.space, "-t", "tmpfs", "-o", "size=2m,nr_inodes=500,mode=755", "tmpfs"))
        yield rig
        if rig.full_user:
            rig.filler.remove()
        rig.close()


@contextlib.contextmanager
def mounted(folder, *source):
    folder.mkdir(exist_ok=True)
    subprocess.run(["mount", *source, folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def promises(rig):
    return Promises(rig)
