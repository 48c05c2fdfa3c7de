"""The caller's end, on one loop of Serve's routers."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

from ...ray_compat.handles.counters import HandleCounters
from ...ray_compat.handles.parents import Parents
from ...ray_compat.handles.router import Router
from ...wire.channel import Channel
from ..call import logger
from ..threads import Mailbox
from .callee import Callee
from .outgoing import OutgoingCall

_TICK = 0.5
_IDLE_SECONDS = 300.0


class Client:
    def __init__(self, loop: asyncio.AbstractEventLoop, parents: Parents, encrypted: bool) -> None:
        self.parents = parents
        self.counters = HandleCounters()
        self.post = Mailbox(loop, self._run_all, same_thread=False).post
        self._unflushed: set[Channel] | None = None  # while it runs a batch of jobs
        self.retired = False  # it gets no new calls, and closes its links once the last has ended
        self._loop = loop
        self._encrypted = encrypted
        self._callees: dict[Any, Callee] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def callee(self, router: Router) -> Callee:
        callee = self._callees.get(router.key)
        if callee is None:
            if not self._callees:
                self._loop.call_later(_TICK, self._tick)
            callee = self._callees[router.key] = Callee(router, self._encrypted)
        callee.used_at = time.monotonic()
        return callee

    def send(self, channel: Channel, frame: Any) -> None:
        """The calls that were made together leave together, and wait for no turn of the loop."""
        if self._unflushed is None:
            channel.send(frame)
        else:
            channel.add(frame)
            self._unflushed.add(channel)

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _tick(self) -> None:
        now = time.monotonic()
        try:
            self.counters.flush()
            for key, callee in list(self._callees.items()):
                if callee.is_idle and (self.retired or now - callee.used_at > _IDLE_SECONDS):
                    self._callees.pop(key).close()
                    continue
                callee.check(now)
                if reason := callee.obstacle():
                    for call in list(callee.pool.queue):
                        assert isinstance(call, OutgoingCall)
                        call.divert(reason)
                self._avoid_deadlock(callee)
        finally:
            if self._callees:
                self._loop.call_later(_TICK, self._tick)

    def _avoid_deadlock(self, callee: Callee) -> None:
        """A request may wait for a queued call while its own unread streams hold every slot."""
        queued = (call for call in callee.pool.queue if isinstance(call, OutgoingCall))
        for parent_id in {call.parent_id for call in queued}:
            for sibling, _ in self.parents.family(parent_id):
                assert isinstance(sibling, OutgoingCall)
                sibling.read_ahead(callee)

    def _run_all(self, jobs: list[Callable[[], None]]) -> None:
        channels = self._unflushed = set()
        for job in jobs:
            try:
                job()
            except Exception:
                logger.exception("The gateway's agent failed in a handle call.")
        self._unflushed = None
        for channel in channels:
            channel.flush()
