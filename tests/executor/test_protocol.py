from hypothesis import given
from hypothesis import strategies as st

from spooler.executor.protocol import Ending, Process, Record, Stop, Verdict, line, parse

FORMAT_1 = b"""
{"format": 1, "boot": "b"}
{"launcher": {"pid": 10, "start": 100}}
{"started": {"pid": 11, "start": 101}}
{"stop": {"grace": 30.0, "why": "cancelled", "found": 0}}
{"verdict": {"ok": false, "code": "exception", "reason": "ValueError"}, "ending": {"time": 5.5, "exit_code": 1, \
"signal": null, "cpu_seconds": 0.5, "peak_mem": 9, "stopped": "", "interrupted": false, "leftovers": 0, \
"last_words": ""}}
"""


def test_record_of_format_1_is_read():
    record = parse(FORMAT_1)
    assert (record.format, record.boot, record.launcher, record.started) == (1, "b", Process(10, 100), Process(11, 101))
    assert (record.stop, record.verdict) == (Stop(30.0), Verdict(False, "exception", "ValueError"))
    assert record.ending == Ending(5.5, 1, None, 0.5, 9, "", False, 0, "")


def test_torn_and_misshapen_lines_are_passed_over():
    data = line(started=Process(1, 2))[:-5] + line(stop=Stop(1)) + b'{"started": {"pid": "1", "start": 2}}\n{"new": 1}'
    assert parse(data) == Record(stop=Stop(1))


@given(st.binary())
def test_junk_before_a_line_never_hides_it(junk):
    assert parse(junk + line(stop=Stop(3))).stop == Stop(3)
