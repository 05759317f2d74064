"""The two files that a client adds to its drop, which say how and in what environment to run the job.

The submission stays in the job's folder. The environment may hold secrets, so only its owner can read it, and the
daemon takes it out before that folder appears. The submission names it by its digest.

Any user can write these files by hand, so the daemon validates them as it reads them.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from spooler.model.checkout import Git
from spooler.model.digest import digest_of
from spooler.model.errors import SpoolError
from spooler.model.options import Options, parse_options
from spooler.model.text import read_start
from spooler.model.ulimits import Ulimits
from spooler.model.units import parse_count

FORMAT = 2
MAX_BYTES = 8 << 20
_MOST_LISTED = 8
_LONGEST_PATH = 4096
_MOST_FLAGS, _LONGEST_FLAGS = 200, 256 << 10


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise SpoolError(f"{name} is damaged; submit the job again") from None


def _encode(fields: dict[str, object], subject: str) -> bytes:
    if len(data := json.dumps(fields).encode()) > MAX_BYTES:
        raise SpoolError(f"the job's {subject} larger than {MAX_BYTES >> 20}M; pass what is large in a file")
    return data


class Environment(NamedTuple):
    """The submitter's environment variables and other secrets, with their encoded form and its digest.

    Its ``repr`` hides them.
    """

    inherited: Mapping[str, str]
    given: Mapping[str, str]
    """The variables of the ``env`` option."""
    data: bytes
    digest: str
    notify: tuple[str, ...] = ()
    """The URLs of the ``notify`` option."""

    def __repr__(self) -> str:
        return "Environment(...)"

    @classmethod
    def of(cls, inherited: Mapping[str, str], given: Mapping[str, str], notify: tuple[str, ...] = ()) -> "Environment":
        urls = {"notify": notify} if notify else {}
        data = _encode({"inherited": inherited, "given": given, **urls}, "environment is")
        return cls(inherited, given, data, digest_of(data), notify)

    @classmethod
    def read(cls, path: Path | str) -> "Environment":
        return cls.decode(read_start(path, MAX_BYTES))

    @staticmethod
    @lru_cache(maxsize=16)  # one submitter's jobs mostly have the same
    def decode(data: bytes) -> "Environment":
        with _reading("the submitter's environment"):
            both = json.loads(data)
            inherited, given = (parse_options({"env": dict(both[part])}).env for part in ("inherited", "given"))
            urls = parse_options({"notify": both["notify"]}).notify if "notify" in both else ()
            return Environment(inherited, given, data, digest_of(data), urls)


class Submission(NamedTuple):
    """The contents of ``.submission.json``: what a client knows about a job beyond its ``job.toml``."""

    environment: str
    """The digest of the job's ``Environment``."""
    umask: int
    interpreter: str
    options: Options
    """The options that job.toml cannot hold: very long ones, or bytes that are not UTF-8."""
    script: tuple[str, ...] = ()
    """The name of a script in the drop, and its arguments."""
    pool: tuple[str, int] | None = None
    cwd_pattern: str = ""
    """The end of the ``cwd`` option whose placeholders are filled in."""
    shell_calls: tuple[tuple[object, ...], ...] = ()
    """The fields of each ``ToolCall`` that the client found, also in scripts that are not in the drop."""
    notes: tuple[str, ...] = ()
    """What the client has found to be amiss, for the job's status."""
    original: str = ""
    """The file that the script was copied from. Only clients use it, to tell at a retry whether that has changed."""
    ulimits: Ulimits | None = None
    """The submitter's soft limits. A client of 0.1.0 sends none."""
    checkout: str = ""
    """The top folder of the git checkout that the job was submitted from."""
    git: Git | None = None
    script_in_project: str = ""
    """The real path of the script, if the job is to run the one in its snapshot."""
    interactive: str = ""
    """For a job of ``spoolctl run``, its kind. It needs format 2, so that a daemon of 0.1.0 refuses it."""
    sbatch: tuple[Any, ...] | None = None
    """For a job of ``sbatch``, the fields of an ``SbatchCall``. It needs format 2 as well."""

    def encode(self) -> bytes:
        version = FORMAT if self.interactive or self.sbatch else 1
        return _encode({"format": version} | self._asdict() | {"options": self.options.spelled()}, "options are")

    @classmethod
    def read(cls, path: Path | str) -> "Submission":
        with _reading(os.path.basename(path)):
            return cls._decode(read_start(path, MAX_BYTES))

    @staticmethod
    @lru_cache(maxsize=4)
    def _decode(text: bytes) -> "Submission":
        data = json.loads(text)
        if data["format"] > FORMAT:
            raise SpoolError("the drop was made by a newer Spooler; restart the daemon and submit it again")
        return Submission(
            bytes.fromhex(data["environment"])[:32].hex(),
            int(data["umask"]) & 0o777,
            str(data["interpreter"]),
            parse_options(data["options"]),
            tuple(parse_options({"command": list(data["script"])}).command or ()) if data["script"] else (),
            (str(pool[0])[:32], parse_count(pool[1], least=1)) if (pool := data.get("pool")) else None,
            str(data.get("cwd_pattern", "")),
            tuple(map(tuple, data.get("shell_calls", ())[:_MOST_LISTED])),
            tuple(str(note)[:1000] for note in data.get("notes", ())[:_MOST_LISTED]),
            str(data.get("original", "")),
            Ulimits.from_json(limits) if (limits := data.get("ulimits")) else None,
            str(data.get("checkout", ""))[:_LONGEST_PATH],
            Git.checked(*git) if (git := data.get("git")) else None,
            str(data.get("script_in_project", ""))[:_LONGEST_PATH],
            str(data.get("interactive", ""))[:32],
            _checked_call(*call) if (call := data.get("sbatch")) else None,
        )


def _checked_call(
    flags: Mapping[str, object], directory: object, script: object, *switches: object
) -> tuple[object, ...]:
    texts = {str(name): str(value) for name, value in flags.items()}
    paths = str(directory)[:_LONGEST_PATH], str(script)[:_LONGEST_PATH]
    if len(texts) > _MOST_FLAGS or "\0" in (whole := "".join([*texts.values(), *paths])) or len(whole) > _LONGEST_FLAGS:
        raise SpoolError(f"the flags of sbatch are longer than {_LONGEST_FLAGS >> 10}K, or are not text")
    return texts, *paths, *map(bool, switches[:2])
