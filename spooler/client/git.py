"""Asks git about the submitter's checkout, without letting it hold up the submit.

Git runs beside the submit's own work, and takes no lock. If it has not answered in time, the commit and the branch are
read from the checkout's files, and whether it is dirty stays unknown.
"""

import contextlib
import os
import select
import time
from collections.abc import Iterable
from typing import NamedTuple

from spooler.model.checkout import Git, git_folders, head_of, is_commit, root_of

PATIENCE = 0.5
"""Seconds from its start. Git needs a hundredth of that, unless the machine is very busy."""
_PATIENCE_IF_LARGE = 0.05
_LARGE_INDEX = 1 << 20  # about 10,000 files
_WATCHED_INDEX = 200 << 10  # beyond about 2,000 files, a stat of each would take longer than a submit
_ASK_EVERY = 2.0
_TIMESTAMP_RESOLUTION = 50_000_000  # nanoseconds within which a second edit might leave a file's times as they are
_STATUS = "status", "--porcelain=v2", "--branch", "--untracked-files=normal", "--no-ahead-behind", "--no-renames"
_OF_ANOTHER_CHECKOUT = b"GIT_DIR", b"GIT_WORK_TREE", b"GIT_INDEX_FILE", b"GIT_COMMON_DIR"  # git sets them for its hooks


class GitFailed(Exception):
    """Git is not installed, has failed, or has not answered in time."""


class GitCommand:
    """A git command that is running in a checkout. ``subprocess`` would take longer to import than git takes to run."""

    def __init__(self, root: str, *words: str) -> None:
        self._began, self._pid, self._problem = time.monotonic(), 0, ""
        env = {name: value for name, value in os.environb.items() if name not in _OF_ANOTHER_CHECKOUT}
        (self._stdout, stdout), (self._stderr, stderr) = os.pipe(), os.pipe()
        try:
            self._pid = os.posix_spawnp(
                "git",
                ["git", "--no-optional-locks", "-c", "core.fsmonitor=", "-C", root, *words],
                env,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, stdout, 1),
                    (os.POSIX_SPAWN_DUP2, stderr, 2),
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                ],
                setpgroup=0,
            )
        except OSError as error:
            self._problem = f"git cannot be run: {error.strerror}"
        finally:
            os.close(stdout)
            os.close(stderr)

    def lower_priority(self) -> None:
        with contextlib.suppress(OSError):
            if self._pid:
                os.setpriority(os.PRIO_PGRP, self._pid, 19)

    def output(self, patience: float) -> bytes:
        """Returns all that it printed, if it succeeds within so many seconds of its start."""
        parts: dict[int, list[bytes]] = {self._stdout: [], self._stderr: []}
        pipes, still_open = select.poll(), len(parts)
        for pipe in parts:
            pipes.register(pipe)
        try:
            while still_open and (ready := pipes.poll(max(0, self._began + patience - time.monotonic()) * 1000)):
                for pipe, _ in ready:
                    parts[pipe].append(data := os.read(pipe, 1 << 16))
                    if not data:
                        pipes.unregister(pipe)
                        still_open -= 1
        finally:
            has_succeeded = self.close(has_ended=not still_open)
        if not has_succeeded:
            said = os.fsdecode(b"".join(parts[self._stderr])).partition("\n")[0]
            raise GitFailed(self._problem or (f"git gave no answer in {patience:g}s" if still_open else f"git: {said}"))
        return b"".join(parts[self._stdout])

    def close(self, has_ended: bool = False) -> bool:
        """Kills it unless it has ended, and returns whether it succeeded."""
        os.close(self._stdout)
        os.close(self._stderr)
        with contextlib.suppress(ChildProcessError, ProcessLookupError):  # the program may reap its children itself
            if self._pid and has_ended:
                return os.waitpid(self._pid, 0)[1] == 0
            if self._pid:
                import _thread

                os.killpg(self._pid, 9)
                _thread.start_new_thread(_reap, (self._pid,))  # on a hung filesystem, even that may not end it
        return False


def _reap(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)


class _Answer(NamedTuple):
    """What git last said of a checkout in this process."""

    git: Git
    at: float
    stamps: dict[bytes, int]
    """The paths whose change could change the answer, with their times from before git was asked. It may be empty."""


