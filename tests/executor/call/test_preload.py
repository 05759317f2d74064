import os
import random
import shutil
import subprocess
import sys

import pytest

from harness import until, write


@pytest.fixture
def with_module(executor, tmp_path):
    def with_module(text):
        folder = write(
            tmp_path / "site-packages", {"heavy.py": f"open({str(tmp_path / 'imports')!r}, 'a').write('x')\n{text}"}
        )
        return executor.options(preload=["heavy"], env={"PYTHONPATH": folder}, cpus=2)

    return with_module


def test_import_is_paid_once_and_each_job_has_its_own_random_state(with_module, tmp_path):
    def draw():
        import numpy

        return numpy.random.rand(), random.random(), os.environ["OMP_NUM_THREADS"], os.getpid()

    executor = with_module("import numpy.random")
    draws = [executor.submit(draw).result() for _ in range(3)]
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [3, 3, 1, 3]
    assert (tmp_path / "imports").read_text() == "x"


def test_library_is_imported_with_the_jobs_own_threads_and_cards(spool, with_module):
    spool.configure(capacity="gpus = [5]").reload()
    executor = with_module("import os; SEEN = os.environ['OMP_NUM_THREADS'], os.environ['CUDA_VISIBLE_DEVICES']")
    jobs = [executor.options(cpus=n, gpus=n - 1).submit(lambda: sys.modules["heavy"].SEEN) for n in (1, 2)]
    assert [job.result() for job in jobs] == [("1", ""), ("2", "5")]


@pytest.mark.parametrize("what", ["a thread", "CUDA"])
def test_module_that_a_fork_would_break_is_imported_in_each_job(spool, with_module, tmp_path, what):
    start = "import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()"
    if what == "CUDA":
        source = b"int on; int cuInit() { return on = 1, 0; } int cuDeviceGetCount(int *n) { return on ? 0 : 3; }"
        command = [shutil.which("cc") or pytest.skip("needs a C compiler"), "-shared", "-fPIC", "-xc", "-"]
        subprocess.run([*command, "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "cuda.so"], input=source, check=True)
        start = f"import ctypes; ctypes.CDLL({str(tmp_path / 'cuda.so')!r}).cuInit(0)"
    job = with_module(f"import os; PID = os.getpid(); {start}").submit(lambda: os.getpid() == sys.modules["heavy"].PID)
    assert job.result() is True
    assert "heavy was imported for this call alone" in spool.stderr(job.id)


def test_module_that_is_missing_fails_the_job_by_name(executor):
    job = executor.options(preload="json, no_such_module").submit(abs, 1)
    assert isinstance(job.exception(), ModuleNotFoundError)
    assert job.status()["reason_code"] == "missing_module"


def test_job_can_be_killed_while_its_preload_hangs(spool, with_module, tmp_path):
    job = with_module("import time; time.sleep(999)").submit(abs, 1)
    until((tmp_path / "imports").exists)
    job.kill()
    assert spool.final(job.id)["state"] == "cancelled"
