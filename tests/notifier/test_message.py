"""How a message is fitted to a service."""

from spooler.notifier.message import Log, Message, lines_of


def test_short_service_gets_the_outcome_and_the_newest_lines_that_fit():
    message = Message("", "info", ["it failed"], [Log("log:", ["one", "two", "three"])])
    assert [message.body(room) for room in (99, 25, 12, 5)] == [
        *("it failed\n\nlog:\none\ntwo\nthree", "it failed\n\nlog:\ntwo\nthree", "it failed", "it fa")
    ]


def test_log_is_shown_as_a_terminal_would_leave_it():
    log = "\x1b]0;title\x07\x1b[1;32mok\x1b[0m\r\n 5%\r99%\r\n\x1bc\u202e\n" + "x" * 999 + " the end"
    *lines, long = lines_of(log)
    assert lines == ["ok", "99%", "\\x1bc\\u202e"]
    assert len(long) <= 300 and long.endswith(" the end")
