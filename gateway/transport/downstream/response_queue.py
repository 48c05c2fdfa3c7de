"""A `Downstream` for protocols that are written as coroutines: gRPC and ASGI."""

import asyncio
from collections import deque

from gateway.base.errors import Failure
from gateway.base.request import Call, ResponseHead
from gateway.transport.buffers import BufferAccount


class ResponseQueue:
    """Holds the response until the coroutine takes it."""

    def __init__(self, budget: BufferAccount) -> None:
        self.call: Call | None = None
        self.head: ResponseHead | None = None
        self.failure: Failure | None = None
        self.ended = False
        self._budget = budget
        self._items: deque[bytes] = deque()
        self._size = 0
        self._arrived: asyncio.Future[None] | None = None
        self._body_welcome: asyncio.Future[None] | None = None

    def reply(self, head: ResponseHead | None, data: bytes, more: bool) -> None:
        self.head = self.head or head
        if data:
            self.put(data)
        self.ended = not more
        _resolve(self._arrived)

    def fail(self, failure: Failure) -> None:
        self.failure, self.ended = failure, True
        _resolve(self._arrived)

    def is_writable(self) -> bool:
        return not self._items or self._budget.welcomes_more(self._size)

    def pause_reading(self) -> None:
        if self._body_welcome is None:
            self._body_welcome = asyncio.get_running_loop().create_future()

    def resume_reading(self) -> None:
        _resolve(self._body_welcome)
        self._body_welcome = None

    def put(self, item: bytes) -> None:
        self._items.append(item)
        self._count(len(item))

    async def body_is_welcome(self) -> None:
        if self._body_welcome is not None:
            await self._body_welcome

    def arrival(self) -> asyncio.Future[None]:
        self._arrived = asyncio.get_running_loop().create_future()
        return self._arrived

    @property
    def is_spent(self) -> bool:
        return self.ended and not self._items

    async def take(self) -> bytes | None:
        """The next item, or None after the last."""
        while not self._items:
            if self.ended:
                return None
            await self.arrival()
        item = self._items.popleft()
        self._count(-len(item))
        if not self._items and not self.ended and self.call is not None:
            self.call.resume()
        return item

    def close(self) -> None:
        """The coroutine is done, one way or another."""
        if self.call is not None and not self.ended:
            self.call.cancel()
        self.call = None
        self._items.clear()
        self._count(-self._size)

    def _count(self, size: int) -> None:
        self._size += size
        self._budget.response_bytes += size


def _resolve(future: asyncio.Future[None] | None) -> None:
    if future is not None and not future.done():
        future.set_result(None)
