"""Sends copies of a request to other applications, without the client noticing."""

import asyncio
from collections.abc import Sequence

from gateway.errors import Failure
from gateway.request import Call, Head, Upstream

# Bounds on what slow mirrors can cost a worker.
MAX_COPIES = 128
COPY_TIMEOUT = 60.0


class Discard:
    """The client of a copy. It drops the answer, and drops the copy rather than slow the body."""

    def __init__(self, copies: set["Discard"]) -> None:
        self.call: Call | None = None
        self._copies = copies
        copies.add(self)

    def reply(self, head: Head | None, data: bytes, more: bool) -> None:
        if not more:
            self._copies.discard(self)

    def fail(self, failure: Failure) -> None:
        self._copies.discard(self)

    def has_room(self) -> bool:
        return True

    def pause_body(self) -> None:
        self._check = asyncio.get_running_loop().call_soon(self.abandon)

    def resume_body(self) -> None:
        self._check.cancel()

    def abandon(self) -> None:
        self._copies.discard(self)
        if self.call is not None:
            self.call.cancel()


class Mirrored:
    """An `Upstream` that passes the request to the real one, and to the copies after it."""

    def __init__(self, primary: Upstream, copies: Sequence[Discard]) -> None:
        self._primary = primary
        self._copies = copies
        self._calls = [copy.call for copy in copies if copy.call is not None]
        self._complete = self._started = False

    def feed(self, data: bytes, more: bool) -> None:
        self._complete = not more
        self._primary.feed(data, more)
        for call in self._calls:
            call.feed(data, more)

    def start(self) -> None:
        self._started = True
        self._primary.start()
        for call in self._calls:
            call.start()

    def resume(self) -> None:
        self._primary.resume()

    def hang_up(self) -> None:
        self._primary.hang_up()

    def cancel(self) -> None:
        self._primary.cancel()
        if not (self._complete and self._started):
            for copy in self._copies:
                copy.abandon()
