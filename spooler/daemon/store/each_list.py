"""How the ledger keeps an ``each`` list: in blocks of lines, so that a task's start reads only one."""

import os
from collections.abc import Callable, Sequence
from typing import Any

_BLOCK = 64 << 10
_MOST_BLOCKS = 8192


def lines_to_a_block(lines: Sequence[str]) -> int:
    return max(1, _BLOCK // max(map(len, lines), default=1), -(-len(lines) // _MOST_BLOCKS))


class StoredList(Sequence[str]):
    """An ``each`` list that is in the ledger ahead of its job. Its rows have a negative key in place of an id."""

    def __init__(self, length: int, per_block: int, block: Callable[[int, int], list[str]]) -> None:
        self.key = -1 - int.from_bytes(os.urandom(6))
        self.per_block = per_block
        self._length = length
        self._block = block

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, line: Any) -> Any:
        block, index = divmod(range(self._length)[line], self.per_block)
        return self._block(self.key, block)[index]
