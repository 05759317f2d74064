"""Parses the ways in which a command line names jobs: ``7``, ``7_3``, ``7_[4-9]``, ``7.batch`` and ``-u ada``."""

import os
import pwd
import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from spooler.client.boxes import own_boxes
from spooler.client.spool_client import SpoolClient
from spooler.model.errors import SpoolError, quote
from spooler.model.layout import own_name
from spooler.model.sweep import parse_array, spans_of
from spooler.model.target import Key
from spooler.slurm.command_line import Given
from spooler.slurm.ids import resolve

_TARGET = r"([0-9]{1,10})(?:_(?:([0-9]{1,9})|\[([^]]+)\]|\*))?(?:\.(batch|extern|[0-9]+))?"


class Target(NamedTuple):
    """A job, one task, a whole array, or some of its tasks."""

    key: Key
    spans: Sequence[range] = ()
    """The numbers of the tasks, if several were named."""
    step: str | None = None


def parse_targets(client: SpoolClient, lists: Iterable[str]) -> list[Target]:
    """Each list has commas or spaces between its items."""
    return [_parse_target(client, item) for text in lists for item in re.findall(r"(?:\[[^]]*\]|[^,\s])+", text)]


def jobs_in(client: SpoolClient, given: Given) -> list[Target]:
    return parse_targets(client, [",".join(given.items_of("jobs"))])


def _parse_target(client: SpoolClient, text: str) -> Target:
    if not (match := re.fullmatch(_TARGET, text)) or not int(match[1]):
        raise SpoolError(f"Invalid job id {quote(text)}")
    number, task, tasks, step = int(match[1]), match[2], match[3], match[4]
    if task:
        return Target(Key(number, int(task)), step=step)
    if not tasks:
        return Target(resolve(client, match[1]) or Key(number), step=step)
    try:
        spans = spans_of(parse_array(tasks).numbers)
    except ValueError:
        spans = []
    if not spans:
        raise SpoolError(f"Invalid job id {quote(text)}")
    return Target(Key(number), spans, step)


def users_in(client: SpoolClient, given: Given) -> set[str]:
    """Returns the names of the users that ``--me`` selects, or else ``--user``, which takes uids too."""
    return {own_user(client)} if "me" in given else set(map(_user_name, given.items_of("user")))


def own_user(client: SpoolClient) -> str:
    """Returns the name that the caller's jobs have as their user. In a container, the caller's own may be another."""
    return own_boxes(client.layout).inbox.parent.name if client.is_shared else own_name()


def _user_name(word: str) -> str:
    try:
        return pwd.getpwuid(int(word)).pw_name if word.isdecimal() else word
    except (KeyError, OverflowError):
        return word


def is_known(client: SpoolClient, user: str) -> bool:
    """Whether this user has an account here, or may have jobs all the same."""
    return uid_of(user) != "N/A" or os.path.exists(client.layout.users / user)


@cache
def uid_of(user: str) -> str:
    try:
        return str(pwd.getpwnam(user).pw_uid)
    except KeyError:
        return user if user.isdecimal() else "N/A"
