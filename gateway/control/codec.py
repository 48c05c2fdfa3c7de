"""Control messages on a channel: each is a map, whose `type` names its class."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, get_args

import msgspec

from gateway.wire.channel import Channel


class Message(msgspec.Struct, tag_field="type"):
    """A reader ignores fields that it does not know, so a new field needs a default."""


M = TypeVar("M", bound=Message)


def encode(message: msgspec.Struct) -> Any:
    """Plain data, for msgpack."""
    return msgspec.to_builtins(message, builtin_types=(bytes,))


def sender(channel: Channel) -> Callable[[Message], None]:
    return lambda message: channel.send(encode(message))


class Reader(Generic[M]):
    """A channel's `on_frame`. It skips the types of message that a later release may add."""

    def __init__(self, union: Any, on_message: Callable[[M], None]) -> None:
        """`union` holds the classes that this end takes."""
        self._classes = {cls.__struct_config__.tag: cls for cls in get_args(union) or [union]}
        self._on_message = on_message

    def __call__(self, frame: Any) -> None:
        if cls := self._classes.get(frame["type"]):
            self._on_message(msgspec.convert(frame, cls))
