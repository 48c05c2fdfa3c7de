"""One request inside the replica: its task, and its bytes in both directions.

Everything here runs on the user's loop, except the constructor and `take_output`. Once the call has
ended, it is the system loop's.
"""

import asyncio
import itertools
import os
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ..wire.frames import BULK_PIECE, PIECE, WINDOW
from ..wire.messages import MessageDecoder
from .host import HTTP, Host, logger

# Clients choose request ids and may repeat them, so Serve needs another that is unique.
_internal_ids = map(f"{os.urandom(12).hex()}-{{}}".format, itertools.count())

# When there is no other thread to write, output waits for the loop at most this long.
_FLUSH_INTERVAL = 0.001


class ClientLeft(OSError):
    """Raised into a handler that goes on writing to a closed WebSocket."""


class Services:
    """What calls need from their agent."""

    def __init__(
        self, host: Host, post: Callable[["Call"], None], flush: Callable[[], None] | None
    ) -> None:
        self.host = host
        self.post = post
        self.flush = flush  # only if user code shares the system loop
        self.grpc_methods: Mapping[str, Mapping[str, Any]] = {}


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """A subclass serves one kind of call, through `read`, `respond` and `write`."""

    protocol: ClassVar[Any] = HTTP

    services: Services
    peer: Any
    stream: int
    head: Sequence[Any]
    _input: list[bytes]
    more_input: bool
    unacknowledged: int  # request bytes that the worker has no credit back for; system loop only

    started_at: float = field(default_factory=time.monotonic)
    status: str = ""  # for Serve's access log
    facts: dict[str, Any] | None = None  # sent to the worker with the response's end
    error: BaseException | None = None
    client_left: bool = False
    ended: bool = False
    _id: str = field(default_factory=_internal_ids.__next__)
    _metadata: Any = None
    _task: asyncio.Task[None] | None = None
    _running: bool = False
    _interrupted: bool = False
    _waiters: list[asyncio.Future[None]] | None = None
    _records: tuple[MessageDecoder, deque[tuple[int, bytes]]] | None = None
    _output: list[bytes] = field(default_factory=list)
    _credit: int = WINDOW
    _head: tuple[int, Sequence[Any]] | None = None
    _finished_at: float | None = None
    _posted: bool = False
    _consumed: int = 0
    _credited: int = 0
    _head_taken: bool = False
    _finish_taken: bool = False
    _flushed_at: float = 0.0

    def serve(self) -> Awaitable[None]:
        raise NotImplementedError

    @property
    def metadata(self) -> Any:
        """Serve's description of the request. Many calls never need one."""
        if self._metadata is None:
            self._metadata = self.services.host.describe(self.protocol, self._id, self.head)
        return self._metadata

    @property
    def route(self) -> str:
        return self.head[1]  # type: ignore[no-any-return]

    @property
    def headers(self) -> Sequence[tuple[bytes, bytes]]:
        return self.head[5]  # type: ignore[no-any-return]

    @property
    def extra(self) -> Mapping[str, Any]:
        return self.head[14] or {}

    @property
    def input_is_spent(self) -> bool:
        return not self.more_input and not self._input

    @property
    def finished(self) -> bool:
        """Whether the response is complete. Background work may still be running."""
        return self._finished_at is not None

    # What the worker sends

    def begin(self) -> None:
        self._task = self.services.host.user_loop.create_task(self._run())

    def add_input(self, data: bytes, more: bool) -> None:
        if data:
            self._input.append(data)
        self.more_input = more
        self._wake()

    def add_credit(self, size: int) -> None:
        self._credit += size
        self._wake()

    def hang_up(self, interrupt: bool) -> None:
        self.client_left = True
        if interrupt and not self.finished and not self._interrupted:
            self._interrupted = True
            if self._running and self._task is not None:
                self._task.cancel()
        self._wake()

    # For subclasses

    async def read(self) -> bytes | None:
        """What has arrived of the body; b"" at its end; None if the rest will never come.

        What has arrived stays readable after a cancel, or one client would fail a whole batch.
        """
        while not self._input:
            if not self.more_input:
                return b""
            if self._interrupted or self.finished:
                return None
            await self.changed()
        if len(self._input[0]) >= BULK_PIECE:
            data = self._input.pop(0)
        else:
            data = b"".join(self._input)
            self._input.clear()
        if self.more_input:
            self._consumed += len(data)
            if self._consumed - self._credited >= WINDOW // 2:
                self._post()
        return data

    async def read_record(self) -> tuple[int, bytes] | None:
        if self._records is None:
            self._records = (MessageDecoder(), deque())
        decoder, ready = self._records
        while not ready:
            data = await self.read()
            if not data:
                return None
            ready.extend(decoder.feed(data))
        return ready.popleft()

    def respond(self, status: int, headers: Sequence[Any]) -> None:
        self._head = (status, headers)
        self._post()

    async def write(self, data: bytes, more: bool) -> None:
        """Waits while the client is behind."""
        size = len(data)
        if size <= self._credit and size <= PIECE:
            self._credit -= size
            if size:
                self._output.append(data)
        else:
            await self._write_in_pieces(data)
        if not more:
            self._finished_at = time.monotonic()
            self._wake()
        if not self._posted:
            self._post()
        if more and (flush := self.services.flush):
            # A generator may block between two events, and never let the loop turn.
            now = time.monotonic()
            if now - self._flushed_at > _FLUSH_INTERVAL:
                self._flushed_at = now
                flush()

    def changed(self) -> asyncio.Future[None]:
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # Dropping the abandoned ones bounds the list for handlers that poll.
        self._waiters = [*(w for w in self._waiters or () if not w.done()), waiter]
        return waiter

    # For the system loop

    def take_output(self) -> tuple[Any, bytes, tuple[float, Any] | None, bool, int]:
        """The new head, data and finish, whether the call has ended, and credit to return.

        The other thread writes these in the opposite order, so none is seen too early.
        """
        self._posted = False
        ended, finished_at = self.ended, self._finished_at
        count = len(self._output)
        data = b"".join(self._output[:count])
        del self._output[:count]
        head = finish = None
        if not self._head_taken and self._head is not None:
            self._head_taken, head = True, self._head
        if not self._finish_taken and finished_at is not None:
            self._finish_taken, finish = True, (finished_at - self.started_at, self.facts)
        credit = self._consumed - self._credited
        self._credited += credit
        return head, data, finish, ended, credit

    async def _run(self) -> None:
        host = self.services.host
        self._running = True
        try:
            if self._interrupted:
                raise asyncio.CancelledError
            host.enter(self._id, self.head, self.prepare())
            if host.tracing:
                with host.span(self.metadata, self.headers):
                    await self.serve()
            else:
                await self.serve()
        except asyncio.CancelledError as error:
            self.error = error
        except BaseException as error:
            # Even SystemExit stops here: it would end the loop that all requests share.
            self.error = error
            logger.exception("Request failed.")
        self._task = None
        self.ended = True
        if not self._posted:
            self._post()

    def prepare(self) -> Any:
        """Complete `metadata`. Returns the request's gRPC context, if it has one."""

    async def _write_in_pieces(self, data: bytes) -> None:
        position = 0
        while position < len(data):
            while self._credit <= 0:
                if self._interrupted:
                    raise asyncio.CancelledError
                await self.changed()
            piece = data[position : position + min(self._credit, PIECE)]
            position += len(piece)
            self._credit -= len(piece)
            self._output.append(piece)
            self._post()

    def _post(self) -> None:
        if not self._posted:
            self._posted = True
            self.services.post(self)

    def _wake(self) -> None:
        if self._waiters:
            waiters, self._waiters = self._waiters, None
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)
