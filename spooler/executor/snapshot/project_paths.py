"""Finds the absolute paths in a text that lead to the copied part of a project, and turns them to the copy."""

from __future__ import annotations

import os
import re
from collections.abc import Container, Iterator

from .index import Index

_BEFORE = r"(?:(?<![\w./~}-])|(?<=-[IL]))"
_REST = r"""(?![\w.@+-])(?P<rest>/[^\s:;,'"`|&<>()=]*)?"""
_HOST = re.compile(r"""(?:^|[\s'"])[\w.@-]+:\Z""")


class ProjectPaths:
    """The paths into one project. ``left_in_place`` names the entries whose paths are to stay as they are."""

    def __init__(self, index: Index, left_in_place: Container[str]) -> None:
        self._spellings = sorted([index.root, *index.aliases], key=len, reverse=True)
        self._pattern = re.compile(f"{_BEFORE}(?:{'|'.join(map(re.escape, self._spellings))}){_REST}")
        self._left_in_place = left_in_place

    def found_in(self, text: str) -> Iterator[re.Match[str]]:
        if any(spelling in text for spelling in self._spellings):
            yield from filter(self._is_copied, self._pattern.finditer(text))

    def turned_to(self, copy: str, text: str) -> str:
        """Returns the text with those paths starting at ``copy``."""
        for match in reversed(list(self.found_in(text))):
            text = f"{text[: match.start()]}{copy}{match['rest'] or ''}{text[match.end() :]}"
        return text

    def _is_copied(self, match: re.Match[str]) -> bool:
        if _HOST.search(match.string[max(0, match.start() - 300) : match.start()]):  # as in scp's host:/path
            return False
        name = os.path.normpath(f".{match['rest'] or ''}")
        while name and name not in self._left_in_place:
            name = name.rpartition("/")[0]
        return not name
