"""The number that a checkpoint or a row of metrics is filed under."""

from __future__ import annotations

import operator
from typing import SupportsIndex


def whole(step: SupportsIndex | None) -> int | None:
    try:
        return None if step is None else int(operator.index(step))
    except TypeError:
        raise TypeError(f"step = {step!r:.80} is not an integer; count batches or epochs, or leave it out") from None
