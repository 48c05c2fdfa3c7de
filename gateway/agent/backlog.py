"""The writes of one call that its window has no room for. It belongs to the user's loop."""

import asyncio

from ..wire.frames import PIECE


class Backlog:
    """Writes leave in the order in which they were made, and each leaves whole or not at all.

    One write at a time is accepted: its writer goes on, and the rest of it leaves as credit comes.
    The others wait for their turns. The writer itself calls `accept`, so a write that is cancelled
    leaves no trace, even if its turn had just come.
    """

    def __init__(self) -> None:
        self.has_last = False  # it has accepted the write that ends the response
        self._accepted = b""
        self._position = 0  # in `_accepted`
        self._turns: dict[asyncio.Future[None], None] = {}

    @property
    def is_empty(self) -> bool:
        return self._position == len(self._accepted) and not self._turns

    def join(self) -> asyncio.Future[None]:
        """The turn is done once `take` has emptied all before it. Call `leave` in any case."""
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._turns[turn] = None
        return turn

    def accept(self, data: bytes, more: bool) -> None:
        if not self.has_last:
            self._accepted, self._position, self.has_last = data, 0, not more

    def leave(self, turn: asyncio.Future[None]) -> None:
        del self._turns[turn]

    def take(self, credit: int) -> list[bytes]:
        """The next pieces, of `credit` bytes at most."""
        pieces = []
        while credit > 0 and self._position < len(self._accepted):
            piece = self._accepted[self._position : self._position + min(credit, PIECE)]
            self._position += len(piece)
            credit -= len(piece)
            pieces.append(piece)
        if self._position == len(self._accepted) and self._turns:
            turn = next(iter(self._turns))
            if not turn.done():
                turn.set_result(None)
        return pieces

    def cancel(self) -> None:
        for turn in self._turns:
            turn.cancel()
