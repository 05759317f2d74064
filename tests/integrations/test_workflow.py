"""spoolctl workflow."""

import pickle
import re
import shlex
import signal
import subprocess
import textwrap
from collections import deque

import pytest

from harness import REPOSITORY, until
from spooler.integrations.workflow.files import literal, writable
from spooler.model.errors import SpoolError

HEADER = "import os, sys, time\nfrom spooler import Spool\nspool = Spool()\n"


def flow(spool, source, name="flow.py"):
    (path := spool.scratch / name).parent.mkdir(exist_ok=True)
    path.write_text(HEADER + textwrap.dedent(source))
    return name


@pytest.fixture(params=["spool", "inline"])
def run(request, idle):
    """Runs a workflow under each scheduler."""
    is_inline = request.param == "inline"
    if not is_inline:
        idle.start()

    def run(*words, **how):
        return idle.ctl("workflow", "--scheduler", request.param, *words, **how)

    run.is_inline = is_inline
    yield run
    assert not is_inline or [path.name for path in idle.root.iterdir()] == ["spooler.toml"]


def test_manuals_examples_print_what_their_comments_say(spool):
    page = (REPOSITORY / "docs/guides/workflows.md").read_text()
    for name, source in re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (spool.scratch / name).write_text(source)
    for command, expected in re.findall(r"^spoolctl (.*)  # → (.*)", page, re.MULTILINE):
        done = spool.ctl(*shlex.split(command))
        assert (done.stdout, done.stderr) == (f"{expected}\n", "")
    assert pickle.loads((spool.scratch / "out.pickle").read_bytes()) == {"out": deque([-9])}
    assert [job["name"] for job in spool.jobs()] == ["train", "train", "min", "square", "negate"]


def test_function_gives_the_same_result_under_each_scheduler_without_wowp(idle, run):
    flow(idle, "def double(x): return 2 * x", "project/sibling.py")
    source = """
        import collections, dataclasses, sibling
        sys.modules["wowp"] = None
        Pair = collections.namedtuple("Pair", "a b")

        @dataclasses.dataclass
        class Box:
            x: "int"

        def box(x): return Box(sibling.double(x))
        def spoil(values): values.clear()

        def WORKFLOW(x, text):
            first, kept = spool.options(name="first").submit(box, x), [1]
            spool.submit(spoil, kept)
            return {
                "nested": [(first, Pair(spool.submit(lambda given: given["box"].x + 1, {"box": first}), kept))],
                "sweep": spool.options(after=first).sweep(pow, base=[2, 3], exp=2),
                "map": spool.map(abs, [-1, -2], chunksize=2),
                "set": {spool.submit(abs, -3)},
                "command": spool.options(command="printf $A", env={"A": text}).submit(),
                "named": spool.job("first").result() == Box(2 * x),
                "here": spool.submit(os.getpid).result() == os.getpid(),
            }

        if __name__ == "__main__":
            sys.exit("not this")
    """
    name, elsewhere = flow(idle, source, "project/flow.py"), {"SPOOL_DIR": str(idle.scratch / "other")}
    done = run(name, "-a", "x", "-2", "-a", "text", "1+1", "-o", "out", "--spool", idle.root, env=elsewhere)
    assert done.stdout == (
        "{'nested': [(Box(x=-4), Pair(a=-3, b=[1]))], 'sweep': [({'base': 2}, 4), ({'base': 3}, 9)], 'map': [1, 2], "
        f"'set': [3], 'command': '1+1', 'named': True, 'here': {run.is_inline}}}\n"
    )
    assert f"{pickle.loads((idle.scratch / 'out').read_bytes())}\n" == done.stdout
    assert not (idle.scratch / "other").exists()


def test_failed_step_is_named_with_its_log_and_the_output_stays_as_it_was(idle, run, gate):
    source = f"""
        def divide(x):
            print("dividing")
            return 1 / x

        def WORKFLOW():
            slow = spool.options(command={"true" if run.is_inline else gate.wait!r}).submit()
            return slow, spool.submit(abs, spool.submit(divide, 0))
    """
    (out := idle.scratch / "out").write_text("earlier")
    done = run(flow(idle, source), "-o", out, "--debug", code=1)
    assert re.search(r"step \S*2 \(divide\) failed: ZeroDivisionError", done.stderr)
    assert re.search(r"step \S*3 \(abs\) was cancelled", done.stderr)
    assert "Traceback" in done.stderr
    assert out.read_text() == "earlier"
    if run.is_inline:
        assert "return 1 / x" in done.stderr
    else:
        assert f"{idle.folder(2)}/stdout.log:\n  dividing\n" in done.stderr
        assert idle.status(1)["state"] == "cancelled"


