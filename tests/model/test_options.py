"""One vocabulary: job.toml, flags and script headers."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import write
from spooler.model.errors import SpoolError
from spooler.model.flags import parse_flags
from spooler.model.options import OPTIONS, Options, parse_options
from spooler.model.script import read_script


def script(tmp_path, text, name="job.sh"):
    return read_script(write(tmp_path / name, text))


def test_three_spellings_give_the_same_options(tmp_path):
    expected = Options(name="run #1", env={"A": "1", "B": "x=y#z"}, cpus=2, grace=60)
    assert parse_options({"Name": "run #1", "env": {"A": 1, "B": "x=y#z"}, "CPUS": "2", "grace": "1m"}) == expected
    flags = ["--name", "run #1", "--env", "A=1", "--env=B=x=y#z", "--cpus=2", "--grace", "60"]
    assert parse_flags([*flags, "--", "--cpus"]) == (expected, ["--", "--cpus"])
    header = "#!/bin/sh\n\n# spool the data\n#SPOOL --name 'run #1' # it's a comment\n# SPOOL --env A=1 --env B=x=y#z\n"
    assert script(tmp_path, header + "#spool --cpus 2 --grace 1m\ntrue").options == expected


def test_options_after_the_first_code_are_noted_and_not_read(tmp_path):
    read = script(tmp_path, "true\n#SPOOL --cpus 2")
    assert (read.options, read.notes) == (
        Options(),
        ("line 2 has no effect: options must come before the first line of code",),
    )


def test_sbatch_lines_have_slurms_meanings(tmp_path):
    read = script(tmp_path, "#SBATCH -J fit -c2 --ntasks=3\n#SBATCH -o %x-%j.out --partition gpu --requeue -N 1\ntrue")
    assert read.options == Options(name="fit", cpus=6, output="fit-{id}.out")
    assert read.notes == ("#SBATCH --partition has no effect here", "#SBATCH --requeue has no effect here")
    assert script(tmp_path, "#SPOOL --cpus 1\n#SBATCH -c 8\ntrue").options.cpus == 1


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--mem 8 --time 90", Options(mem=8 << 20, time=5400)),
        ("--mem=0 -t unlimited", Options()),
        ("-c 4 --mem-per-cpu=2G -t 1-12", Options(cpus=4, mem=8 << 30, time=129600)),
        ("--gres=gpu:a100:2 --cpus-per-gpu 3 -t 1:30", Options(gpus=2, cpus=6, time=90)),
        ("--gres gpu -t 1:30:00", Options(gpus=1, time=5400)),
        ("-G 2 -d afterok:3:4,afterany:5", Options(gpus=2, after=("3", "4"), after_any=("5",))),
    ],
)
def test_sbatch_resources(tmp_path, flags, options):
    assert script(tmp_path, f"#SBATCH {flags}\ntrue").options == options


def test_resources_and_order_as_flags(tmp_path):
    header = "#SPOOL --mem '1.5 GB' --gpu-mem 8g --time 1h30m --priority -5 --after 1,2\n#SPOOL --after a,b\ntrue"
    expected = Options(mem=1536 << 20, gpu_mem=8 << 30, time=5400, priority=-5, after=("1", "2", "a,b"))
    assert script(tmp_path, header).options == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("#SPOOL --mem 8", 'mem = "8" has no unit; write 8G or 512M'),
        ("#SPOOL --time 90", 'time = "90" has no unit; write 90s or 90m'),
        ("#SPOOL --time 0s", "leaves no time"),
        ("#SBATCH -d singleton", "only afterok"),
        ("#SPOOL cpus 2", 'job.sh, line 1: "cpus" is not an option'),
        ("#SPOOL --cpus", "--cpus needs a value"),
        ("#SPOOL --name 'open", "No closing quotation"),
        ("#SPOOL --env A", "env needs NAME=VALUE"),
        ("#SPOOL --array 3-1", "has no task"),
        ("#SPOOL --files ../x", "outside the drop"),
        ("#SBATCH --nodes=4", "asks for 4 machines"),
        ("#SBATCH -c many", '--cpus-per-task "many" is not a whole number'),
    ],
)
def test_bad_header_names_the_cause(tmp_path, line, message):
    with pytest.raises(SpoolError, match=message):
        script(tmp_path, f"{line}\ntrue")


@pytest.mark.parametrize(
    ("name", "text", "interpreter"),
    [
        ("a.sh", "true", ("bash",)),
        ("a.PY", "pass", ()),
        ("a", "#!/usr/bin/env python3", ()),
        ("a.py", "#!/opt/python -u -B", ("/opt/python", "-u -B")),
    ],
)
def test_interpreter(tmp_path, name, text, interpreter):
    assert script(tmp_path, text, name).interpreter == interpreter


def test_bad_environment_is_not_printed():
    with pytest.raises(SpoolError) as caught:
        parse_options({"env": {"TOKEN": "hunter2", "RATE": 0.5}})
    assert "hunter2" not in str(caught.value)


values = st.recursive(
    st.text() | st.integers() | st.floats() | st.booleans() | st.dates(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@given(st.sampled_from(list(OPTIONS)), values)
def test_any_value_is_refused_or_survives_the_ledger(key, value):
    with contextlib.suppress(SpoolError):
        options = parse_options({key: value})
        try:
            again = parse_options(options.spelled())
        except SpoolError as error:
            pytest.fail(str(error))
        assert again == options
