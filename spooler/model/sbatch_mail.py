"""Translates ``--mail-type`` and ``--mail-user``."""

import re

from spooler.model.errors import quote
from spooler.model.notify import Occasion

_OCCASIONS = {
    "NONE": (),
    "BEGIN": (Occasion.START,),
    "END": (Occasion.END,),
    "FAIL": (Occasion.FAIL,),
    "ALL": (Occasion.START, Occasion.END),
    **dict.fromkeys(("TIME_LIMIT", "TIME_LIMIT_90"), (Occasion.LIMIT,)),
}
_ADDRESS = re.compile(r"[\w.+=-]{1,64}(@[\w.-]{1,200})?", re.ASCII)
_MOST_ADDRESSES = 5


def translate_mail(types: str, users: str, notes: list[str]) -> tuple[str, str]:
    """Returns the addresses and the occasions, each with commas between. No address means the job's owner."""
    words = re.findall(r"[^\s,]+", types.upper())
    if unknown := [word for word in words if word not in _OCCASIONS]:
        notes.append(f"#SBATCH --mail-type {quote(','.join(unknown))} has no effect here")
    occasions = dict.fromkeys(occasion for word in words for occasion in _OCCASIONS.get(word, ()))
    addresses = re.findall(r"[^\s,]+", users)
    if occasions and (len(addresses) > _MOST_ADDRESSES or not all(map(_ADDRESS.fullmatch, addresses))):
        notes.append(f"no mail is sent, since --mail-user {quote(users)} is not up to {_MOST_ADDRESSES} addresses")
        return "", ""
    return (",".join(addresses), ",".join(occasions)) if occasions else ("", "")
