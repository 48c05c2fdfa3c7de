"""Passes work between threads: batches to another event loop, and a generator's items to ours."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import AsyncGenerator, Callable, Generator
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from anyio import to_thread

logger = logging.getLogger("ray.serve")

T = TypeVar("T")

_END = object()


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


async def iterate_in_thread(
    start: Callable[[], Generator[Any, None, Any]],
) -> AsyncGenerator[Any, None]:
    """Calls `start`, and runs and closes its generator, all on one thread and in one context.

    A generator may hold what belongs to a thread, such as a sqlite connection. It advances only
    when its next item is awaited. Close the result with `aclosing`, or the thread waits on.
    """
    loop = asyncio.get_running_loop()
    wanted: SimpleQueue[asyncio.Future[Any] | None] = SimpleQueue()
    # AnyIO's pool, because Serve sizes that one by `max_ongoing_requests`.
    thread = loop.create_task(to_thread.run_sync(_produce, start, wanted))
    try:
        while True:
            wanted.put(next_item := loop.create_future())
            item, error = await next_item
            if error is not None:
                raise error
            if item is _END:
                return
            yield item
    finally:
        wanted.put(None)
        # As in Serve, a thread that is stuck in user code keeps no slot and no place in the pool.
        thread.cancel()


def _produce(
    start: Callable[[], Generator[Any, None, Any]],
    wanted: "SimpleQueue[asyncio.Future[Any] | None]",
) -> None:
    generator = None
    while (future := wanted.get()) is not None:
        item = error = None
        try:
            if generator is None:
                generator = start()
            item = next(generator, _END)
        except BaseException as raised:
            error = raised
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            future.get_loop().call_soon_threadsafe(_deliver, future, item, error)
    try:
        if generator is not None:
            generator.close()
    except Exception:
        logger.exception("A generator failed while it was being closed.")


def _deliver(future: "asyncio.Future[Any]", item: Any, error: BaseException | None) -> None:
    if not future.done():
        future.set_result((item, error))
    elif error is not None:
        logger.error("A generator failed after its request had ended.", exc_info=error)
