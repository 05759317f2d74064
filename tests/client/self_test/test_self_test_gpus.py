"""The self-test's checks of GPUs, with stand-ins for both of NVIDIA's libraries."""

import shutil
import subprocess

import pytest

from harness import REPOSITORY, needs_cgroups, write
from lab import public_folder
from nvml import Driver, G
from self_test_output import self_test

# Limits that are too large to be tried keep these tests short.
SETTINGS = {"cpus": 8, "limits": 'processes = 100000\noutput = "2G"'}
CHECKS = ("GPU 0", "GPU 1", "2 GPUs", "no GPU", "other GPUs", "gpu_mem")
UUIDS = [f"GPU-{card + 1:08x}-0000-0000-0000-000000000000" for card in range(3)]


@pytest.fixture(scope="session")
def libraries(nvml_library):
    with public_folder() as folder:
        shutil.copy(nvml_library / "libnvidia-ml.so.1", folder)
        source = REPOSITORY / "tests/cuda_stand_in.c"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source], check=True, umask=0o022)
        yield folder


@pytest.fixture
def cards(driver, idle, libraries):
    idle.configure(**SETTINGS).env["LD_LIBRARY_PATH"] = str(libraries)
    return driver


def outcomes(checks):
    return [checks.outcomes[subject] for subject in CHECKS]


def test_each_job_sees_its_own_cards_and_only_the_overrun_is_stopped(cards, limited):
    checks = self_test(limited.configure(**SETTINGS).start())
    assert outcomes(checks) == ["passed"] * 4 + ["not tried", "passed"], checks.details
    assert checks.details["GPU 1"] == f"a job that was given it saw only {UUIDS[1]}"
    assert checks.details["2 GPUs"] == f"a job that was given GPUs 0 and 1 saw only {UUIDS[0]}, {UUIDS[1]}"
    assert checks.details["other GPUs"] == "as doctor says, a job can override CUDA_VISIBLE_DEVICES here"
    assert "was stopped (used 1.6G of a GPU's memory, and had booked 1G)" in checks.details["gpu_mem"]


@pytest.mark.parametrize(
    ("fault", "failed", "subject", "detail"),
    [
        ("other-order", ["GPU 0", "GPU 1"], "GPU 0", f"a job that was given {UUIDS[0]} saw {UUIDS[1]}"),
        ("all-visible", ["GPU 0", "GPU 1", "no GPU"], "no GPU", f"given no GPU saw {UUIDS[1]}, {UUIDS[0]}"),
        ("mismatch", ["GPU 0", "GPU 1", "2 GPUs", "gpu_mem"], "GPU 0", "cuInit gave CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ("unlisted", ["gpu_mem"], "gpu_mem", "a job that booked 1G and allocated 1.1G was not stopped"),
        ("huge-context", ["gpu_mem"], "gpu_mem", "a job that allocated only 16M was stopped"),
    ],
    ids=["other order", "all visible", "mismatch", "unlisted", "huge context"],
)
def test_fault_of_the_driver_fails(cards, idle, fault, failed, subject, detail):
    checks = self_test(idle.start(), code=1, env={"CUDA_STAND_IN": fault})
    assert checks.that("failed")[: len(failed)] == failed, checks.details
    assert detail in checks.details[subject]
    assert (checks.outcomes["no GPU"] == "not tried") == (fault == "mismatch")


def test_card_without_free_memory_is_no_failure(cards, idle):
    checks = self_test(idle.start(), env={"CUDA_STAND_IN": "full"})
    assert checks.details["gpu_mem"].startswith("the card has too little free memory")


def test_without_the_cuda_library_no_card_is_tried(driver, idle):
    if subprocess.run("/sbin/ldconfig -p | grep -q libcuda.so.1", shell=True).returncode == 0:
        pytest.skip("needs a machine without NVIDIA's driver")
    checks = self_test(idle.configure(**SETTINGS).start())
    assert set(outcomes(checks)) == {"not tried"}
    assert checks.details["GPU 0"].startswith("a job cannot load the CUDA driver")


def test_without_nvml_a_listed_card_has_no_uuid_to_compare(cards, idle):
    cards.set(error=9)
    checks = self_test(idle.configure(**SETTINGS, capacity="gpus = [0]").start())
    assert checks.outcomes["GPU 0"] == "not tried"
    assert checks.details["GPU 0"] == f"a job saw {UUIDS[0]}, but without NVML the daemon has no UUID to compare"


def test_cards_that_are_taken_or_paused_are_left_alone(cards, idle):
    cards.set(cards=[(16 * G, 0, 0)] * 3)
    spool = idle.start()
    spool.when(spool.submit("--gpus", 1, "--cpus", 8, "--", "sleep", 600), state="running")
    spool.ctl("pause", "--gpu", 1, "--reason", "its fan")
    checks = self_test(spool)
    assert [checks.details[f"GPU {card}"] for card in range(3)] == [
        "job 1 has it",
        "GPU 1 is paused: its fan",
        f"a job that was given it saw only {UUIDS[2]}",
    ]
    assert outcomes(checks)[2:] == ["not tried", "passed", "not tried", "passed"]


def test_no_overrun_is_made_where_it_would_take_what_another_job_booked(cards, idle):
    spool = idle.start()
    spool.when(spool.submit("--gpu-mem", "14.5G", "--cpus", 1, "--", "sleep", 600), state="running")
    assert self_test(spool).details["gpu_mem"] == "an overrun on GPU 0 could take memory that another job has booked"


def test_users_cap_on_cards_is_respected(cards, idle):
    checks = self_test(idle.configure(**SETTINGS, rest="[users]\ngpus = 1").start())
    assert outcomes(checks) == ["passed", "not tried", "not tried", "passed", "not tried", "passed"]
    assert checks.details["GPU 1"] == "this user may have 1 GPU at a time"


def user_with_cards(shared, libraries):
    driver = Driver(shared.scratch / "driver")
    driver.path.chmod(0o666)
    variables = {"LD_LIBRARY_PATH": str(libraries), "NVML_STAND_IN": str(driver.path)}
    shared.env |= variables
    alice = shared.configure(**SETTINGS).start().user("alice")
    alice.env |= variables
    return alice


@needs_cgroups
def test_device_rule_leaves_nothing_to_gain_by_unsetting_the_variable(shared, libraries):
    dev = write(shared.scratch / "dev", {})
    nodes = {"null": 3, "nvidia0": 5, "nvidia1": 7}  # zero and full stand in for the cards
    made = "".join(f"mknod -m 666 {dev}/{name} c 1 {minor}; " for name, minor in nodes.items())
    shared.mounts = f"mount -t tmpfs tmpfs {dev}; {made} mount --bind {dev} /dev"
    checks = self_test(user_with_cards(shared, libraries))
    assert set(outcomes(checks)) == {"passed"}, checks.details
    assert checks.details["other GPUs"] == "4 jobs unset CUDA_VISIBLE_DEVICES, and none gained a card"


@needs_cgroups
def test_device_rule_that_denies_nothing_fails(shared, libraries):
    """The cards have no nodes in /dev, so there is nothing to deny."""
    dev = write(shared.scratch / "dev", {})
    shared.mounts = f"mount -t tmpfs tmpfs {dev}; mknod -m 666 {dev}/null c 1 3; mount --bind {dev} /dev"
    checks = self_test(user_with_cards(shared, libraries), code=1)
    assert checks.details["other GPUs"] == f"a job with 1 GPU unset CUDA_VISIBLE_DEVICES, and then saw {UUIDS[1]}"
    assert checks.outcomes["other GPUs"] == "failed"
