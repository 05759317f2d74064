"""Typed messages for the control socket, which turn into JSON and back by their annotations.

This is not done with dataclasses or msgspec because ``spoolctl submit`` imports it, and either would make that command
a tenth slower.
"""

import binascii
import json
from collections.abc import Callable, Iterator
from types import GenericAlias, NoneType, UnionType
from typing import Any, ClassVar, Generic, TypeVar, get_args, get_origin

from spooler.model.backports import Self, dataclass_transform
from spooler.model.history import HistoryEntry
from spooler.model.status import Status

Redact = Callable[[Status], Status]


@dataclass_transform(kw_only_default=True)
class Message:
    """A record whose annotated fields are the keys of a JSON object. It is made with keywords, like a dataclass."""

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def to_json(self, redact: Redact = lambda status: status) -> dict[str, Any]:
        """Every status in the message passes through ``redact``."""
        return {name: _encode(getattr(self, name), redact) for name in type(self).__annotations__}

    def json_pieces(self, redact: Redact) -> Iterator[str]:
        """Yields the text of ``to_json`` with each item of a list as a piece, so that the daemon can pause between."""
        yield "{"
        for index, name in enumerate(type(self).__annotations__):
            key, value = f'{", " * bool(index)}"{name}": ', getattr(self, name)
            if not isinstance(value, list):
                yield key + json.dumps(_encode(value, redact))
                continue
            yield key + "["
            yield from (", " * bool(at) + json.dumps(_encode(item, redact)) for at, item in enumerate(value))
            yield "]"
        yield "}"

    @classmethod
    def from_json(cls, data: Any) -> Self:
        """Raises a TypeError, a ValueError or a KeyError for data of the wrong shape.

        Unknown keys are passed over and missing ones take their defaults, so that releases understand each other.
        """
        wanted = {name: kind for name, kind in cls.__annotations__.items() if name in data or not hasattr(cls, name)}
        return cls(**{name: _decode(kind, data[name]) for name, kind in wanted.items()})


_Reply = TypeVar("_Reply", bound=Message)


class SocketRequest(Message, Generic[_Reply]):
    """A message from a client. A subclass names its reply's type in brackets, and its name on the wire as ``ask``."""

    ask: ClassVar[str]
    reply_type: ClassVar[type[Message]]

    # Generic's own versions of these two take longer than making the class, and every command makes dozens.
    def __class_getitem__(cls, reply_type: type[Message]) -> GenericAlias:
        return GenericAlias(cls, reply_type)

    def __init_subclass__(cls, ask: str) -> None:
        cls.ask = ask
        (cls.reply_type,) = vars(cls)["__orig_bases__"][0].__args__


def _encode(value: Any, redact: Redact) -> Any:
    if isinstance(value, Status):
        return redact(value).to_json()
    if isinstance(value, HistoryEntry):
        return value._asdict()
    if isinstance(value, Message):
        return value.to_json(redact)
    if isinstance(value, list):
        return [_encode(item, redact) for item in value]
    return binascii.b2a_base64(value, newline=False).decode() if isinstance(value, bytes) else value


def _decode(kind: Any, value: Any) -> Any:
    if kind is Status:
        return Status.from_json(value)
    if kind is HistoryEntry:
        return HistoryEntry(**{name: value[name] for name in HistoryEntry._fields if name in value})
    if kind is bytes:
        return binascii.a2b_base64(value)
    origin, parts = get_origin(kind), get_args(kind)
    if origin is list:
        return [_decode(parts[0], item) for item in _checked(value, list)]
    if origin is tuple:
        return tuple(_decode(*pair) for pair in zip(parts, _checked(value, list), strict=True))
    if origin is UnionType:  # of plain values only
        return _checked(value, *parts)
    if origin is None and issubclass(kind, Message):
        return kind.from_json(value)
    return _checked(value, origin or kind)


def _checked(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds and not (type(value) is int and float in kinds):
        names = ("null" if kind is NoneType else kind.__name__ for kind in kinds)
        raise TypeError(f"{type(value).__name__} in place of {' or '.join(names)}")
    return value
