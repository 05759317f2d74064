"""Loading what a job wrote changes no class that the loading process already has."""

import textwrap

import pytest

from harness import write

MODEL = """
import spooler
from spooler import current

class Model:
    def width(self):
        return WIDTH

WIDTH = 1
spool = spooler.Spool()
"""


def printed(spool, source):
    return spool.python(write(spool.scratch / "script.py", MODEL + textwrap.dedent(source))).stdout


def test_sweeps_inputs_and_results_leave_the_class_alone(spool):
    source = """
        sweep = spool.sweep(lambda model: model, model=[Model()])
        ((inputs, value),), given = sweep.result(), sweep.tasks[0].inputs
        WIDTH = 2
        print(inputs["model"].width(), value.width(), given["model"].width(), type(value) is Model)
    """
    assert printed(spool, source) == "2 2 2 True\n"


def test_result_as_an_argument_does_not_override_the_class_that_was_submitted(spool):
    source = """
        first = spool.submit(Model)
        WIDTH = 2
        print(spool.submit(lambda old: (old.width(), Model().width()), first).result())
        print(spool.submit(lambda old, new: (old.width(), new.width()), first, Model()).result())
    """
    assert printed(spool, source) == "(2, 2)\n(2, 2)\n"


@pytest.mark.parametrize("call", ["train()", "spool.submit(train).result()"], ids=["outside", "job"])
def test_checkpoint_leaves_the_class_alone(spool, call):
    source = f"""
        def train():
            global WIDTH
            current.save_checkpoint((Model(), lambda: "only cloudpickle takes this"))
            model, _ = current.load_checkpoint()
            WIDTH = 2
            return model.width(), Model().width()

        print({call})
    """
    assert printed(spool, source) == "(2, 2)\n"


def test_process_that_lacks_the_class_loads_it_even_after_a_failed_try(spool):
    write(spool.scratch / "project", {"units.py": "def scaled(x): return 10 * x"})
    source = """
        import sys
        sys.path.insert(0, "project")
        from units import scaled

        Model.scaled = lambda self: scaled(self.width())
        spool.options(name="made").submit(Model).result()
    """
    printed(spool, source)
    fetch = "import gc, spooler; gc.disable(); print(spooler.Spool().job('made').result().scaled())"
    assert spool.python("-c", fetch).stdout == "10\n"


def test_result_with_functools_tools_loads_with_plain_pickle(spool):
    source = """
        import functools

        class Corpus:
            @functools.cached_property
            def size(self):
                return 6

            @functools.lru_cache
            def count(self):
                return 7

        spool.submit(Corpus).result()
    """
    printed(spool, source)
    assert b"spooler" not in (spool.folder(1) / "result").read_bytes().replace(bytes(spool.scratch), b"")
    assert (spool.result(1).size, spool.result(1).count()) == (6, 7)
