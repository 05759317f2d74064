"""Any Python in a job can import ``spooler.current`` with nothing installed, and keeps all that it has of its own."""

import os
import subprocess
import sys

import pytest

from harness import SPOOLCTL, python_or_skip, write
from spooler.executor.paths import PYTHONPATH_FOLDER

IMPORTS = ["import spooler.current", "from spooler import current", "import spooler; spooler.current"]
RESUMING = """
import importlib.util, os, sys
from spooler import current

print([name for name in ("cloudpickle", "psutil", "typer") if importlib.util.find_spec(name)])
if saved := current.load_checkpoint():
    sys.exit(print(saved["double"](saved["step"])))
current.log_metrics(loss=0.5)
current.logger().info("saving")
current.save_checkpoint({"step": 1})
current.save_checkpoint({"step": 21, "double": lambda number: 2 * number})
sys.exit(int(not current.stopping))
"""


def bare_venv(folder, base=sys.executable):
    subprocess.run([base, "-m", "venv", "--without-pip", folder], check=True, umask=0o022)
    return folder / "bin/python"


def packages_of(python):
    return next(python.parent.parent.glob("lib/*/site-packages"))


@pytest.fixture
def bare(tmp_path):
    return bare_venv(tmp_path / "bare")


def printed(spool, *words, **run):
    job = spool.final(spool.submit(*words, **run))
    assert job["state"] == "completed", spool.stderr(job)
    return spool.stdout(job)


@pytest.mark.parametrize("minor", [9, 10, 11, 13])
def test_script_resumes_from_its_checkpoint_under_a_python_that_has_nothing(idle, minor):
    python = bare_venv(idle.scratch / "bare", python_or_skip(minor))
    spool = idle.configure(top="retry_backoff = 0").start()
    job = spool.run("fit.py", f"#SPOOL --python {python} --retries 1\n{RESUMING}")
    assert (job["state"], spool.stdout(job)) == ("completed", "[]\n42\n"), spool.stderr(job)
    line = " && ".join(f"{python} -c '{statement}'" for statement in IMPORTS)
    assert spool.run("each.sh", line)["state"] == "completed"


@pytest.mark.xdist_group("shared")
def test_users_of_a_shared_spool_have_it_too(shared):
    python = bare_venv(shared.scratch / "bare", os.path.realpath(shared.python))
    alice = shared.configure(top="retry_backoff = 0").start().user("alice")
    write(alice.home / "fit.py", RESUMING)
    assert printed(alice, "--retries", "1", "--", python, "fit.py") == "[]\n42\n"


def test_function_has_it_and_so_do_the_pythons_that_it_starts(spool, bare):
    def call():
        import multiprocessing

        from spooler import current

        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(current.save_checkpoint, ["from a worker"])
        code = "from spooler import current; print(current.load_checkpoint())"
        return subprocess.check_output([sys.executable, "-c", code], text=True)

    assert spool.result(spool.call(call, options=f'python = "{bare}"')) == "from a worker\n"


