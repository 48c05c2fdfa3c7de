"""A request's body on its way to an agent, cut to fit the stream's window."""

from collections import deque
from typing import Any

from .frames import BULK_PIECE, PIECE, WINDOW


class SendBuffer:
    __slots__ = ("_credit", "_sent", "_unsent", "complete", "end_sent", "size")

    def __init__(self) -> None:
        self.size = 0  # of what is unsent
        self.complete = False  # the client has sent all of it
        self.end_sent = False
        self._unsent: deque[bytes] = deque()
        self._sent: list[bytes] | None = []  # for `rewind`; at most one window
        self._credit = WINDOW

    def add(self, data: bytes, end_stream: bool) -> None:
        if data:
            self._unsent.append(data)
            self.size += len(data)
        self.complete = end_stream

    def take_first(self) -> bytes:
        """What may travel in the frame that opens the stream."""
        if self._unsent and len(self._unsent[0]) < BULK_PIECE:
            return self.take()
        self.end_sent = self.complete and not self._unsent
        return b""

    def can_send(self) -> bool:
        return not self.end_sent and (self._credit > 0 if self._unsent else self.complete)

    def take(self) -> bytes:
        piece = self._unsent.popleft() if self._unsent else b""
        size = min(self._credit, PIECE)
        if len(piece) > size:
            # Views, so that cutting a large message does not copy the rest of it each time.
            view: Any = memoryview(piece)
            piece = view[:size]
            self._unsent.appendleft(view[size:])
        self._credit -= len(piece)
        self.size -= len(piece)
        if self._sent is not None and piece:
            self._sent.append(piece)
        self.end_sent = self.complete and not self._unsent
        return piece

    def add_credit(self, size: int) -> None:
        self._credit += size

    def forget_sent(self) -> None:
        """The agent has taken the request, so it will not be sent again."""
        self._sent = None

    def rewind(self) -> None:
        """Start over, for another stream."""
        assert self._sent is not None
        self._unsent.extendleft(reversed(self._sent))
        self.size += sum(map(len, self._sent))
        self._sent, self._credit, self.end_sent = [], WINDOW, False

    def clear(self) -> None:
        self._unsent.clear()
