"""A call's arguments as bytes. They are copied at `.remote()`, all but other calls' results."""

from typing import Any

from ...ray_compat.handles.inbox import Inbox
from ...ray_compat.handles.result import RESPONSES, inbox_of
from ...ray_compat.handles.values import MAX_INLINE, NotCarried, encode, pack


class Arguments:
    __slots__ = ("_keywords", "_positional", "_size", "awaited")

    def __init__(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """Raises `NotCarried`."""
        self.awaited: list[Inbox] = []
        self._size = 0
        self._positional = [self._encode(value) for value in arguments]
        self._keywords = {name: self._encode(value) for name, value in keywords.items()}

    def join(self) -> bytes:
        """Once each of `awaited` is readable. Raises `NotCarried`."""
        positional, keywords = self._positional, self._keywords
        self._positional, self._keywords = [], {}
        if self.awaited:
            self.awaited = []
            positional = [_resolve(value) for value in positional]
            keywords = {name: _resolve(value) for name, value in keywords.items()}
        return pack((positional, keywords))

    def _encode(self, value: Any) -> bytes | Inbox:
        if isinstance(value, RESPONSES):
            self.awaited.append(inbox := inbox_of(value))
            return inbox
        encoded = encode(value)
        self._size += len(encoded)
        if self._size > MAX_INLINE:
            raise NotCarried("large")
        return encoded


def _resolve(value: bytes | Inbox) -> bytes:
    """Only a plain result is passed on. Serve has its own ways with errors and references."""
    if isinstance(value, bytes):
        return value
    if value.items and type(item := value.items[0][0]) is bytes:
        return item
    raise NotCarried("response_argument")
