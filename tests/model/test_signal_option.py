import pytest

from spooler.model.errors import SpoolError
from spooler.model.options import parse_options


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("USR1@90s", "USR1@90s"),
        ("sigusr2@1m40s", "USR2@100s"),
        (" 10 @ 90 ", "USR1@90s"),
        ("TERM@0:05:00", "TERM@300s"),
        ("HUP@500ms", "HUP@0.5s"),
    ],
)
def test_a_signal_is_read_in_any_spelling_and_reads_back_the_same(written, meant):
    options = parse_options({"signal": written})
    assert options.signal == meant and parse_options(options.spelled()) == options


@pytest.mark.parametrize(
    ("option", "written", "cause"),
    [
        ("signal", "USR1", "is not a signal with a time; write USR1@90s"),
        ("signal", 10, "is not a signal with a time"),
        ("signal", "USR3@90s", "names no signal"),
        ("signal", "B:USR1@90", "names no recipient"),
        ("signal", "0@90s", "names no signal"),
        ("signal", "KILL@90s", "names SIGKILL, which no program can catch"),
        ("signal", "USR1@soon", "has a time that is not a duration"),
        ("signal", "USR1@0", "leaves no time"),
        ("requeue", True, "it is the number of further attempts"),
    ],
)
def test_a_bad_value_is_refused_with_the_cause(option, written, cause):
    with pytest.raises(SpoolError, match=cause):
        parse_options({option: written})
