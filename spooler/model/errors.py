"""The error that users are shown, and the phrases that go into it."""

from collections.abc import Iterable

from spooler.model.states import ReasonCode


class SpoolError(Exception):
    """An error for the user. Its message is one line that names the thing, the cause and any way out."""


class Refused(SpoolError):
    """Raised when a job cannot be accepted or started. It carries the reason code for the job's status."""

    def __init__(self, code: ReasonCode, reason: str) -> None:
        super().__init__(reason)
        self.code = code

    @classmethod
    def of(cls, error: BaseException, code: ReasonCode) -> "Refused":
        """The error itself if it has a reason code, and else its message with this one."""
        return error if isinstance(error, Refused) else cls(code, explain(error))


def explain(error: BaseException) -> str:
    """An error as a user should read it, without ``[Errno 2]``."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__


def nearest(word: str, known: Iterable[str]) -> str | None:
    import difflib  # only a mistake pays for the import

    return next(iter(difflib.get_close_matches(word, known, n=1)), None)


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or all of them."""
    choices = list(known)
    meant = nearest(word, choices)
    return f"did you mean {meant}?" if meant else f"choose from {', '.join(choices)}"


def quote(value: object) -> str:
    """A user's value as TOML would show it, cut short."""
    try:
        text = str(value)
    except (ValueError, RecursionError):  # thousands of digits, or of tables within tables
        text = "..."
    shown = f'"{text}"' if isinstance(value, str) else text.lower() if isinstance(value, bool) else text
    return shown if len(shown) <= 80 else shown[:77] + "..."
