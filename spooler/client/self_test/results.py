"""The result of one check of the self-test."""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple


class Outcome(Enum):
    """How a check ended. The value is what is printed."""

    PASSED = "passed"
    FAILED = "failed"
    NOT_TRIED = "not tried"


class Result(NamedTuple):
    """One line of the self-test."""

    subject: str
    outcome: Outcome
    detail: str
    """What was seen, or why the check was not tried."""


class Failed(Exception):
    """Raised when a check sees that what ``doctor`` says is not so."""


class NotTried(Exception):
    """Raised when a check cannot be made here and now. That says nothing about the limit."""


def result_of(subject: str, check: Callable[[], str]) -> Result:
    """Runs a check, which returns what it saw if it passes."""
    try:
        return Result(subject, Outcome.PASSED, check())
    except Failed as error:
        return Result(subject, Outcome.FAILED, str(error))
    except NotTried as error:
        return Result(subject, Outcome.NOT_TRIED, str(error))
