"""What a terminal is sent when it attaches or detaches."""

from spooler.executor.system.terminal_modes import TerminalModes, without_queries


def test_modes_are_followed_however_the_output_is_split():
    output = b"\x1b[?2004h$ vim\x1b[?2004l\x1b[?1049h\x1b[?1;1006;12h\x1b=\x1b[>4;2m\x1b[?25l\x1b[>1utext\x1b[<u"
    for size in range(1, len(output) + 1):
        modes = TerminalModes()
        for start in range(0, len(output), size):
            modes.feed(output[start : start + size])
        assert sorted(modes.redo().split(b"\x1b")) == sorted(b" [?1049h [?1h [?1006h = [>4;2m [?25l".split(b" "))
        assert sorted(modes.undo().split(b"\x1b")) == sorted(b" [?1049l [?1l [?1006l > [>4m [?25h".split(b" "))
        modes.feed(modes.undo())
        assert modes.undo() == modes.redo() == b""


def test_old_output_asks_the_terminal_nothing_and_keeps_its_colours():
    queries = b"\x1b[6n\x1b[>c\x1b[c\x1b]11;?\x07\x1b]4;1;?\x1b\\\x1bP+q436f\x1b\\\x1b[?12$p\x1b[?u\x1b[18t\x1b[>q"
    assert (
        without_queries(b"\x1b[31mred" + queries + b"\x1b[2J\x1b]0;title?\x07")
        == b"\x1b[31mred\x1b[2J\x1b]0;title?\x07"
    )
