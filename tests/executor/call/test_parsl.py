"""Bundles that Parsl writes, and results that Parsl reads."""

import os
import pickle
import subprocess
import sys

import pytest
from parsl.app.errors import RemoteExceptionWrapper, wrap_error
from parsl.data_provider.files import File
from parsl.serialize import deserialize, serialize


def run(spool, function, *args, paths=None, options="", **kwargs):
    files = {"function": function, "argument": {"args": args, "kwargs": kwargs}, "map": paths or {}}
    status = spool.run("call", {name: serialize(value) for name, value in files.items()} | {"job.toml": options})
    return status, deserialize((spool.folder(status) / "result").read_bytes())


def defined(source):
    """A function that dill pickles by value, as it does a script's."""
    names = {"__name__": "__main__"}
    exec(source, names)
    return names["f"]


def test_value_answers_in_parsls_dialect(spool):
    status, value = run(spool, defined("def f(a, b): return {'sum': a + b}"), 1, b=2)
    assert (status["state"], value) == ("completed", {"sum": 3})
    assert spool.ctl("result", 1).stdout == "{'sum': 3}\n"


@pytest.mark.parametrize("as_an_app", [False, True])
def test_exception_comes_in_parsls_wrapper(spool, as_an_app):
    function = defined("def f():\n try: 1 / 0\n except Exception as error: raise KeyError('lost') from error")
    status, wrapper = run(spool, wrap_error(function) if as_an_app else function)
    assert (status["state"], status["reason"], type(wrapper)) == ("failed", "KeyError: 'lost'", RemoteExceptionWrapper)
    with pytest.raises(KeyError) as caught:
        wrapper.reraise()
    assert caught.traceback[-1].name == "f"
    assert type(caught.value.__cause__) is ZeroDivisionError


def test_exception_is_wrapped_even_by_an_interpreter_without_parsl(spool):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", spool.scratch / "venv"], check=True)
    _, wrapper = run(spool, os.stat, "/no/where", options=f'python = "{spool.scratch}/venv"')
    with pytest.raises(FileNotFoundError):
        wrapper.reraise()


def test_map_sets_the_local_path_of_files(spool):
    function = defined(
        "def f(a, b, inputs, outputs, stdout): return [x.local_path for x in [a, b, *inputs, *outputs]], stdout"
    )
    twice = File("a")
    files = {"b": File("b"), "inputs": [twice, File("http://localhost/a")], "outputs": [File("c")], "stdout": "log"}
    _, value = run(spool, function, twice, paths={"a": "b", "b": "/b", "c": "/c", "log": "/log"}, **files)
    assert value == (["b", "/b", "b", None, "/c"], ("/log", "a+"))


def test_each_file_has_its_own_dialect_and_the_function_decides_the_results(spool):
    status = spool.run("call", {"function": pickle.dumps(abs), "argument": serialize({"args": [-1], "kwargs": {}})})
    assert spool.result(status) == 1
