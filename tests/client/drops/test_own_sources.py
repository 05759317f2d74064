import os
import shutil
import subprocess
import sys

import psutil
import pytest

import spooler
from harness import write

SUBMIT = """
import multiprocessing, sys, spooler, helper

def work():
    from plain.deep import inner
    from package import late
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return helper.version(), inner.VERSION, late.VERSION, pool.apply(helper.version), helper.data()

if __name__ == "__main__":
    spool = spooler.Spool(snapshot=eval(sys.argv[1]))
    for function in (work, helper.fail, helper.Thing):
        spool.submit(function)
"""
HELPER = """
import pathlib
class Thing: pass
class Trouble(Exception): pass
def version(): return 1
def data(): return pathlib.Path(__file__).with_name("data.txt").read_text()
def fail():
    raise Trouble("as first written")
"""


@pytest.fixture
def project(spool, tmp_path):
    spool.ask("pause", reason="")
    files = {"submit.py": SUBMIT, "helper.py": HELPER, "data.txt": "live", "unrelated": {"big.py": "#" * 50_000}}
    modules = {"plain": {"deep": {"inner.py": "VERSION = 1"}}, "package": {"__init__.py": "", "late.py": "VERSION = 1"}}
    return write(tmp_path / "project", files | modules)


def test_queued_jobs_keep_their_sources_through_edits_and_deletion(spool, project):
    spool.python(project / "submit.py", "'10K'", cwd="/")
    (project / "helper.py").write_text("raise SystemExit\n" * 20)
    (project / "package/late.py").write_text("VERSION = 2")
    shutil.rmtree(project / "plain")
    spool.ask("resume")
    assert spool.result(spool.final(1)) == (1, 1, 1, 1, "live")
    assert 'raise Trouble("as first written")' in spool.stderr(spool.final(2))
    code = "import spooler; s = spooler.Spool(); print(type(s.job(2).exception()), type(s.job(3).result()))"
    assert spool.python("-c", code).stdout == "<class 'helper.Trouble'> <class 'helper.Thing'>\n"
    code = "import spooler; s = spooler.Spool(); print(s.submit(repr, s.job(3)).result())"
    assert spool.python("-c", code).stdout.startswith("<helper.Thing object")
    assert spool.ctl("result", 3).stdout.startswith("<helper.Thing object")
    assert len({(spool.folder(job) / ".sources").stat().st_ino for job in (2, 3)}) == 1


def test_without_a_snapshot_modules_are_imported_in_place(spool, project):
    assert "more than 500B" in spool.python(project / "submit.py", "'500B'", code=1).stderr
    spool.python(project / "submit.py", "False")
    (project / "package/late.py").write_text("VERSION = 2")
    spool.ask("resume")
    assert spool.result(spool.final(1)) == (1, 1, 2, 1, "live")


def test_notebook_sees_each_edit_in_the_next_job_and_in_no_earlier_one(spool, project):
    cell = """
import pathlib, spooler
def look():
    import package.late
    return package.late.VERSION
for version in (1, 2):
    pathlib.Path("package/late.py").write_text(f"VERSION = {version}")
    spooler.Spool().options(cwd="/", preload="package.late").submit(look)
"""
    spool.python("-c", cell, cwd=project, env=spool.env | {"PYTHONPATH": str(project)})
    spool.ask("resume")
    assert [spool.result(spool.final(job)) for job in (1, 2)] == [1, 2]


def test_editable_install_with_a_finder_is_taken_before_it_is_imported(spool, project):
    finder = f"""
import importlib.machinery, sys
class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.machinery.PathFinder.find_spec(name, [{str(project)!r}]) if name == "package" else None
sys.meta_path.append(Finder)
"""
    (spool.scratch / "__editable___finder.py").write_text(finder)
    call = "lambda: importlib.import_module('package.late').VERSION"
    spool.python("-c", f"import __editable___finder, importlib, spooler; spooler.Spool().submit({call})")
    shutil.rmtree(project / "package")
    spool.ask("resume")
    assert spool.result(spool.final(1)) == 1


def test_current_can_be_imported_where_spooler_is_not_installed(executor, tmp_path):
    import spooler

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    job = executor.options(python=tmp_path / "bare").submit(lambda: (sys.prefix, spooler.current.dir))
    assert job.result() == (str(tmp_path / "bare"), job.dir)


def test_warm_launcher_gives_each_call_the_sources_of_its_own_submit(idle, tmp_path):
    idle.configure(cpus=1).start().ask("pause", reason="")
    script = tmp_path / "script.py"
    for version in (1, 2, 1):
        write(tmp_path / "helper.py", f"VERSION = {version}")
        write(script, f"import spooler\nspooler.Spool().submit(lambda: 1 / (__import__('helper').VERSION - {version}))")
        idle.python("-B", script)
    idle.ask("resume")
    for job, version in enumerate((1, 2, 1), 1):
        assert "ZeroDivisionError" in idle.final(job)["reason"]
        assert f"VERSION - {version}" in idle.stderr(job)


def torn(path):
    path.write_text("{")


def huge(path):
    path.touch()
    os.truncate(path, 100 << 20)


@pytest.mark.parametrize("spoil", [os.mkfifo, torn, huge])
def test_spoilt_sources_fail_their_own_job_and_not_its_launcher(idle, spoil):
    executor = spooler.Spool(idle.configure(cpus=1).start().root, snapshot=False)
    launcher = executor.submit(os.getppid).result()
    idle.ask("pause", reason="")
    sources = executor.submit(abs, -1).dir / ".sources"
    sources.unlink()
    spoil(sources)
    idle.ask("resume")
    assert idle.final(2)["reason"].startswith("cannot load its modules: ")
    assert executor.submit(os.getppid).result() == launcher
    assert psutil.Process(launcher).memory_info().rss < 50 << 20