FINDER = """
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {!r}) if name == "spooler" else None
sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("how", ["package", "module", "editable"])
def test_users_own_spooler_is_not_hidden(spool, bare, how):
    source, packages = "__version__ = 'theirs'", packages_of(bare)
    if how == "package":
        write(packages / "spooler", {"__init__.py": "from spooler.part import __version__", "part.py": source})
    elif how == "module":
        write(packages / "spooler.py", source)
    else:
        write(packages / "editable.py", FINDER.format(str(write(spool.scratch / "elsewhere.py", source))))
        write(packages / "editable.pth", "import editable")
    code = "import spooler; print(spooler.__version__, hasattr(spooler, 'current'))"
    assert printed(spool, "--", bare, "-c", code) == "theirs False\n"
    call = spool.call(lambda: __import__("spooler").__version__, options=f'python = "{bare}"')
    assert spool.result(call) == "theirs"


def test_users_own_spooler_can_be_run_as_a_module(spool, bare):
    main = "import sys; print(__name__, sys.argv[1:]); sys.exit(3)"
    write(packages_of(bare) / "spooler", {"__init__.py": "", "__main__.py": main})
    job = spool.final(spool.submit("--", bare, "-m", "spooler", "list"))
    assert (job["exit_code"], spool.stdout(job)) == (3, "__main__ ['list']\n")


def test_it_can_be_imported_in_a_directory_that_is_gone(spool, bare):
    line = f"mkdir gone && cd gone && rmdir ../gone && {bare} -c 'import spooler.current; print(1)'"
    assert printed(spool, "--command", line) == "1\n"


def test_error_in_users_own_spooler_is_not_hidden(spool, bare):
    write(packages_of(bare) / "spooler.py", "import not_installed")
    job = spool.final(spool.submit("--", bare, "-c", "import spooler"))
    assert "No module named 'not_installed'" in job["reason"]


def test_folder_that_is_merely_called_spooler_keeps_its_modules(spool, bare):
    project = write(spool.scratch / "project", {"spooler": {"printer.py": "X = 1"}})
    code = "from spooler import current, printer; print(printer.X, current.load_checkpoint())"
    assert printed(spool, "--", bare, "-c", code, cwd=project) == "1 None\n"


def test_users_pythonpath_and_sitecustomize_still_work(spool, bare):
    own = write(
        spool.scratch / "own", {"sitecustomize.py": "import sys; sys.mark = 'customised'", "helper.py": "X = 1"}
    )
    code = "import helper, os, sys, spooler.current; print(sys.mark, helper.X, os.environ['PYTHONPATH'])"
    expected = f"customised 1 {own}:{PYTHONPATH_FOLDER}\n"
    assert printed(spool, "--", bare, "-c", code, env={"PYTHONPATH": str(own)}) == expected
    assert printed(spool, "--env", f"PYTHONPATH={own}", "--", bare, "-c", code) == expected
    assert {*os.listdir(PYTHONPATH_FOLDER)} <= {"spooler.py", "__pycache__"}


FINDS = "from importlib.util import find_spec; print(*filter(find_spec, ['in_project', 'in_src', 'spooler']))"


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("export PYTHONPATH=$PYTHONPATH:src", "in_project in_src spooler"),
        ('export PYTHONPATH="src:${PYTHONPATH}"', "in_project in_src spooler"),
        ('export PYTHONPATH="${PYTHONPATH:-}":src', "in_project in_src spooler"),
        ("export PYTHONPATH=src${PYTHONPATH:+:$PYTHONPATH}", "in_src spooler"),
        ("export PYTHONPATH=${PYTHONPATH:+${PYTHONPATH}:}src", "in_src spooler"),
        ("# export PYTHONPATH=$PYTHONPATH:src", "spooler"),
        ('echo "PYTHONPATH:$PYTHONPATH" >&2', "spooler"),
        ("export PYTHONPATH=${PYTHONPATH:-src}", "in_src"),
        ('if [ -z "$PYTHONPATH" ]; then export PYTHONPATH=src; fi', "in_src"),
    ],
)
def test_shell_code_that_builds_on_an_unset_pythonpath_finds_what_it_does_at_a_prompt(spool, bare, line, found):
    code = f"{line}\n{bare} tools/finds.py\n"
    files = {"in_project.py": "", "src": {"in_src.py": ""}, "tools": {"finds.py": FINDS}, "run.sh": code}
    project = write(spool.scratch / "project", files)
    spool.env.pop("PYTHONPATH", None)
    at_prompt = subprocess.check_output(["bash", "run.sh"], cwd=project, env=spool.env, text=True)
    assert at_prompt.split() == found.removesuffix("spooler").split()
    for words in (["run.sh"], ["--", "bash", "run.sh"], ["--command", code]):
        job = spool.final(spool.submit(*words, cwd=project))
        assert (spool.stdout(job), job["notes"]) == (f"{found}\n", [])
    job = spool.run("dropped.sh", f"cd {project}\n{code}")
    assert (spool.stdout(job), job["notes"]) == (f"{found}\n", [])


def test_shell_code_that_builds_on_the_users_pythonpath_gets_nothing_more(spool):
    for line in ("echo ${PYTHONPATH:-src}", "PYTHONPATH=$PYTHONPATH:; echo ${PYTHONPATH%:}"):
        assert printed(spool, "--command", line, env={"PYTHONPATH": "/own"}) == f"/own:{PYTHONPATH_FOLDER}\n"


def test_job_submitted_from_a_job_has_only_the_folder_of_the_installation_that_runs_it(spool):
    inner = f"{SPOOLCTL} submit --name inner -- printenv PYTHONPATH"
    printed(spool, "--command", inner, env={"PYTHONPATH": "/own:/earlier/spooler/executor/pythonpath"})
    assert spool.stdout(spool.final("inner")) == f"/own:{PYTHONPATH_FOLDER}\n"


@pytest.mark.parametrize("minor", [9, 11])
def test_client_says_what_it_needs(spool, minor):
    python = bare_venv(spool.scratch / "bare", python_or_skip(minor))
    for code in ("import spooler; spooler.Spool()", "from spooler import Spool"):
        job = spool.final(spool.submit("--", python, "-c", code))
        assert f"ImportError: spooler.Spool needs Spooler to be installed for {python}" in spool.stderr(job)


def test_python_that_is_too_old_says_so(spool):
    job = spool.final(spool.submit("--", python_or_skip(8), "-c", "import spooler.current"))
    assert "spooler.current needs Python 3.9 or newer, and this is 3.8" in job["reason"]


def test_threads_may_import_it_at_once(spool, bare):
    code = """
import threading
start, found = threading.Barrier(8), []
def use():
    start.wait()
    import spooler
    found.append(spooler.current.dir)
threads = [threading.Thread(target=use) for _ in range(8)]
for act in threading.Thread.start, threading.Thread.join:
    list(map(act, threads))
print(len(found))
"""
    assert printed(spool, "--", bare, "-c", code) == "8\n"
