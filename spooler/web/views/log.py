"""The part of the view Job that shows a stretch of one log. It reads a bounded amount, however long the log is."""

import contextlib
import re
from typing import NamedTuple

from markupsafe import Markup, escape
from rich.ansi import AnsiDecoder
from rich.color import ColorSystem
from rich.style import Style
from starlette.responses import Response

from spooler.client import output
from spooler.model.layout import JobFolder
from spooler.model.states import FAILURES
from spooler.model.text import printable
from spooler.web.visit import Visit

_FILES = {"stdout": JobFolder.stdout.name, "stderr": JobFolder.stderr.name}
_LINES, _BYTES = 500, 256 << 10
"""How much is shown up to a position. From a position on it is twice that, so the end can grow under a reader."""
_LONGEST_LINE = 10_000
_MOST_COLOURED = 5000
"""How many of a stretch's latest escape sequences give colours. Each is slow to decode, and an element to draw."""
_TITLE_OR_LINK = re.compile(r"\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)?")
_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Line(NamedTuple):
    """One line of a log. Its position identifies it from one refresh to the next."""

    position: int
    html: Markup


def part(visit: Visit) -> Response:
    job, client = visit.job, visit.client
    attempt = visit.count("attempt") or job.attempt - (not job.started and job.attempt > 1)
    if attempt == job.attempt and not job.started:
        return visit.render("log.html", job=job, stream=None)
    output.check_attempt(client, job, attempt)
    lengths = {stream: output.length_of(client, job, file, attempt) for stream, file in _FILES.items()}
    prefers_errors = lengths["stderr"] and (job.state in FAILURES or not lengths["stdout"])
    stream = visit.choice("stream", _FILES) or ("stderr" if prefers_errors else "stdout")
    if not client.is_anothers(job) and (path := output.log_that_is_no_file(client, job, _FILES[stream], attempt)):
        visit.warnings.append(f"`{path}` is not a regular file, so it cannot be shown")
        lengths[stream] = 0
    length, first, last = lengths[stream], visit.count("from"), visit.count("to")
    if first is not None and first < length:
        start, lines = _lines_from(visit, _FILES[stream], attempt, first, length)
    else:
        start, lines = _lines_up_to(visit, _FILES[stream], attempt, min(length, last or length))
    stop = start + sum(map(len, lines))
    return visit.render(
        "log.html",
        job=job,
        stream=stream,
        attempt=attempt,
        lengths=lengths,
        lines=_shown(start, lines),
        start=start,
        stop=stop,
        is_at_start=not start or any(asked is not None and asked < start for asked in (first, last)),
        is_at_end=stop >= length or not lines,
        opens_at_top=first is not None,
    )


def _split(data: bytes) -> list[bytes]:
    return re.findall(rb"[^\n]*\n|[^\n]+", data)


def _lines_from(visit: Visit, file: str, attempt: int, position: int, length: int) -> tuple[int, list[bytes]]:
    start, data = output.between(visit.client, visit.job, file, attempt, position, position + 2 * _BYTES)
    if not data and start > position:  # all that was rotated away, and the log now begins here
        start, data = output.between(visit.client, visit.job, file, attempt, start, start + 2 * _BYTES)
    lines = _split(data)
    if start + len(data) < length and lines[1:] and not data.endswith(b"\n"):
        lines.pop()
    return start, lines[: 2 * _LINES]


def _lines_up_to(visit: Visit, file: str, attempt: int, stop: int) -> tuple[int, list[bytes]]:
    start, data = output.between(visit.client, visit.job, file, attempt, max(0, stop - _BYTES), stop)
    if not data and start:
        return _lines_from(visit, file, attempt, start, start + 2 * _BYTES)
    lines = _split(data)
    lines = (lines[1:] if start and lines[1:] else lines)[-_LINES:]  # the first is likely cut
    return start + len(data) - sum(map(len, lines)), lines


def _shown(position: int, lines: list[bytes]) -> list[Line]:
    """Shows each line as a terminal would leave it: in colour, and with only the last state of a progress bar."""
    decoder, shown = AnsiDecoder(), []
    texts = [_last_state(line.decode(errors="replace")) for line in lines]
    sequences = sum(text.count("\x1b") for text in texts)
    for line, text in zip(lines, texts, strict=True):
        is_coloured, sequences = sequences <= _MOST_COLOURED, sequences - text.count("\x1b")
        text = text if is_coloured else _SEQUENCE.sub("", text)
        html = _coloured(text[:_LONGEST_LINE], decoder) if is_coloured else _plain(text[:_LONGEST_LINE])
        if len(text) > _LONGEST_LINE:
            html += Markup('<span class="cut"> … and {:,} more characters</span>').format(len(text) - _LONGEST_LINE)
        shown.append(Line(position, html))
        position += len(line)
    return shown


def as_text(line: str) -> str:
    """Returns what a terminal would leave of a line, without its colours."""
    return _SEQUENCE.sub("", _last_state(line)).expandtabs()


def _last_state(line: str) -> str:
    states = _TITLE_OR_LINK.sub("", line.rstrip("\r\n")).split("\r")
    last = next((state for state in reversed(states) if _SEQUENCE.sub("", state)), states[-1])
    if "\b" not in last:
        return last
    kept: list[str] = []
    for character in last:
        if character == "\b":
            del kept[-1:]
        else:
            kept.append(character)
    return "".join(kept) or last.replace("\b", "")


def _plain(text: str) -> Markup:
    return escape(_CONTROL.sub(lambda match: printable(match[0]), text))


def _coloured(text: str, decoder: AnsiDecoder) -> Markup:
    if "\x1b" in text or decoder.style:
        with contextlib.suppress(ValueError):  # a code with thousands of digits
            decoded, parts, done = decoder.decode_line(text), [], 0
            for start, end, style in decoded.spans:
                span = Markup('<span class="{}">{}</span>').format(_classes(style), _plain(decoded.plain[start:end]))
                parts += [_plain(decoded.plain[done:start]), span]
                done = end
            return Markup().join([*parts, _plain(decoded.plain[done:])])
    return _plain(text)


def _classes(style: Style | str) -> str:
    """Every colour becomes one of the theme's eight, so that it can be read on light and on dark."""
    assert isinstance(style, Style)
    names = [name for name in ("bold", "dim", "italic", "underline") if getattr(style, name)]
    if style.color and (number := style.color.downgrade(ColorSystem.STANDARD).number) is not None:
        names.append(str(number % 8))
    return " ".join(f"ansi-{name}" for name in names)
