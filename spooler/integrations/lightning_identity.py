"""Names a Lightning fit, so that a later attempt of its job finds that fit's checkpoint and no other's.

Two fits that get one name are told apart only by their order, which may differ between attempts. So all that a search
or a loop can vary counts. Left out is what the same fit has anew in each attempt: times, and the scratch folder.
"""

import contextlib
import hashlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

_DATE_AND_TIME = r"(?<!\d)20\d\d-?[01]\d-?[0-3]\d[T_/ -][0-2]\d[-:_]?[0-5]\d(?:[-:_]?[0-5]\d(?:[._-]\d{6})?)?(?!\d)"


def kind_of(model: Any, given: str | None) -> str:
    """Returns a file name made from the name given, or else from the script, its arguments and the model's hparams."""
    label = given or type(model).__name__
    facts = given or _steady([os.path.basename(sys.argv[0]), *sys.argv[1:], model.hparams])
    return re.sub(r"\W", "_", label)[:50] + "-" + hashlib.sha256(ascii(facts).encode()).hexdigest()[:8]


def _steady(value: object) -> object:
    """Returns a value as plain data. Any other object counts by its class, since its repr may hold its address."""
    if isinstance(value, str | os.PathLike):
        scratch = os.environ.get("SLURM_TMPDIR")
        return re.sub(_DATE_AND_TIME, "", str(value).replace(scratch, "") if scratch else str(value))
    if isinstance(value, int | float):
        return value
    with contextlib.suppress(Exception):  # Hydra's configuration raises for a value that is missing
        if isinstance(value, Mapping):
            return sorted(f"{_steady(key)}={_steady(item)}" for key, item in value.items())
        if isinstance(value, Sequence):
            return [_steady(item) for item in value]
    return getattr(value, "__qualname__", type(value).__name__)
