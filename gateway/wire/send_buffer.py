"""A request's body on its way to an agent, cut to fit the stream's window."""

from collections import deque
from typing import Any

from .frames import BULK_PIECE, PIECE, WINDOW

# Pieces smaller than this are joined, or a flood of tiny ones would cost many times their size.
_JOIN_BELOW = 1024


class SendBuffer:
    __slots__ = ("_credit", "_cut", "_sent", "_unsent", "complete", "end_sent", "size")

    def __init__(self) -> None:
        self.size = 0  # of what is unsent
        self.complete = False  # the client has sent all of it
        self.end_sent = False
        self._unsent: deque[bytes] = deque()
        self._cut = 0  # bytes that were taken from the first unsent piece, which keeps them alive
        self._sent: list[bytes] | None = []  # for `rewind`; at most one window
        self._credit = WINDOW

    @property
    def held_bytes(self) -> int:
        """The memory that it takes."""
        kept = WINDOW - self._credit if self._sent else 0
        return self.size + max(kept, self._cut)

    def add(self, data: bytes, end_stream: bool) -> None:
        if data:
            _append(self._unsent, data)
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
            self._cut += size
        else:
            self._cut = 0
        self._credit -= len(piece)
        self.size -= len(piece)
        if self._sent is not None and piece:
            _append(self._sent, piece)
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
        self._sent, self._credit, self._cut, self.end_sent = [], WINDOW, 0, False

    def clear(self) -> None:
        self._unsent.clear()
        self._sent, self.size, self._cut = None, 0, 0


def _append(pieces: deque[bytes] | list[bytes], piece: bytes) -> None:
    if pieces and len(pieces[-1]) + len(piece) < _JOIN_BELOW:
        pieces[-1] = b"".join((pieces[-1], piece))
    else:
        pieces.append(piece)
