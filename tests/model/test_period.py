from datetime import UTC, date, datetime, timedelta

import pytest

from spooler.model.period import span_of
from spooler.model.status import seconds_of, timestamp

NOW = seconds_of("2027-03-30T22:30:00Z")  # 00:30 on a Wednesday in Berlin, where summer time began on Sunday
pytestmark = pytest.mark.usefixtures("in_central_europe")


@pytest.mark.parametrize(
    ("value", "first", "hours"),
    [
        ("today", "03-30T22:00", 24),
        ("Yesterday", "03-29T22:00", 24),
        ("tuesday", "03-29T22:00", 24),
        ("last tues", "03-29T22:00", 24),
        ("wed", "03-30T22:00", 24),
        ("last-wednesday", "03-23T23:00", 24),
        ("sunday", "03-27T23:00", 23),
        ("2027-10-31", "10-30T22:00", 25),
        (date(2027, 1, 5), "01-04T23:00", 24),
    ],
)
def test_a_day_is_whole_by_the_local_clock(value, first, hours):
    start, end = span_of(value, NOW)
    assert (timestamp(start), round(end - start, 3)) == (f"2027-{first}:00.000Z", hours * 3600 - 0.001)


@pytest.mark.parametrize(
    ("value", "moment"),
    [
        ("2h", "03-30T20:30"),
        ("3 days ago", "03-27T22:30"),
        (timedelta(days=1), "03-29T22:30"),
        ("0:15", "03-30T22:15"),
        ("sat 14:00", "03-27T13:00"),
        ("mon 14:00", "03-29T12:00"),
        ("2027-01-05T08:00Z", "01-05T08:00"),
        (datetime(2027, 1, 5, 8), "01-05T07:00"),
        (datetime(2027, 1, 5, 8, tzinfo=UTC), "01-05T08:00"),
    ],
)
def test_a_time_is_one_moment(value, moment):
    assert set(map(timestamp, span_of(value, NOW))) == {f"2027-{moment}:00.000Z"}


@pytest.mark.parametrize("value", ["5", 5, "tomorrow", "last today", "last week", "t", "2027-02-30", "25:00", "1/5/27"])
def test_anything_else_is_refused(value):
    with pytest.raises(ValueError, match="is not a time"):
        span_of(value, NOW)
