"""Keeps the checkpoint with the best score as ``checkpoints/best.pkl``.

A checkpoint's score is a last line of its file, after the pickle, where ``pickle.load`` does not look. So one rename
changes both, and every attempt and every rank compares with the same score.
"""

from __future__ import annotations

import math
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ..system import disk

_NAME = "best.pkl"
_LAST_LINE = rb"\n(minimize|maximize)=(nan|-?inf|-?[0-9.]+(?:e[-+][0-9]+)?)\n\Z"
_LONGEST_LINE = 64


class Score(NamedTuple):
    """A checkpoint's score. ``goal`` is "minimize" or "maximize"."""

    goal: str
    value: float

    def encode(self) -> bytes:
        return f"\n{self.goal}={self.value!r}\n".encode()

    def beats(self, other: Score | None) -> bool:
        """A tie keeps the earlier checkpoint, and NaN is never the best."""
        if other is None:
            return not math.isnan(self.value)
        return self.value < other.value if self.goal == "minimize" else self.value > other.value


def score_of(minimize: Any, maximize: Any) -> Score | None:
    if minimize is not None and maximize is not None:
        raise TypeError("give minimize or maximize, not both")
    goal, value = ("minimize", minimize) if maximize is None else ("maximize", maximize)
    if value is None:
        return None
    try:
        number = value.item() if hasattr(value, "item") else value  # a tensor, which may still have its gradient
        if not isinstance(number, (bool, str, bytes)):
            return Score(goal, float(number))
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TypeError(f"{goal} = {value!r:.80} is not a number; give the score itself, as in {goal}=0.25")


def check_same_goal(folder: Path, score: Score) -> None:
    if (best := _best_score(folder)) and best.goal != score.goal:
        raise ValueError(f"{folder / _NAME} was chosen by {best.goal}, not {score.goal}; delete it to start anew")


def keep_if_better(draft: Path, score: Score) -> None:
    """Makes a finished, synced draft the best checkpoint if its score is. The caller holds the folder's lock."""
    folder = draft.parent
    if not score.beats(_best_score(folder)):
        return
    second = draft.with_suffix(".best.new")
    try:
        try:
            os.link(draft, second)
        except OSError:  # the filesystem has no hard links
            shutil.copyfile(draft, second)
            disk.sync(str(second))
        os.rename(second, folder / _NAME)
    finally:
        second.unlink(missing_ok=True)
    disk.sync(str(folder))


def open_in(folder: Path, opener: Callable[[str], BinaryIO]) -> BinaryIO:
    try:
        return opener(str(folder / _NAME))
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{folder} has no best checkpoint; give save_checkpoint a score, as minimize= or maximize="
        ) from None


def _best_score(folder: Path) -> Score | None:
    try:
        with open(folder / _NAME, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST_LINE))
            line = re.search(_LAST_LINE, file.read())
    except FileNotFoundError:
        return None
    return Score(line[1].decode(), float(line[2])) if line else None
