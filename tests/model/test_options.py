"""One vocabulary: job.toml, flags and script headers."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import write
from spooler.model.errors import SpoolError
from spooler.model.flags import parse_flags
from spooler.model.options import OPTIONS, Options, parse_options
from spooler.model.script import MAX_HEADER, is_script, read_script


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


def test_size_or_time_in_a_header_may_hold_a_space(tmp_path):
    read = script(tmp_path, "#SPOOL --mem 8 GB --time=1h 30m --name a\ntrue")
    assert read.options == Options(mem=8 << 30, time=5400, name="a")


def test_comments_that_only_look_like_options_are_not_read(tmp_path):
    lines = ("# spool-related", "#SPOOL_DIR is set", "# SBATCH -c 2", "##SBATCH -c 2", "#sbatch -c 2 job.sh", "true")
    assert script(tmp_path, "\n".join(lines))[:5] == (("bash",), Options(), (), False, False)


def test_option_that_the_headers_limit_cuts_is_noted_and_not_read_in_part(tmp_path):
    read = script(tmp_path, "#" * (MAX_HEADER - len("\n#SPOOL --cpus 1")) + "\n#SPOOL --cpus 16\ntrue")
    assert (read.options, read.notes) == (Options(), ("options after the first 64K of a script have no effect",))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\r\n#!/bin/sh", True),
        ("# mine\n#SBATCH -c 2\ntrue", True),
        ("# title\n#!x", False),
        ("a\n#SPOOL --cpus 2", False),
    ],
)
def test_file_of_any_name_is_a_script_by_its_leading_comments(tmp_path, text, expected):
    assert is_script(write(tmp_path / "job.slurm", text)) == expected


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("comand", "command"),
        ("cmd", "command"),
        ("Memory", "mem"),
        ("cores", "cpus"),
        ("GPU", "gpus"),
        ("walltime", "time"),
    ],
)
def test_misspelt_option_gets_the_right_one(written, meant):
    with pytest.raises(SpoolError, match=f'"{written}"; did you mean {meant}\\?'):
        parse_options({written: 1})


def test_resources_and_order_as_flags(tmp_path):
    header = "#SPOOL --mem '1.5 GB' --gpu-mem 8g --time 1h30m --priority -5 --after 1,2\n#SPOOL --after a,b\ntrue"
    expected = Options(mem=1536 << 20, gpu_mem=8 << 30, time=5400, priority=-5, after=("1", "2", "a,b"))
    assert script(tmp_path, header).options == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("#SPOOL --mem 8", 'mem = "8" has no unit; write 8G or 512M'),
        ("#SPOOL --time 90", 'time = "90" has no unit; write 90m, 90h or 90d'),
        ("#SPOOL --time 0s", "leaves no time"),
        ("#SPOOL --time 1:30", "is ambiguous; write 1:30:00 for hours and minutes, or 0:1:30 for"),
        ("#SPOOL --param lr=1\n#SPOOL --param lr=2", "gives lr twice"),
        ("#SPOOL --param a-b=1\n#SPOOL --param a_b=2", "gives a_b twice"),
        ("#SPOOL cpus 2", 'job.sh, line 1: "cpus" is not an option'),
        ("#SPOOL --cpus", "--cpus needs a value"),
        ("#SPOOL --name 'open", "a ' is not closed"),
        ("#SPOOL --env A", "env needs NAME=VALUE"),
        ("#SPOOL --array 3-1", "has no task"),
        ("#SPOOL --files ../x", "outside the drop"),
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
        ("a.sh", "\n \n#!/bin/zsh", ("/bin/zsh",)),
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
