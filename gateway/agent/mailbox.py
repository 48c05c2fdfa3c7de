"""Hands items to an event loop, waking it once per batch and not once per item."""

import asyncio
import contextvars
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Mailbox(Generic[T]):
    """Bounded by its senders: each slot, and each byte of a window, adds at most one item."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, deliver: Callable[[list[T]], None], same_thread: bool
    ) -> None:
        self._schedule = loop.call_soon if same_thread else loop.call_soon_threadsafe
        self._deliver = deliver
        self._items: list[T] = []
        self._scheduled = False
        # Otherwise one request's context would leak into the tasks of the whole batch.
        self._context = contextvars.Context()

    def post(self, item: T) -> None:
        self._items.append(item)
        if not self._scheduled:
            self._scheduled = True
            self._schedule(self.drain, context=self._context)

    def drain(self) -> None:
        # Cleared first, so that an item posted meanwhile is taken now or schedules another drain.
        self._scheduled = False
        items = self._items.copy()
        del self._items[: len(items)]  # and no more, as the other thread may have appended
        self._deliver(items)