def test_actors_loop_and_independent_ones_fire_side_by_side(idle, run):
    source = f"""
        from wowp import Workflow
        from wowp.actors import FuncActor, LoopWhile
        from wowp.actors.mapreduce import Map
        assert "mpi4py" not in sys.modules

        def meet(me):
            open(me, "w").close()
            while {not run.is_inline} and not (os.path.exists("left") and os.path.exists("right")):
                time.sleep(0.01)
            return me

        many, one = Map(FuncActor, args=(meet,)), FuncActor(lambda other: meet(other), outports="one")
        loop, step = LoopWhile(condition_func=lambda x: x < 2), FuncActor(lambda x: x + 1)
        step.inports["x"] += loop.outports["loop"]
        loop.inports["loop"] += step.outports["out"]
        WORKFLOW = Workflow()
        for port in (many.inports["me"], one.inports["other"], loop.inports["init"]):
            WORKFLOW.add_inport(port)
        for port in (many.outports["out"], one.outports["one"], loop.outports["exit"]):
            WORKFLOW.add_outport(port)
    """
    done = run(flow(idle, source), "-a", "me", "['left']", "-a", "other", "right", "-a", "init", "0", timeout=60)
    assert done.stdout == "{'out': deque([['left']]), 'one': deque(['right']), 'exit': deque([2])}\n"


def test_ctrl_c_cancels_all_of_the_runs_jobs_and_no_others(spool, executor, gate):
    executor.options(name="other", command=gate.wait).submit()
    source = f"""
        def WORKFLOW():
            spool.job("other")
            with Spool() as own:
                while True:
                    own.options(command={gate.wait!r}).submit()
    """
    with subprocess.Popen(
        [spool.spoolctl, "workflow", flow(spool, source)],
        env=spool.env,
        cwd=spool.scratch,
    ) as process:
        try:
            until(lambda: len(spool.jobs()) > 4)
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert {job["state"] for job in spool.jobs() if job["id"] != 1} == {"cancelled"}
    assert spool.status(1)["state"] == "running"


def test_detached_run_leaves_the_only_cpu_to_its_steps_and_takes_them_along_when_killed(idle, gate):
    spool = idle.configure(cpus=1).start()
    name = flow(spool, "def WORKFLOW(line): return [spool.options(command=line).submit() for _ in range(2)]")
    assert spool.ctl("workflow", name, "--detach", "-a", "line", gate.wait).stdout == "1\n"
    until(lambda: [job["state"] for job in spool.jobs()] == ["running", "running", "queued"])
    spool.kill(1)
    assert (spool.final(1)["name"], spool.status(1)["request"]["cpus"]) == (name, 0)
    assert [job["state"] for job in spool.jobs()] == ["cancelled"] * 3


@pytest.mark.parametrize(
    ("source", "words", "message"),
    [
        ("open('ran', 'w')", ["-o", "no/out"], "cannot write no/out: No such file"),
        ("def WORKFLOW(rate): pass", ["-a", "rat", "1"], "WORKFLOW(rate): got an unexpected keyword argument 'rat'"),
        ("def WORKFLOW(): {}['x']", [], "flow.py, line 4: KeyError: 'x'; --debug shows the traceback"),
    ],
)
def test_mistake_is_told_in_one_line(idle, source, words, message):
    (line,) = idle.ctl("workflow", flow(idle, source), *words, code=1).stderr.splitlines()
    assert message in line
    assert not (idle.scratch / "ran").exists()


def test_output_that_is_not_a_regular_file_is_refused(tmp_path):
    with pytest.raises(SpoolError, match="not a regular file"):
        writable(tmp_path)


def test_value_is_a_literal_or_else_text():
    assert list(map(literal, ["1e-3", "[1, 'a']", "None", "'7'"])) == [0.001, [1, "a"], None, "7"]
    texts = ["", "a b", "007", "2*3", "print(1)", "{[]: 1}", "(" * 500]
    assert list(map(literal, texts)) == texts
