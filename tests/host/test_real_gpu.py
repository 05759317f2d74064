"""On a real, idle card. These need only NVIDIA's driver."""

import ctypes
import subprocess
import sys

import pytest

from harness import until
from self_test_output import self_test

pytestmark = pytest.mark.xdist_group("the real card")

ALLOCATE = """
import ctypes, time
cuda = ctypes.CDLL("libcuda.so.1")
count, context, memory = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_ulonglong()
if cuda.cuInit(0) == 0:
    cuda.cuDeviceGetCount(ctypes.byref(count))
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0 and cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t({size})) == 0
print(count.value, flush=True)
time.sleep(600)
"""


@pytest.fixture
def spool(idle):
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        pytest.skip("needs an NVIDIA card")
    spool = idle.configure(cpus=8, capacity="gpus = [0]").start()
    if notices := spool.ask("notices")["lines"] or [spool.doctor()["gpu_mem"]] * ("NVML" in spool.doctor()["gpu_mem"]):
        pytest.skip(f"needs an idle NVIDIA card: {notices[0]}")
    return spool


def test_job_sees_the_cards_that_it_asked_for_and_no_more(spool):
    assert spool.pids(spool.drop("none.py", ALLOCATE.format(size=1 << 20))) == [0]
    assert spool.pids(spool.drop("one.py", "#SPOOL --gpus 1" + ALLOCATE.format(size=1 << 20))) == [1]


def test_outsider_holds_the_card(spool):
    with subprocess.Popen([sys.executable, "-c", ALLOCATE.format(size=1 << 20)], stdout=subprocess.PIPE) as outsider:
        try:
            until(lambda: spool.ask("notices")["lines"])
            assert (
                "GPU 0 is held by"
                in spool.when(spool.drop("a.sh", "#SPOOL --gpus 1\ntrue"), reason_code="gpus")["reason"]
            )
        finally:
            outsider.kill()
    assert spool.final(1)["state"] == "completed"


def test_job_that_overruns_its_share_is_stopped_and_the_other_is_not(spool):
    spool.pids(spool.drop("modest.py", "#SPOOL --gpu-mem 1500M --cpus 1" + ALLOCATE.format(size=1 << 20)))
    assert (
        spool.run("greedy.py", "#SPOOL --gpu-mem 1G --cpus 1" + ALLOCATE.format(size=2 << 30))["reason_code"]
        == "gpu_mem"
    )
    assert spool.status(1)["state"] == "running"


@pytest.mark.usefixtures("spool")
def test_self_test_passes_on_every_card(idle):
    idle.configure(cpus=8).reload()
    checks = self_test(idle)
    assert {"GPU 0", "no GPU", "gpu_mem"} <= set(checks.that("passed")), checks.details
