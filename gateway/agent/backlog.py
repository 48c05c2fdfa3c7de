"""The writes of one call that its window has no room for. It belongs to the user's loop."""

import asyncio

from ..wire.frames import PIECE


class Backlog:
    """Writes leave in the order in which they were made, and each leaves whole or not at all.

    One write at a time is accepted: its writer goes on, and the rest of it leaves as credit comes.
    The others wait, and one that is cancelled meanwhile leaves no trace.
    """

    def __init__(self) -> None:
        self.has_last = False  # it has accepted the write that ends the response
        self._accepted = b""
        self._position = 0  # in `_accepted`
        self._waiting: dict[asyncio.Future[None], tuple[bytes, bool]] = {}

    @property
    def is_empty(self) -> bool:
        return self._position == len(self._accepted) and not self._waiting

    def add(self, data: bytes, more: bool) -> asyncio.Future[None]:
        """The future is done once `take` has accepted the write."""
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting[turn] = (data, more)
        turn.add_done_callback(lambda _: self._waiting.pop(turn, None))
        return turn

    def take(self, credit: int) -> list[bytes]:
        """The next pieces, of `credit` bytes at most."""
        pieces = []
        while True:
            while credit > 0 and self._position < len(self._accepted):
                piece = self._accepted[self._position : self._position + min(credit, PIECE)]
                self._position += len(piece)
                credit -= len(piece)
                pieces.append(piece)
            if self._position < len(self._accepted) or not self._waiting:
                return pieces
            turn = next(iter(self._waiting))
            data, more = self._waiting.pop(turn)
            if not turn.cancelled():
                turn.set_result(None)
                if not self.has_last:
                    self._accepted, self._position, self.has_last = data, 0, not more

    def cancel(self) -> None:
        for turn in self._waiting:
            turn.cancel()
