"""Moments mean what they do on the clock of whoever writes them."""

import datetime
import re

import pytest

from harness import write
from spooler.model.errors import SpoolError
from spooler.model.moment import seconds_at
from spooler.model.options import parse_options
from spooler.model.script import read_script
from spooler.model.status import seconds_of

NOW = seconds_of("2027-03-27T20:00:00+01:00")  # the evening before summer time
pytestmark = pytest.mark.usefixtures("in_central_europe")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("22:00", "2027-03-27T22:00+01:00"),
        ("8:30:15", "2027-03-28T08:30:15+02:00"),
        ("22:00Z", "2027-03-27T22:00Z"),
        ("2027-01-05T08:00", "2027-01-05T08:00+01:00"),
        (" 2027-07-05 8:00 ", "2027-07-05T08:00+02:00"),
        ("2027-07-05", "2027-07-05T00:00+02:00"),
        ("2027-07-05T08:00:00.250Z", "2027-07-05T08:00:00.250Z"),
        ("2027-07-05T08:00-05:30", "2027-07-05T08:00-05:30"),
        ("2027-07-05 08:00 UTC", "2027-07-05T08:00Z"),
        ("+2h", "2027-03-27T22:00+01:00"),
        ("now+1:30:00", "2027-03-27T21:30+01:00"),
        ("NOW", "2027-03-27T20:00+01:00"),
        (datetime.time(22), "2027-03-27T22:00+01:00"),
        (datetime.date(2027, 7, 5), "2027-07-05T00:00+02:00"),
        (datetime.datetime(2027, 7, 5, 8), "2027-07-05T08:00+02:00"),
        (datetime.datetime(2027, 7, 5, 8, tzinfo=datetime.UTC), "2027-07-05T08:00Z"),
        (datetime.timedelta(hours=2), "2027-03-27T22:00+01:00"),
    ],
)
def test_moment_is_local_unless_it_has_a_zone(written, meant):
    assert seconds_at(parse_options({"begin": written}).begin, NOW) == seconds_of(meant)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        *((text, "is not a time; write 22:00, 2027-01-05T08:00 or +2h") for text in ("", "2h", "05/01/2027", 22, True)),
        ("+90", "is not a time from now; write +30m"),
        ("25:00", "hour must be in 0..23"),
        ("2027-02-30T08:00", "is not a time: day"),
        ("9999-12-31T23:59", "is not between the years"),
    ],
)
def test_what_is_no_moment_is_refused_with_the_cause(written, message):
    with pytest.raises(SpoolError, match=f"^begin = .*{re.escape(message)}"):
        parse_options({"begin": written})


@pytest.mark.parametrize(
    ("flags", "meant"),
    [
        ("--begin=16:00", "16:00"),
        ("--begin 4:30 PM", "16:30"),
        ("--begin=12am", "00:00"),
        ("--begin teatime", "16:00"),
        ("--begin=now", "now"),
        ("--begin=now+60", "+1m"),
        ("--begin=now+2hours", "+2h"),
        ("--begin=now-1day", "now"),
        ("--begin=2030-01-20T12:34:00", "2030-01-20T12:34"),
        ("--begin=01/20/30-12:34", "2030-01-20T12:34"),
        ("--begin=012030", "2030-01-20"),
        ("--begin=01.20.30", "2030-01-20"),
    ],
)
def test_slurms_begin_means_what_it_does_to_slurm(tmp_path, flags, meant):
    script = read_script(write(tmp_path / "job.sh", f"#SBATCH {flags}\ntrue"))
    assert (seconds_at(script.options.begin, NOW), script.notes) == (seconds_at(meant, NOW), ())


def test_slurms_tomorrow_and_a_date_with_no_year_lie_ahead(tmp_path):
    for value, days in (("tomorrow", 2), ("01/20", 367)):
        begin = read_script(write(tmp_path / "job.sh", f"#SBATCH --begin={value}\ntrue")).options.begin
        assert 0 <= (datetime.date.fromtimestamp(seconds_at(begin, NOW)) - datetime.date.today()).days < days


def test_begin_that_slurm_would_not_take_rejects_the_script_and_does_not_run_it_early(tmp_path):
    with pytest.raises(SpoolError, match='--begin "soon" is not a time as Slurm writes it'):
        read_script(write(tmp_path / "job.sh", "#SBATCH --begin=soon\ntrue"))