_answers: dict[str, _Answer] = {}
_asked_early: dict[str, GitCommand] = {}


def ask_early() -> None:
    """Starts git on the current directory's checkout, so that it runs while ``spoolctl submit`` is being imported."""
    with contextlib.suppress(OSError):
        if root := root_of("."):
            _asked_early[root] = _ask_status(root)


def drop_early_question() -> None:
    """Ends the git of ``ask_early``, if the submit has not used it."""
    while _asked_early:
        _asked_early.popitem()[1].close()


def state_of(root: str, patience: float | None = None) -> Git:
    """Returns the present state of a checkout. With ``patience``, git always gets so many seconds.

    A loop of submits does not run git each time. In a small checkout the last answer holds while nothing has been
    touched. In any other, git is asked only now and then, and the jobs in between do not know if it is dirty.
    """
    head, last = head_of(root), _answers.get(root)
    is_recent = last and time.monotonic() < last.at + _ASK_EVERY
    may_hold = is_recent or (last and not last.git.dirty)  # the removal of an untracked file is not watched
    if last and may_hold and last.stamps and last.git[:2] == head[:2] and last.stamps == _stamps(last.stamps):
        return last.git
    index, size = _index_of(root)
    is_slow = last and (size > _WATCHED_INDEX or last.git.dirty is None)
    if is_slow and is_recent and not patience:
        return head
    patience = patience or (_PATIENCE_IF_LARGE if size > _LARGE_INDEX else PATIENCE)
    stamps, git = dict[bytes, int](), head
    with contextlib.suppress(GitFailed):
        files, folders = _watched(root, index, patience) if last and not is_slow else ({}, {})
        settled_ns = time.time_ns() - _TIMESTAMP_RESOLUTION
        git = _parse_status((_asked_early.pop(root, None) or _ask_status(root)).output(patience))
        stamps = files if git.dirty else files | folders  # a new file matters only to a clean checkout
        if max(stamps.values(), default=0) > settled_ns:
            stamps = {}
    _answers[root] = _Answer(git, time.monotonic(), stamps)
    return git


def _watched(root: str, index: str, patience: float) -> tuple[dict[bytes, int], dict[bytes, int]]:
    """Returns the change times of the index and the tracked files, and of the folders that git does not ignore."""

    def listed(*flags: str) -> list[bytes]:
        names = GitCommand(root, "ls-files", "-z", *flags).output(patience).split(b"\0")[:-1]
        return [b"%s/%s" % (os.fsencode(root), name) for name in names]

    tracked, others = listed("--recurse-submodules"), listed("--others", "--directory", "--exclude-standard")
    folders = {os.fsencode(root), *map(os.path.dirname, tracked + others)}
    while above := {os.path.dirname(folder) for folder in folders if len(folder) > len(os.fsencode(root))} - folders:
        folders |= above
    return _stamps([os.fsencode(index), *tracked]), _stamps(folders)


def _index_of(root: str) -> tuple[str, int]:
    """Returns the path of git's index, and its size, which tells how many files the checkout has."""
    path = f"{git_folders(root)[0]}/index"
    return path, os.stat(path).st_size if os.path.exists(path) else 0


def _ask_status(root: str) -> GitCommand:
    command = GitCommand(root, *_STATUS)
    if _index_of(root)[1] > _LARGE_INDEX:  # its twenty threads would take the cores from the submit
        command.lower_priority()
    return command


def _stamps(paths: Iterable[bytes]) -> dict[bytes, int]:
    stamps = {}
    for path in paths:
        try:
            stamps[path] = os.lstat(path).st_ctime_ns
        except OSError:
            stamps[path] = 0
    return stamps


def _parse_status(output: bytes) -> Git:
    lines = os.fsdecode(output).split("\n")[:-1]
    headers = dict(line[2:].partition(" ")[::2] for line in lines if line.startswith("# "))
    commit, branch = headers.get("branch.oid"), headers.get("branch.head")
    if not commit:
        raise GitFailed("git status named no commit")
    is_dirty = not all(line.startswith("# ") for line in lines)
    return Git(commit if is_commit(commit) else None, None if branch == "(detached)" else branch, is_dirty)
