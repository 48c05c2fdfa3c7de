"""What has come back of one handle call. The router's loop writes, and any thread reads."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Final, NamedTuple

# Of a stream's items that nobody has read. Beyond it, the callee's generator is paused.
_MAX_UNREAD: Final = 4 * 1024 * 1024

Condition = Callable[["Inbox"], bool]


class Raised(NamedTuple):
    """The callee's exception."""

    encoded: bytes


class Inbox:
    """An item is an encoded value, a `Raised`, or an `ObjectRef` to either."""

    __slots__ = (
        "_read",
        "_waiters",
        "_written",
        "assigned",
        "ended",
        "failure",
        "items",
        "on_room",
        "routed",
    )

    def __init__(self) -> None:
        self.items: deque[tuple[Any, int]] = deque()  # each with its size
        self.assigned = False  # it has left the queue for a replica
        self.ended = False
        self.failure: BaseException | None = None  # why it ended early
        self.routed: Any = None  # Serve's own response, if its router took the call after all
        self.on_room: Callable[[], None] | None = None
        self._waiters: deque[tuple[Condition, Callable[[], None]]] = deque()
        self._written = self._read = 0

    # For the writer. Nobody wakes until `notify`.

    def add(self, item: Any, size: int) -> None:
        self._written += size
        self.items.append((item, size))

    def has_room(self, on_room: Callable[[], None]) -> bool:
        """If not, a reader calls `on_room` once there is."""
        self.on_room = on_room  # Set first, since a reader may empty the inbox at any moment.
        if self._written - self._read < _MAX_UNREAD:
            self.on_room = None
            return True
        return False

    def notify(self) -> None:
        waiters = self._waiters
        for waiter in waiters.copy() if waiters else ():
            if waiter[0](self) and self._remove(waiter):
                waiter[1]()

    # For readers

    def is_assigned(self) -> bool:
        return self.assigned or self.ended

    def is_readable(self) -> bool:
        return self.ended or bool(self.items)

    def take(self) -> Any:
        """Raises `IndexError` if there is nothing."""
        item, size = self.items.popleft()
        self._read += size
        if (on_room := self.on_room) and self._written - self._read < _MAX_UNREAD // 2:
            self.on_room = None
            on_room()
        return item

    def when(self, condition: Condition, callback: Callable[[], None]) -> Any:
        """Call it once, on either thread."""
        waiter = (condition, callback)
        self._waiters.append(waiter)
        if condition(self) and self._remove(waiter):
            callback()
        return waiter

    async def wait(self, condition: Condition) -> None:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[None] = loop.create_future()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # That loop has closed.
                loop.call_soon_threadsafe(_resolve, future)

        waiter = self.when(condition, wake)
        try:
            await future
        except asyncio.CancelledError:
            self._remove(waiter)
            raise

    def block(self, condition: Condition, timeout: float | None = None) -> bool:
        """False if the time ran out. A negative timeout is none, as in Serve."""
        if condition(self):
            return True
        event = threading.Event()
        waiter = self.when(condition, event.set)
        if event.wait(None if timeout is None or timeout < 0 else timeout):
            return True
        self._remove(waiter)
        return False

    def _remove(self, waiter: Any) -> bool:
        try:
            self._waiters.remove(waiter)
        except ValueError:
            return False
        return True


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)
