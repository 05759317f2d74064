"""What holds for any input: a value or a message, the same value when it is read back, and time in step with size."""

import contextlib
import csv
import os
import shlex
import time

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import write
from spooler.executor.injob import csv_cells, metrics_table
from spooler.model import sbatch_line
from spooler.model.errors import SpoolError
from spooler.model.flags import flags_of, parse_flags
from spooler.model.layout import disk_name
from spooler.model.options import OPTIONS, Options, parse_options
from spooler.model.placeholders import fill_command, uses
from spooler.model.script import read_script
from spooler.model.settings import read_settings
from spooler.model.sweep import lines_in, parse_array
from spooler.model.target import Key, parse_target
from spooler.model.text import decode, printable, read_toml
from spooler.model.units import format_size, parse_count, parse_duration, parse_size

quick = settings(max_examples=int(os.environ.get("TEST_EXAMPLES", 80)))  # more, for a deeper search


def made_of(*pieces, most=8):
    """Text from the pieces that a parser tells apart, which random characters would seldom form."""
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


ODD = ("\0", "\x1b", "\x1c", "\u00a0", "\u00b2", "\u0663", "\u2028", "\udce9", "é", "\\", "'", '"', "#", " ", "=")
VALUES = made_of("0", "1", "30", "999999", "9" * 20, *"-:,.%[]_", "G", "h", "gpu", "afterok", "a=", "%j", *ODD, most=4)
WORDS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\n\ufeff"), min_size=1, max_size=12)
SAVED = st.tuples(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]), st.sampled_from(["\n", "\r\n", "\r"]))


def saved(text, how):
    encoding, ending = how
    return ("\ufeff" * (encoding == "utf-16-be") + text.replace("\n", ending)).encode(encoding)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("any") / "job.sh"
    return lambda content: write(path, os.fsencode(content) if isinstance(content, str) else content)


def assert_is_refused_or_survives_the_ledger(read):
    try:
        options = read()
    except SpoolError as error:
        assert 0 < len(str(error)) < 1000
    else:
        assert parse_options(options.spelled()) == options


@quick
@given(VALUES | st.floats() | st.integers())
def test_any_value_is_a_quantity_or_has_a_message_of_ours(value):
    for parse in (parse_count, parse_size, parse_duration):
        try:
            assert 0 <= parse(value) < 10**15
        except ValueError as error:
            assert str(error).startswith(("is ", "has "))


@quick
@given(st.integers(0, 900), st.integers(0, 3), st.sampled_from(["{}", " {}B", "{}iB", "{}b "]), st.booleans())
def test_size_reads_the_same_in_every_spelling_and_as_it_is_shown(number, power, form, is_lower):
    text = f"{number}.5" + form.format("KMGT"[power])
    size = parse_size(text.lower() if is_lower else text)
    assert size == (2 * number + 1) * 1024 ** (power + 1) // 2 == parse_size(format_size(size))


@quick
@given(st.integers(0, 999), st.integers(0, 23), st.integers(0, 59), st.integers(1, 59))
def test_duration_reads_the_same_in_every_spelling(file, days, hours, minutes, seconds):
    total, clock = ((days * 24 + hours) * 60 + minutes) * 60 + seconds, f"{days}-{hours:02}:{minutes:02}:{seconds:02}"
    spellings = (clock, f"{days * 24 + hours}:{minutes}:{seconds}", f"{days}d {hours}H{minutes}min{seconds}s")
    assert set(map(parse_duration, spellings)) == {total}
    assert read_script(file(f"#SBATCH -t {clock}\ntrue")).options.time == total


@quick
@given(st.lists(st.tuples(st.sampled_from(list(OPTIONS)), VALUES), max_size=3))
def test_any_flags_and_any_header_are_refused_or_survive_the_ledger(file, flags):
    assert_is_refused_or_survives_the_ledger(lambda: parse_flags([f"--{key}={text}" for key, text in flags])[0])
    header = "".join(f"#SPOOL --{key} {text}\n" for key, text in flags)
    assert_is_refused_or_survives_the_ledger(lambda: read_script(file(header)).options)


