from datetime import UTC, date, datetime, timedelta

import pytest

from spooler.model.errors import SpoolError
from spooler.model.period import bounds, span_of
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
        ("this-month", "02-28T23:00", 31 * 24 - 1),
        ("last month", "01-31T23:00", 28 * 24),
        ("2027-10", "09-30T22:00", 31 * 24 + 1),
        ("2027-12", "11-30T23:00", 31 * 24),
        (date(2027, 1, 5), "01-04T23:00", 24),
    ],
)
def test_a_day_or_a_month_is_whole_by_the_local_clock(value, first, hours):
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


def test_reports_of_adjacent_periods_meet_exactly():
    assert bounds("2027-01", "2027-02", NOW)[1] == bounds("2027-03", None, NOW)[0] == seconds_of("2027-02-28T23:00Z")
    assert bounds("sat", "sun 14:00", NOW)[1] == bounds("sun 14:00", None, NOW)[0]


def test_report_is_of_thirty_days_unless_it_has_a_start():
    assert bounds(None, None, NOW) == (NOW - 30 * 86400, NOW)
    assert bounds(None, "1d", NOW) == (NOW - 31 * 86400, NOW - 86400)
    with pytest.raises(SpoolError, match="2027-04-01 00:00 CEST, which has not come yet"):
        bounds("2027-04", None, NOW)
