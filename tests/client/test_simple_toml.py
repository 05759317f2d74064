import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spooler.client.simple_toml import parse_simple

KEYS = ["mem", "env", "gpu-mem", "-", "A_1", "1a", "a.b", '"a"', "a b", "é", "", "#", "[env]"]
VALUES = [
    *('"8G"', '""', '"a # b = c"', '"\\n"', '"\\/"', '"\t"', '"\x7f"', "'a'", '"a', '"""a"""', '"""', '"a" "b"'),
    *("0", "-0", "-7", "01", "+1", "1_0", "0x1", "1.5", "1e3", "NaN", "Infinity", "22:00:00", "2027-01-05", "9" * 5000),
    *("true", "false", "True", "truer", "null", "{}", '{"a": 1}', "{a = 1}", ""),
    *("[]", '[ "a" , 1, true ]', '["a",]', "[[1]]", "[null]", "[1.0]", "[", "]", "[" * 5000),
]
ENDS = ["", " ", "\t", "\r", "\x0b", " # note", "#", "# \x01", " x", ","]
PAIRS = [f"{key}{equals}{value}" for key in KEYS for equals in (" = ", "=", " ") for value in VALUES]
SIMPLE = ['mem = "8G"', "env = 1", "[env]", "[mem]", "", "# a = 1", "  a = false"]
OTHERS = ["[ env ]", "[[env]]", "[env.a]", "[]", "[", "]", '"""', 'b = """']


def check(text):
    if (table := parse_simple(text.encode())) is not None:
        assert repr(table) == repr(tomllib.loads(text))  # by ==, True would pass for 1
    return table


@pytest.mark.parametrize("end", ENDS)
def test_line_is_read_as_tomllib_reads_it_or_is_left_to_that(end):
    for line in (*PAIRS, *SIMPLE, *OTHERS):
        check(line + end)


@settings(max_examples=500, deadline=None)
@given(st.lists(st.sampled_from(SIMPLE) | st.sampled_from(SIMPLE + OTHERS), max_size=5))
def test_so_is_a_file_with_tables_and_repeated_keys(lines):
    check("\n".join(lines))


def test_usual_defaults_need_no_tomllib():
    text = '# mine\nmem = "8G"  # or more\ncpus = 2\nhold = false\nnotify-on = ["end"]\n\n[env]\nMODE = "a=b"\n'
    assert check(text) == {"mem": "8G", "cpus": 2, "hold": False, "notify-on": ["end"], "env": {"MODE": "a=b"}}
