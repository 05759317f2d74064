"""The options ``notify`` and ``notify_on``: their parsers, and the occasions on which a job's owner is told.

A URL holds a password or a token, so no message here quotes one.
"""

import re
from enum import auto

from spooler.model.backports import StrEnum
from spooler.model.errors import quote, suggest
from spooler.model.option_parsers import listed, parse_text

ON_END_VARIABLE = "SPOOL_ON_END"
"""It is set for an ``on_end`` command, so that a job which that submits does not get the same command by default."""

_MOST_URLS, _LONGEST_URL = 10, 4000
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{0,30}://"
_NEVER = "none"
_SLURMS_WORDS = {"begin": "start", "time_limit": "limit", "never": _NEVER}


class Occasion(StrEnum):
    """A value of ``notify_on``."""

    START = auto()
    END = auto()
    FAIL = auto()
    LIMIT = auto()
    IDLE = auto()


def is_url(text: str) -> bool:
    return bool(re.match(_SCHEME, text))


def parse_urls(value: object) -> tuple[str, ...]:
    """A list of URLs. A comma or a space separates two only before a scheme, since a URL may hold either."""
    texts = [parse_text(item).strip() for item in listed(value)]
    if any(len(text) > _LONGEST_URL for text in texts):
        raise ValueError(f"has a URL of more than {_LONGEST_URL} characters")
    urls = [url.rstrip(", \t\n") for text in texts for url in re.split(rf"[\s,](?={_SCHEME})", text)]
    if len(urls := list(dict.fromkeys(urls))) > _MOST_URLS:
        raise ValueError(f"has more than {_MOST_URLS} URLs")
    for url in urls:
        if url.lower() in (_NEVER, "off", "false"):
            raise ValueError("takes URLs; for no messages, write --notify-on none")
        if not is_url(url):
            example = "mailtos://USER:PASSWORD@SERVER?to=ADDRESS" if "@" in url else "ntfys://SERVER/TOPIC"
            raise ValueError(f"has a value that is not a URL; write one such as {example}")
        if not url.isprintable():
            raise ValueError("has a URL with a line break or another character that cannot be printed")
    return tuple(urls)


def parse_occasions(value: object) -> tuple[str, ...]:
    """Occasions, or ``none`` alone, which overrides a default or a header."""
    words = [word for item in listed(value) for word in re.findall(r"[^\s,]+", parse_text(item).lower())]
    if any("://" in word for word in words):
        raise ValueError("holds a URL, which belongs in notify")
    for word in words:
        if word not in (known := [*map(str, Occasion), _NEVER]):
            raise ValueError(f"holds {quote(word)}; {suggest(_SLURMS_WORDS.get(word, word), known)}")
    if _NEVER in words and set(words) != {_NEVER}:
        raise ValueError(f"holds {_NEVER} beside another occasion")
    return tuple(dict.fromkeys(words)) or (_NEVER,)


def occasions_in(notify_on: tuple[str, ...]) -> tuple[str, ...]:
    """The occasions that a parsed ``notify_on`` stands for."""
    return () if _NEVER in notify_on else notify_on or (Occasion.END.value,)
