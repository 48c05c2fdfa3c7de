"""A `Downstream` for protocols that are written as coroutines: gRPC and ASGI."""

import asyncio
from collections import deque

from gateway.base.errors import Failure
from gateway.base.stream import ClientStream, Headers
from gateway.transport.memory import ITEM_COST, BufferAccount


class ResponseQueue:
    """Holds the response until the coroutine takes it."""

    def __init__(self, buffers: BufferAccount, loop: asyncio.AbstractEventLoop) -> None:
        self.stream: ClientStream | None = None
        self.status = 0  # until the head has come
        self.headers: Headers = ()
        self.failure: Failure | None = None
        self.ended = False
        self._buffers = buffers
        self._loop = loop  # Asking asyncio for it takes a system call, before Python 3.12.
        self._items: deque[bytes] = deque()
        self._size = 0
        self._sending = 0  # the item that was last taken counts until the next is asked for
        self._partial = 0  # of a message that is not yet whole
        self._reported = 0  # to the memory account
        self._arrived: asyncio.Future[None] | None = None
        self._reading_resumed: asyncio.Future[None] | None = None

    def on_response_head(
        self, status: int, headers: Headers, data: bytes, end_stream: bool
    ) -> None:
        self.status, self.headers = status, headers
        self.on_response_body(data, end_stream)

    def on_response_body(self, data: bytes, end_stream: bool) -> None:
        if data:
            self.put(data)
        self.wake(end_stream)

    def wake(self, end_stream: bool) -> None:
        """Tell the coroutine that more of the response has come."""
        self.ended = end_stream or self.failure is not None
        _resolve(self._arrived)

    def on_failure(self, failure: Failure) -> None:
        self.failure, self.ended = failure, True
        _resolve(self._arrived)

    def shed(self, failure: Failure) -> None:
        """The response is cut off, even if all of it had arrived."""
        self._drop_all()
        if self.stream is not None:
            self.stream.fail(failure)
        self.on_failure(failure)

    def is_writable(self) -> bool:
        return not self._items or self._buffers.has_room(self._size)

    def pause_reading(self) -> None:
        if self._reading_resumed is None:
            self._reading_resumed = self._loop.create_future()

    def resume_reading(self) -> None:
        _resolve(self._reading_resumed)
        self._reading_resumed = None

    def put(self, item: bytes) -> None:
        if self.failure is None:
            self._items.append(item)
            self._size += len(item) + ITEM_COST
            self._report_size()

    def hold_partial(self, size: int) -> None:
        """Count a message of the response that is not yet whole."""
        if size != self._partial and self.failure is None:
            self._partial = size
            self._report_size()

    async def wait_until_reading(self) -> None:
        if self._reading_resumed is not None:
            await self._reading_resumed

    def arrival(self) -> asyncio.Future[None]:
        self._arrived = self._loop.create_future()
        return self._arrived

    @property
    def is_drained(self) -> bool:
        return self.ended and not self._items

    async def take(self) -> bytes | None:
        """The next item, or None after the last."""
        if self._sending:
            self._sending = 0
            self._report_size()
        while not self._items:
            if self.ended:
                return None
            await self.arrival()
        item = self._items.popleft()
        self._sending = len(item) + ITEM_COST
        self._size -= self._sending
        if not self._items and not self.ended and self.stream is not None:
            self.stream.resume_writing()
        return item

    def close(self) -> None:
        """The coroutine is done, one way or another."""
        if self.stream is not None and not self.ended:
            self.stream.on_client_gone()
        self.stream = None
        if self._reported:
            self._drop_all()

    def _drop_all(self) -> None:
        self._items.clear()
        self._size = self._sending = self._partial = 0
        self._report_size()

    def _report_size(self) -> None:
        self._reported = self._size + self._sending + self._partial
        self._buffers.hold_response(self, self._reported)


def _resolve(future: asyncio.Future[None] | None) -> None:
    if future is not None and not future.done():
        future.set_result(None)