@quick
@given(st.lists(st.tuples(st.sampled_from(list(OPTIONS)), VALUES), max_size=2))
def test_options_read_back_from_the_flags_that_spell_them(flags):
    options = None
    with contextlib.suppress(SpoolError):
        options = parse_flags([f"--{key}={text}" for key, text in flags])[0]
    assert options is None or parse_flags(list(flags_of(options))) == (options, [])


@quick
@given(st.lists(st.tuples(st.sampled_from([*sorted(sbatch_line.READ), "", "x"]), VALUES), max_size=4))
def test_any_sbatch_lines_are_refused_or_survive_the_ledger(file, flags):
    for lines in (flags, *([flag] for flag in flags)):
        header = "".join(f"#SBATCH --{name}={text}\n" for name, text in lines)
        assert_is_refused_or_survives_the_ledger(lambda: read_script(file(header)).options)  # noqa: B023


@quick
@given(WORDS.filter(str.strip), WORDS, st.integers(0, 64), SAVED)
def test_options_read_the_same_from_toml_flags_and_a_header_however_saved(file, name, value, cpus, how):
    expected = Options(name=name, env={"A": value}, cpus=cpus)
    flags = [f"--name={name}", "--env", f"A={value}", "--cpus", str(cpus)]
    assert parse_flags(flags) == (expected, [])
    assert read_script(file(saved(f"\n#!/bin/sh\n\n#SPOOL {shlex.join(flags)} # c\ntrue", how))).options == expected
    assert parse_options(read_toml(file(saved(tomli_w.dumps(expected.spelled()), how)), "job.toml")) == expected


@quick
@given(st.lists(WORDS, max_size=4))
def test_sbatch_words_read_back_from_their_quoted_form(words):
    line = " ".join('"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"' for word in words)
    assert sbatch_line.words_in(line + "# it's a comment") == words


@quick
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 20), st.integers(1, 5)), min_size=1, max_size=4))
def test_array_has_each_number_once_and_in_order(spans):
    array = parse_array(",".join(f"{first}-{first + more}:{step}" for first, more, step in spans) + "%3")
    numbers = {number for first, more, step in spans for number in range(first, first + more + 1, step)}
    assert (list(array.numbers), array.at_once) == (sorted(numbers), 3)


@quick
@given(st.lists(WORDS.map(str.strip).filter(bool), min_size=1, max_size=4), SAVED)
def test_values_read_back_from_a_list_and_from_a_param(values, how):
    assert lines_in(saved("\n" + " \n\n".join(values), how), "list") == values
    values = [value + "." for value in values]  # a last backslash would escape the comma
    flag = "x=" + ",".join(value.replace(",", "\\,") for value in values)
    assert parse_options({"param": flag}).param == {"x": tuple(values)}


@quick
@given(made_of("{x}", "{}", "{y}", "<<E", "<<'E'", "\nE\n", "$(", "$'", *"'\"\\$`()#\n ", most=12))
def test_no_value_reaches_a_shell_line_and_uses_tells_what_is_filled(line):
    words = ["bash", "-c", line]
    try:
        filled = fill_command(words, {"x": "VALUE"})
    except SpoolError as error:
        assert "here-document" in str(error)
    else:
        assert "VALUE" not in filled[2]
        assert (filled != words) == uses(words, "x")


KEYS = ("settle", "Shared", "capacity.mem", "capacity.gpus", "logs", "logs.keep", "users", "users.cpus", "users.a.mem")
TOML = (
    "0",
    "-1",
    "2.5",
    "nan",
    "false",
    "True",
    '"8G"',
    "8G",
    "[0]",
    "[[]]",
    "{a.b=1}",
    "01:30:00",
    "2026-01-01",
    *ODD,
)


@quick
@given(st.lists(st.tuples(st.sampled_from(KEYS), st.sampled_from(TOML)), max_size=3))
def test_any_settings_are_read_or_refused_with_the_files_name(file, pairs):
    path = file("\n".join(f"{key} = {value}" for key, value in pairs))
    try:
        assert read_settings(path).settle >= 0
    except SpoolError as error:
        assert str(error).startswith(str(path))


