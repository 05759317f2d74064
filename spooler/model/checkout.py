"""What a job records of the git checkout that it was submitted from, and how to read a checkout's commit.

Nothing here runs git, since a repository's configuration can make git run code. So the daemon may use it too.
"""

import os
from functools import lru_cache
from typing import Any, NamedTuple

from spooler.model import following
from spooler.model.errors import SpoolError
from spooler.model.text import read_start

_MOST_LINE = 4096
_MOST_PACKED_REFS = 4 << 20
_HEX = frozenset("0123456789abcdef")


class Git(NamedTuple):
    """The state of a checkout at a submit."""

    commit: str | None = None
    """None before the first commit."""
    branch: str | None = None
    """None if no branch is checked out."""
    dirty: bool | None = None
    """Whether ``git status`` lists anything: a change, or a new file that is not ignored. None if git did not say."""

    @staticmethod
    @lru_cache(maxsize=64, typed=True)  # the daemon may hold a hundred thousand that are alike
    def checked(commit: Any, branch: Any, dirty: Any) -> "Git":
        """Makes one from values that a user may have written. It raises a ValueError for any that do not fit."""
        is_branch = branch is None or (type(branch) is str and len(branch) < _MOST_LINE)
        if not ((commit is None or is_commit(commit)) and is_branch and type(dirty) in (bool, type(None))):
            raise ValueError("git")
        return Git(commit, branch, dirty)

    def __str__(self) -> str:
        changes = {True: "dirty", False: "clean", None: "perhaps dirty"}[self.dirty]
        return f"{short(self.commit)}{f' on {self.branch}' if self.branch else ''}, {changes}"


def is_commit(text: object) -> bool:
    return type(text) is str and len(text) in (40, 64) and _HEX.issuperset(text)


def short(commit: str | None) -> str:
    return commit[:10] if commit else "no commit"


def root_of(path: str) -> str | None:
    """Returns the top folder of the checkout that holds ``path``, which need not exist. It is for clients only."""
    folder = os.path.realpath(path)
    while not (os.path.exists(f"{folder}/.git/HEAD") or os.path.isfile(f"{folder}/.git")):
        if (folder := os.path.dirname(folder)) == "/":
            return None
    return folder


def checkout_of(cwd: str | None, script: str = "") -> str | None:
    """Returns the top folder of the checkout in which a job runs, or else of its script's or the submitter's."""
    root = next(filter(None, map(root_of, filter(None, (cwd, script)))), None)
    return root or (None if cwd == os.getcwd() else root_of("."))


def git_folders(root: str) -> tuple[str, str]:
    """Returns the folder with a checkout's HEAD and index, and the one with its refs and objects.

    They differ in a worktree. There and in a submodule, ``.git`` is a file that names the first.
    """
    if following.is_dir(own := f"{root}/.git"):
        return own, own
    own = os.path.join(root, _first_line(own).removeprefix("gitdir: "))
    return own, os.path.join(own, _first_line(f"{own}/commondir"))


def head_of(root: str) -> Git:
    """Reads a checkout's commit and branch from its files. Both are None if the refs are kept in a reftable."""
    own, common = git_folders(root)
    head = _first_line(f"{own}/HEAD")
    if not head.startswith("ref: ") or head.endswith("/.invalid"):
        return Git(head if is_commit(head) else None)
    ref = head.removeprefix("ref: ")
    commit = _first_line(f"{common}/{ref}")
    if not commit:
        before, found, _ = _read(f"{common}/packed-refs", _MOST_PACKED_REFS).partition(f" {ref}\n")
        commit = before[before.rfind("\n") + 1 :] if found else ""
    return Git(commit if is_commit(commit) else None, ref.removeprefix("refs/heads/"))


def _first_line(path: str) -> str:
    return _read(path, _MOST_LINE).partition("\n")[0].rstrip("\r")


def _read(path: str, limit: int) -> str:
    try:
        return os.fsdecode(read_start(path, limit))
    except (OSError, ValueError, SpoolError):
        return ""
