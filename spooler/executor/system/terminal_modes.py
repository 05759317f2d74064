"""Follows the modes that a program's output switches on in a terminal, such as the alternate screen or the mouse.

A terminal that attaches late needs them switched on, and one that detaches needs them switched off.
"""

from __future__ import annotations

import re

_SWITCH = re.compile(
    rb"\x1b(?:\[\?(?P<numbers>[\d;]+)(?P<action>[hl])|(?P<keypad>[=>])|\[>4;?(?P<other_keys>\d?)m"
    rb"|\[(?:[>=](?P<key_flags>\d*)(?:;\d)?|<\d*)u)"
)
_LONGEST_SWITCH = 48
_SHOWS_CURSOR = b"25"
_FOLLOWED = {*b"1 47 1047 1049 1000 1002 1003 1004 1005 1006 1015 2004".split(), _SHOWS_CURSOR}
_QUERY = re.compile(
    rb"\x1b(?:\[(?:[>=]?0?c|\??\d+n|\??\d+\$p|>0?q|\?u|\?\d+m|(?:1[13-9]|2[01])t)"
    rb"|\][\d;a-z]*;\?(?:\a|\x1b\\)|P[+$]q[^\x1b]*\x1b\\)"
)


class TerminalModes:
    """The modes that differ from a terminal's defaults, after the output that has been fed in."""

    def __init__(self) -> None:
        self._changed: dict[bytes, bytes] = {}
        """For each sequence that would undo a mode, the one that set it."""
        self._unfinished = b""

    def feed(self, output: bytes) -> None:
        output, end = self._unfinished + output, 0
        for match in _SWITCH.finditer(output):
            self._follow(match)
            end = match.end()
        self._unfinished = output[max(end, len(output) - _LONGEST_SWITCH) :]

    def _follow(self, match: re.Match[bytes]) -> None:
        if match["numbers"]:
            for number in _FOLLOWED.intersection(match["numbers"].split(b";")):
                default = b"h" if number == _SHOWS_CURSOR else b"l"
                undo, switch = (b"\x1b[?" + number + action for action in (default, match["action"]))
                self._set(undo, switch, switch != undo)
        elif match["keypad"]:
            self._set(b"\x1b>", match[0], match["keypad"] == b"=")
        elif match["other_keys"] is not None:
            self._set(b"\x1b[>4m", match[0], match["other_keys"] not in (b"", b"0"))
        else:
            self._set(b"\x1b[=0u", match[0], match["key_flags"] not in (None, b"", b"0"))

    def _set(self, undo: bytes, switch: bytes, is_changed: bool) -> None:
        self._changed.pop(undo, None)
        if is_changed:
            self._changed[undo] = switch

    def redo(self) -> bytes:
        return b"".join(self._changed.values())

    def undo(self) -> bytes:
        return b"".join(reversed(self._changed))


def without_queries(output: bytes) -> bytes:
    """Returns old output without its questions to the terminal, whose answers would arrive as typed keys."""
    return _QUERY.sub(b"", output)