@quick
@given(
    st.sampled_from([b"", b"\xff\xfe", b"\xfe\xff", b"\xef\xbb\xbf", b"#!", b"#SPOOL ", b"a="]), st.binary(max_size=20)
)
def test_any_bytes_are_read_or_refused_by_every_reader(file, start, rest):
    path = file(data := start + rest)
    assert printable(decode(data)).isprintable()
    assert_is_refused_or_survives_the_ledger(lambda: read_script(path).options)
    assert_is_refused_or_survives_the_ledger(lambda: parse_options(read_toml(path, "job.toml")))
    with contextlib.suppress(SpoolError):
        assert all(line and "\n" not in line for line in lines_in(data, "list"))


@quick
@given(VALUES, st.integers(1, 10**17), st.integers(-1, 10**7))
def test_any_name_and_any_key_can_be_a_target(name, job_id, task):
    assert parse_target(f"{name}@") == name
    assert parse_target(str(Key(job_id, task))) == Key(job_id, task)


@quick
@given(st.binary(min_size=1, max_size=8), st.integers(1, 255))
def test_name_on_disk_is_one_short_entry_whatever_its_bytes(piece, times):
    on_disk = disk_name(os.fsdecode((piece * times)[:255]))
    assert 0 < len(os.fsencode(on_disk)) <= 200
    assert not set(on_disk) & set("/@\0\n\x1b")
    assert disk_name(on_disk) == on_disk


@quick
@given(made_of(*"=+-@\t\r\n,1", "\uff1d", "cmd", *ODD))
def test_any_text_is_one_csv_cell_and_no_formula(text):
    cell = csv_cells.cell(text)
    assert list(csv.reader([metrics_table.quoted(cell) + ",end"])) == [[cell, "end"]]
    assert cell.isprintable()
    assert not cell.lstrip().startswith(("=", "+", "-", "@", "\uff1d")) or float(cell) == float(text)


def numbered(form, count):
    return "".join(map(form.format, range(count)))


def grid(count):
    words = ["bash", "-c", numbered("{{p{}}} ", count)]
    return [uses(words, name) for name in parse_options({"param": {f"p{n}": [1] for n in range(count)}}).param]


LARGE = {
    "grid": lambda file, n: grid(n),
    "flags": lambda file, n: parse_flags(["--after=1"] * n),
    "header lines": lambda file, n: read_script(file(numbered("#SPOOL --env a{}=\n", n // 4))),
    "header words": lambda file, n: read_script(file("#SPOOL" + " --cpus 1" * n + "\ntrue")),
    "sbatch lines": lambda file, n: read_script(file(numbered("#SBATCH --x{}\n", n // 2))),
    "sbatch word": lambda file, n: read_script(file("#SBATCH -J " + "''\\a" * n + "\n" + "$SLURM_" * n)),
    "script's code": lambda file, n: read_script(file("CUDA_VISIBLE_DEVICES\n" + "a=dirname (" * n)),
    "python code": lambda file, n: read_script(
        file("#!/bin/python\nCUDA_VISIBLE_DEVICES hydra __file__ " + "dirname(hydra.main( " * (n // 2))
    ),
    "pasted header": lambda file, n: read_script(file("#SBATCH -p \u2013" + " \u2013'" * n)),
    "shell comments": lambda file, n: fill_command(["sh", "-c", ("#" * 200 + "\n") * n], {"x": ""}),
    "here-documents": lambda file, n: fill_command(["sh", "-c", numbered("<<E{}\n", n)], {"x": ""}),
    "duration": lambda file, n: parse_options({"time": "1" * n + " " * n + ".1" * n}),
    "array": lambda file, n: parse_options({"array": numbered("{},", n) + "0"}),
    "list": lambda file, n: lines_in(b" \r" * 10 * n + b"a", "list"),
    "dotted key": lambda file, n: read_toml(file("a" + ".'a'" * n + "=1"), "job.toml"),
    "unknown key": lambda file, n: read_settings(file("settle" * n + "=1")),
}


@pytest.mark.parametrize("case", LARGE)
def test_time_grows_no_faster_than_the_input(file, case):
    def cpu_time(size):
        start = time.thread_time()
        with contextlib.suppress(SpoolError):
            LARGE[case](file, size)
        return time.thread_time() - start

    # Sixteen times the input would take 256 times as long. A second try rules out a garbage collection.
    assert any(cpu_time(6400) < 64 * cpu_time(400) + 0.02 for _ in range(2))
