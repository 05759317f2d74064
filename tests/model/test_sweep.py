import itertools
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spooler.model.errors import SpoolError
from spooler.model.flags import parse_flags
from spooler.model.options import parse_options
from spooler.model.placeholders import before_placeholder, fill, fill_command, uses
from spooler.model.sweep import Shape, lines_in, parse_array

NASTY = """a  b'c"d $(echo run) `echo run` * \\ ; & {x}\nend"""


@pytest.mark.parametrize(
    ("text", "numbers", "at_once"),
    [("0-3", [0, 1, 2, 3], None), ("7", [7], None), ("5, 0-10:5,1 % 2", [0, 1, 5, 10], 2), ("%4", [], 4)],
)
def test_array(text, numbers, at_once):
    assert (list(parse_array(text).numbers), parse_array(text).at_once) == (numbers, at_once)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"array": "3-1"}, "no task in 3-1"),
        ({"array": "0-9%0"}, "is not an array"),
        ({"array": "0-9:0"}, "no task"),
        ({"array": "0-10000000"}, "highest number"),
        ({"array": 10}, 'write "0-9"'),
        ({"param": "lr"}, "needs NAME=VALUE"),
        ({"param": "lr=1,,2"}, "empty value"),
        ({"param": ["a-b=1", "a_b=2"]}, "twice"),
        ({"param": "task=1"}, "fills in itself"),
        ({"param": {"lr": []}}, "no value"),
        ({"preload": "num py"}, "not the name of a module"),
    ],
)
def test_bad_option_names_its_fault(values, message):
    with pytest.raises(SpoolError, match=message):
        parse_options(values)


def test_param_reads_the_same_from_flags_and_from_a_table():
    flags, _ = parse_flags(["--param", "lr=0.1, 0.001", "--param", r"size=3\,4,true"])
    assert flags == parse_options({"param": {"lr": [0.1, 1e-3], "size": ["3,4", True]}})
    assert parse_options(flags.spelled()) == flags


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(0, 3))
def test_grid_has_each_combination_once_and_in_order(sizes, lines):
    param = {f"p{index}": list("abcd"[:size]) for index, size in enumerate(sizes)}
    shape = Shape.of(None, param, lines)
    found = [(line, *values.values()) for line, values in map(shape.values, shape.numbers)]
    assert found == list(itertools.product(range(lines or 1), *param.values()))


@pytest.mark.parametrize("data", [b"a b \t\nc", b"\xef\xbb\xbfa b\r\n\r\n \r\nc\r\n", "a b\r\nc\r\n".encode("utf-16")])
def test_list_reads_the_same_however_it_was_saved(data):
    assert lines_in(data, "list") == ["a b", "c"]


def test_only_declared_names_are_filled_and_values_are_not_filled_again():
    words = ["{x}", "-{x}-{id}", "{}", "{y}", "{{x}}", "{print $1}", "{each}"]
    assert fill_command(words, {"x": "{id}", "id": "7"}) == ["{id}", "-{id}-7", "{}", "{y}", "{{id}}", *words[-2:]]


@pytest.mark.parametrize(
    "shell",
    [["bash", "-c"], ["sh", "-ec"], ["env", "A=1", "bash", "-o", "pipefail", "-c"], ["flock", "-s", "/dev/null", "-c"]],
)
@pytest.mark.parametrize(
    "line",
    [
        "printf '<%s>' {x}",
        'printf "<%s>" "{x}"',
        "printf '%s' '<{x}>'",
        "printf %s \"<$(printf %s '{x}')>\"",
        'printf %s "<$(printf %s {x})>"',
        "# it's a comment\n: \"it's\" \\'; printf '<%s>' {x}",
        "x=; printf '<%s>' ${x}{x}",
        "head -c -1 <<END\n<{x}>\nEND\n: it\\'s",
    ],
)
def test_value_stays_one_word_and_no_shell_reads_it(shell, line):
    words = fill_command([*shell, line], {"x": NASTY})
    assert "echo run" not in "".join(words)
    assert subprocess.check_output(words, env={"SPOOL_PARAM_x": NASTY}, text=True) == f"<{NASTY}>"


@given(st.text("'\"\\$`(){}x#<E \n", max_size=30))
def test_shell_line_with_no_declared_name_is_left_as_it_is(line):
    assert fill_command(["bash", "-c", line], {"y": "1"}) == ["bash", "-c", line]


@pytest.mark.parametrize(("name", "braces"), [*((n, f"{{{n}}}") for n in ("lr", "id", "task", "dir")), ("each", "{}")])
def test_braces_after_a_dollar_are_no_placeholder(name, braces):
    text = f"a=${braces}/$${braces}"
    assert fill(f"{text}/{braces}", {name: "1"}) == f"{text}/1"
    assert before_placeholder(f"{text}/{braces}/b", [name]) == f"{text}/"
    for words in (["echo", text], ["tcsh", "-c", text], ["bash", "-c", f"echo '{text}'"]):
        assert (fill_command(words, {name: "1"}), uses(words, name)) == (words, False)


@pytest.mark.parametrize(
    "line",
    ["echo '${x}'", r"echo \${x}", r'echo "\${x}"', "echo $'${x}'", "cat <<'E'\n${x}\nE", "cat <<E\n\\${x}\nE"],
)
def test_dollar_and_braces_that_a_shell_line_quotes_reach_the_program(line):
    assert not uses(["bash", "-c", line], "x")
    assert subprocess.check_output(fill_command(["bash", "-c", line], {"x": "1"}), text=True) == "${x}\n"


def test_dollar_in_quotes_of_its_own_can_come_before_a_value():
    words = fill_command(["bash", "-c", 'echo "$"{x}'], {"x": "5"})
    assert subprocess.check_output(words, env={"SPOOL_PARAM_x": "5"}, text=True) == "$5\n"
