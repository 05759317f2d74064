import tempfile
from pathlib import Path

import pytest

from system import image
from system.guest import Guest


def pytest_collection_modifyitems(items):
    for item in items:
        if "guest" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(1800))


@pytest.fixture(scope="session")
def guest(tmp_path_factory):
    """One for all tests, so each undoes what would mislead the next."""
    if lacking := image.lacks():
        pytest.exit(lacking, returncode=1)
    with tempfile.TemporaryDirectory(prefix="spooler-disks-") as folder:
        guest = Guest(image.fresh_disks(Path(folder)), tmp_path_factory.mktemp("guest") / "console.log")
        try:
            guest.boot()
            yield guest
        finally:
            guest.power_off()


@pytest.fixture(autouse=True)
def nothing_is_left_running(guest):
    """Replaces the fixture of this name that would kill QEMU. A test that failed with the power off spoils no other."""
    if not guest.is_on:
        guest.boot()
