import contextlib
import ctypes
import os
import signal
import subprocess

import psutil
import pytest
from hypothesis import settings

import lab
import receivers
import spooler
from harness import Gate, Spool, is_alive, skip_without_cgroups, until
from nvml import Driver, build_library

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

collect_ignore = ["old_client", "system", "web"]  # they run when named: make test-old-client, test-system, test-web

PR_SET_CHILD_SUBREAPER = 36


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run the fault tests at their full size")
    parser.addoption("--seed", default="1", help="of the fault tests' random choices")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("soak"):
        items[:] = [item for item in items if not item.get_closest_marker("soak")]


def pytest_configure():
    """Keeps the developer's defaults.toml, and what a shell ignores for its background, from all that a test starts."""
    os.environ["XDG_CONFIG_HOME"] = "/nonexistent"
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    """Whatever a test starts stays a descendant of this process, however it detaches."""
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    umask = os.umask(0o022)
    yield
    os.umask(umask)

    def left():
        return [child for child in psutil.Process().children(recursive=True) if is_alive(child.pid)]

    with contextlib.suppress(AssertionError):
        until(lambda: not left(), timeout=15)
    names = []
    for child in left():
        with contextlib.suppress(psutil.NoSuchProcess):
            names.append(child.cmdline())
            child.kill()
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    assert not names


@pytest.fixture
def idle(tmp_path):
    """A spool whose daemon has not been started."""
    spool = Spool(tmp_path / "spool", tmp_path).configure()
    yield spool
    spool.close()


@pytest.fixture
def spool(idle):
    return idle.start()


@pytest.fixture
def cgroups_here():
    skip_without_cgroups()


@pytest.fixture(params=["cgroups", "polling"])
def limited(request, idle):
    """A spool, not yet started, under each means of enforcement: this machine's cgroups, and the fallback."""
    idle.uses_cgroups = request.param == "cgroups"
    if idle.uses_cgroups:
        skip_without_cgroups()
    return idle.configure()


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


@pytest.fixture
def hook():
    with receivers.webhook() as server:
        yield server


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=8m,mode=755", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("needs root, to mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def driver(nvml_library, idle):
    """Gives the spool, which has not been started, two stand-in cards."""
    driver = Driver(idle.scratch / "driver")
    idle.env |= {"LD_LIBRARY_PATH": str(nvml_library), "NVML_STAND_IN": str(driver.path)}
    idle.configure(cpus=8)
    return driver


@pytest.fixture(scope="session")
def public_python():
    with lab.public_python() as python:
        yield python


@pytest.fixture
def shared(public_python):
    """A shared spool whose daemon has not been started."""
    with lab.shared_spool(public_python) as spool:
        yield spool


@pytest.fixture
def executor(spool):
    """Functions for it are defined inside their tests, so that they are pickled by value."""
    return spooler.Spool(spool.root, snapshot=False)
