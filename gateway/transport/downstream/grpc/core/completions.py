"""Delivers the events of a grpcio completion queue on the event loop.

The queue has no descriptor to watch, so a thread waits for its first event. That thread then rests
while the loop takes the following ones itself, and a busy worker crosses no threads for them.
"""

import asyncio
import contextvars
import logging
import threading
from typing import Any

logger = logging.getLogger(__name__)

_NO_WAIT = 0.0  # a deadline, in seconds since 1970
_EVENTS_PER_TURN = 256
_PAUSE_SECONDS = 0.001


class Completions:
    """Each operation's tag must be a function, which is called with the event.

    A tag returns true if its event was a large message. Taking one from grpcio copies it, while
    other messages go on arriving, so the loop gets a pause to count it and to shed what is over.
    """

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.Context()
        self._loop_is_done = threading.Lock()
        self._loop_is_done.acquire()
        self._must_pause = False

    def start(self) -> None:
        threading.Thread(target=self._wait, name="grpc-events", daemon=True).start()

    def _wait(self) -> None:
        while not self._loop.is_closed():
            try:
                self._hand_over(self._queue.poll(None))
            except Exception:
                if not self._loop.is_closed():
                    logger.exception("Lost an event of a gRPC call.")
            else:
                self._loop_is_done.acquire()

    def _hand_over(self, event: Any) -> None:
        self._loop.call_soon_threadsafe(self._turn, event, context=self._context)

    def _turn(self, event: Any = None) -> None:
        delivered = True
        try:
            if event is None:
                delivered = self.deliver_ready()
            else:
                self._must_pause = event.tag(event)
        finally:
            if self._must_pause:
                self._must_pause = False
                # In two steps, so that it comes after the tasks whose timers are overdue.
                self._loop.call_later(_PAUSE_SECONDS, lambda: self._loop.call_soon(self._turn))
            elif delivered:
                # After the tasks that these events woke, whose operations often end at once.
                self._loop.call_soon(self._turn, context=self._context)
            else:
                self._loop_is_done.release()

    def deliver_ready(self) -> bool:
        for count in range(_EVENTS_PER_TURN):
            if (event := self._queue.poll(_NO_WAIT)).tag is None:
                return count > 0
            if event.tag(event):
                self._must_pause = True
                break
        return True
