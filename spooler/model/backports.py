"""The names that the client needs from Python 3.11's standard library, in a form that 3.10 has too.

``spoolctl submit`` imports this, so it loads no package that a submit does not need already.
"""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

__all__ = ["Self", "StrEnum", "dataclass_transform"]

if sys.version_info >= (3, 11):
    from enum import StrEnum
    from typing import Self, dataclass_transform
else:
    from enum import Enum

    class StrEnum(str, Enum):
        """An enum whose members are their values as text, also when printed. ``auto()`` is the name in lower case."""

        __str__ = str.__str__

        @staticmethod
        def _generate_next_value_(name: str, start: int, count: int, last_values: list[Any]) -> str:
            return name.lower()

    if TYPE_CHECKING:
        from typing_extensions import Self, dataclass_transform
    else:  # only type checkers act on these two, and importing typing_extensions would slow a submit by a tenth
        Self = Any

        def dataclass_transform(**_: object) -> Callable[[type], type]:
            return lambda cls: cls
