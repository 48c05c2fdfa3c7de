"""Delivers the events of a grpcio completion queue on the event loop.

The queue has no descriptor to watch, so a thread waits for its first event. That thread then rests
while the loop takes the following ones itself, and a busy worker crosses no threads for them.
"""

import asyncio
import contextlib
import contextvars
import threading
from typing import Any

_NO_WAIT = 0.0  # a deadline, in seconds since 1970
_EVENTS_PER_TURN = 256


class Completions:
    """Each operation's tag must be a function, which is called with the event."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.Context()
        self._loop_is_done = threading.Lock()
        self._loop_is_done.acquire()

    def start(self) -> None:
        threading.Thread(target=self._wait, name="grpc-events", daemon=True).start()

    def _wait(self) -> None:
        schedule = self._loop.call_soon_threadsafe
        with contextlib.suppress(RuntimeError):  # The loop has closed, and the process is ending.
            while True:
                schedule(self._deliver, self._queue.poll(), context=self._context)
                self._loop_is_done.acquire()

    def _deliver(self, event: Any, others: int = 0) -> None:
        try:
            event.tag(event)
            for _ in range(others):
                if (event := self._queue.poll(_NO_WAIT)).tag is None:
                    break
                event.tag(event)
        finally:
            # After the tasks that these events woke, whose operations often end at once.
            self._loop.call_soon(self._look_again, context=self._context)

    def _look_again(self) -> None:
        if (event := self._queue.poll(_NO_WAIT)).tag is None:
            self._loop_is_done.release()
        else:
            self._deliver(event, _EVENTS_PER_TURN)
