import pytest
from hypothesis import given
from hypothesis import strategies as st

from spooler.model.units import format_duration, format_size, parse_count, parse_duration, parse_size


@pytest.mark.parametrize("text", ["8G", "8 GB", "8gb", "8GiB", "8Gi", " 8192m ", "8589934592B"])
def test_size_spellings(text):
    assert parse_size(text) == 8 << 30


@pytest.mark.parametrize(
    "value", [5400, "5400", "90m", "1h30m", "1h 30min", "1.5 hours", "1:30:00", "0-01:30:00", "1:30:0"]
)
def test_duration_spellings(value):
    assert parse_duration(value) == 5400


@pytest.mark.parametrize(
    ("parse", "value"),
    [
        *((parse_size, value) for value in (8, "8", "8X", "-1G", "1,5G", True, "")),
        *(
            (parse_duration, value)
            for value in ("1:30", "1h30", "-1", -1, "soon", "3 parsecs", True, float("nan"), "", [])
        ),
        *((parse_count, value) for value in (1.5, "two", True, -1, 10**30, float("inf"))),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused(parse, value):
    with pytest.raises(ValueError, match=r"^(is|has) "):
        parse(value)


def test_formats():
    assert [format_size(size) for size in (0, 1536, 8 << 30)] == ["0B", "1.5K", "8G"]
    assert [format_duration(s) for s in (0.25, 30, 90, 5400, 129600)] == ["0.25s", "30s", "1m30s", "1h30m", "1d12h"]


@given(st.integers(0, 10**8))
def test_formatted_duration_reads_back_nearly(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.05)
