"""Input that waits to be parsed, so that one large read cannot hold up the loop.

A read can hold tens of thousands of empty frames or pipelined requests. Its connection parses it
in slices for a moment, and then takes turns with the other connections that are behind.
"""

import asyncio
from collections.abc import Callable
from time import monotonic

# At worst a few milliseconds of parsing.
SLICE = 4 * 1024
# Inside a body or a large frame, which is cheap to parse for as long as it lasts.
BULK_SLICE = 16 * 1024
MOMENT = 0.001
_SECONDS_PER_TURN = 0.005


class Backlog:
    __slots__ = ("_data", "_position", "size")

    def __init__(self) -> None:
        self.size = 0  # of the memory, which goes only with the last byte
        self._data = b""
        self._position = 0

    def append(self, data: bytes) -> None:
        self._replace(self._data[self._position :] + data)

    def prepend(self, data: bytes) -> None:
        self._replace(data + self._data[self._position :])

    def take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        piece = self._data[start : self._position]
        if self._position >= self.size:
            self.clear()
        return piece

    def clear(self) -> None:
        self._replace(b"")

    def _replace(self, data: bytes) -> None:
        self._data, self._position, self.size = data, 0, len(data)


class Turns:
    """The line of connections that are behind. Together they get a few milliseconds a turn."""

    def __init__(self) -> None:
        self._line: dict[Callable[[], None], None] = {}
        self._due = False

    def join(self, parse: Callable[[], None]) -> None:
        self._line[parse] = None
        self._run_soon()

    def _run_soon(self) -> None:
        if self._line and not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self._run)

    def _run(self) -> None:
        deadline = monotonic() + _SECONDS_PER_TURN
        try:
            while self._line and monotonic() < deadline:
                parse = next(iter(self._line))
                del self._line[parse]
                parse()
        finally:
            self._due = False
            self._run_soon()
