"""One request inside the replica: its task, and its bytes in both directions.

A call belongs to the user's loop until its state is `ENDED`, and to the system loop from then on.
Before that, the system loop only constructs it, keeps `unacked_bytes` and calls `take_reply`.
"""

import asyncio
import contextlib
import enum
import itertools
import logging
import os
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ..ray_compat.replica.adapter import CallKind, ReplicaAdapter, ServeRequest
from ..wire.frames import BULK_PIECE, PIECE, WINDOW, Header, RequestHead
from ..wire.messages import MessageDecoder

if TYPE_CHECKING:
    from .llm_call import ModelBackend

# The writes of one call that its window has no room for. It belongs to the user's loop.


class WriteQueue:
    """Writes leave in the order in which they were made, and each leaves whole or not at all.

    One write at a time is accepted: its writer goes on, and the rest of it leaves as credit comes.
    The others wait for their turns. The writer itself calls `accept`, so a write that is cancelled
    leaves no trace, even if its turn had just come.
    """

    def __init__(self) -> None:
        self.has_last = False  # it has accepted the write that ends the response
        self._accepted = b""
        self._position = 0  # in `_accepted`
        self._turns: dict[asyncio.Future[None], None] = {}

    @property
    def is_empty(self) -> bool:
        return self._position == len(self._accepted) and not self._turns

    def join(self) -> asyncio.Future[None]:
        """The turn is done once `take` has emptied all before it. Call `leave` in any case."""
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._turns[turn] = None
        return turn

    def accept(self, data: bytes, more: bool) -> None:
        if not self.has_last:
            self._accepted, self._position, self.has_last = data, 0, not more

    def leave(self, turn: asyncio.Future[None]) -> None:
        del self._turns[turn]

    def take(self, credit: int) -> list[bytes]:
        """The next pieces, of `credit` bytes at most."""
        pieces = []
        while credit > 0 and self._position < len(self._accepted):
            piece = self._accepted[self._position : self._position + min(credit, PIECE)]
            self._position += len(piece)
            credit -= len(piece)
            pieces.append(piece)
        if self._position == len(self._accepted) and self._turns:
            turn = next(iter(self._turns))
            if not turn.done():
                turn.set_result(None)
        return pieces

    def cancel(self) -> None:
        for turn in self._turns:
            turn.cancel()


logger = logging.getLogger("ray.serve")  # so that errors reach the replica's own log


# Clients choose request ids and may repeat them, so Serve needs another that is unique.
_internal_ids = map(f"{os.urandom(12).hex()}-{{}}".format, itertools.count())

# When there is no other thread to write, output waits for the loop at most this long.
_FLUSH_INTERVAL = 0.001
# This many unsent chunks show that the handler has not paused between them.
_BURST = 64


class CallState(enum.Enum):
    """Only `Call._run` moves it, and only forwards."""

    ADMITTED = enum.auto()  # it holds a slot, and its task has not started
    RUNNING = enum.auto()  # the handler runs, perhaps on after the response is complete
    ENDED = enum.auto()  # the handler is done, so the slot can be freed


class ClientState(enum.Enum):
    """Only `Call.hang_up` moves it, and only forwards."""

    CONNECTED = enum.auto()
    LEFT = enum.auto()  # the handler is told, and may run to its end
    CANCELLED = enum.auto()  # the handler is cancelled, or never starts


# Globals, because looking up an enum's member is slow before Python 3.12.
_ADMITTED, _RUNNING, _ENDED = CallState
_CONNECTED, _LEFT, _CANCELLED = ClientState


class MethodShape(NamedTuple):
    """What the agent must know of a gRPC method to call it."""

    client_streams: bool
    server_streams: bool
    request_class: tuple[str, str]  # its module, and its dotted name there


@dataclass(slots=True)
class AgentContext:
    """What calls need from their agent."""

    adapter: ReplicaAdapter
    model: "ModelBackend"
    post: Callable[["Call"], None]  # has the system loop call `take_reply`
    flush: Callable[[], None] | None  # does so at once; only if user code shares that loop
    grpc_methods: Mapping[str, MethodShape] = field(default_factory=dict)


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """A subclass serves one kind of call, through `read`, `respond` and `write`."""

    kind: ClassVar[CallKind]
    # Whether the client can tell one write from the next, so that they must not be joined.
    keeps_chunks: ClassVar[bool] = False

    context: AgentContext
    stream: int
    head: RequestHead
    _input: list[bytes]
    more_input: bool
    unacked_bytes: int  # of the request, that the worker has no credit back for

    started_at: float = field(default_factory=time.monotonic)
    waited: float = 0.0  # on standby, before that
    internal_id: str = field(default_factory=_internal_ids.__next__)
    status: str = ""  # for Serve's access log
    log_fields: dict[str, Any] | None = None  # sent to the worker with the response's last byte
    error: BaseException | None = None
    finished: bool = False  # the response is written. Background work may still be running.
    _state: CallState = _ADMITTED
    _client: ClientState = _CONNECTED
    _serve_request: ServeRequest | None = None
    _task: asyncio.Task[None] | None = None
    _waiters: list[asyncio.Future[None]] | None = None
    _messages: tuple[MessageDecoder, deque[tuple[int, bytes]]] | None = None
    _consumed: int = 0  # request bytes that the handler has read
    _response_head: tuple[int, Sequence[Header]] | None = None
    _output: list[bytes] = field(default_factory=list)
    _credit: int = WINDOW
    _backlog: WriteQueue | None = None  # only while a write waits for credit
    _finished_at: float | None = None  # when the response's last byte joined the output
    _flushed_at: float = 0.0
    _posted: bool = False
    # How far `take_reply` has come.
    _credited: int = 0
    _head_taken: bool = False
    _finish_taken: bool = False

    def prepare(self) -> None:
        """Runs before the task gets Serve's request context."""

    def serve(self) -> Awaitable[None]:
        raise NotImplementedError

    @property
    def method_name(self) -> str:
        """The deployment's method that serves this call."""
        return "__call__"

    @property
    def serve_request(self) -> ServeRequest:
        """Made on first use, because many calls never need it."""
        if self._serve_request is None:
            self._serve_request = self.context.adapter.contexts.describe(
                self.kind, self.internal_id, self.head, self.method_name
            )
        return self._serve_request

    @property
    def client_left(self) -> bool:
        return self._client is not _CONNECTED

    # What the worker sends

    def begin(self) -> None:
        self._task = self.context.adapter.user_loop.create_task(self._run())

    def add_input(self, data: bytes, more: bool) -> None:
        if data:
            self._input.append(data)
        self.more_input = more
        self._wake()

    def add_credit(self, size: int) -> None:
        self._credit += size
        if self._backlog is not None:
            self._advance(self._backlog)
        self._wake()

    def hang_up(self, interrupt: bool) -> None:
        if self._client is not _CANCELLED:
            # Work that follows a complete response, such as a background task, is not cancelled.
            self._client = _CANCELLED if interrupt and not self.finished else _LEFT
            if self._client is _CANCELLED and self._state is _RUNNING and self._task is not None:
                # First, so that the calls which the handler's clean-up makes are spared.
                self.context.adapter.cancel_children(self.internal_id)
                self._task.cancel()
        if interrupt and self._backlog is not None:
            self._backlog.cancel()  # No more credit will come.
            self._backlog = None
        self._wake()

    # For subclasses

    async def read(self) -> bytes | None:
        """What has arrived of the body; b"" at its end; None if the rest will never come.

        Bytes stay readable after a cancel: with `serve.batch`, one task reads many requests'
        bodies, and an error from one would fail them all.
        """
        while not self._input:
            if not self.more_input:
                return b""
            if self._client is _CANCELLED or self.finished:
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

    async def read_message(self) -> tuple[int, bytes] | None:
        if self._messages is None:
            self._messages = (MessageDecoder(), deque())
        decoder, ready = self._messages
        while not ready:
            data = await self.read()
            if not data:
                return None
            ready.extend(decoder.feed(data))
        return ready.popleft()

    def respond(self, status: int, headers: Sequence[Header]) -> None:
        self._response_head = (status, headers)
        self._post()

    async def write(self, data: bytes, more: bool) -> None:
        """Sends all of `data` or, if it is cancelled while the client is behind, none of it.

        Several tasks may write at once. Whatever follows the last write is dropped.
        """
        if self.finished:
            return
        size = len(data)
        if size <= self._credit and size <= PIECE and self._backlog is None:
            self._credit -= size
            if size:
                self._output.append(data)
            if not more:
                self.finished, self._finished_at = True, time.monotonic()
                if self._waiters:
                    self._wake()
            if not self._posted:
                self._post()
        else:
            await self._write_in_turn(data, more)
        if more and (flush := self.context.flush):
            # A generator may block between two events, and never let the loop turn.
            now = time.monotonic()
            if now - self._flushed_at > _FLUSH_INTERVAL:
                self._flushed_at = now
                flush()
        elif not more and len(self._output) >= _BURST:
            # Lets the system loop have the GIL, so that the worker need not idle through the
            # next call's burst too.
            time.sleep(0)

    def changed(self) -> asyncio.Future[None]:
        """Done at the next input, credit, hang-up or end of the response."""
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # Dropping the abandoned ones bounds the list for handlers that poll.
        self._waiters = [*(w for w in self._waiters or () if not w.done()), waiter]
        return waiter

    # For the system loop

    def has_failed(self) -> bool:
        """Once it has ended: whether that speaks against the replica."""
        return self.error is not None

    def take_reply(self) -> tuple[Any, list[bytes], tuple[Any, ...] | None, bool, int]:
        """The new head, chunks and finish, whether the call has ended, and credit to return.

        The user's loop writes head, data, finish and end in that order. They are read in reverse,
        so that none is taken without those before it, and no lock is needed.
        """
        self._posted = False
        ended, finished_at = self._state is _ENDED, self._finished_at
        chunks = self._output.copy()  # The user's loop may append meanwhile.
        del self._output[: len(chunks)]
        if len(chunks) > 1 and not self.keeps_chunks:
            chunks = [b"".join(chunks)]
        head = None
        finish: tuple[Any, ...] | None = None
        if not self._head_taken and self._response_head is not None:
            self._head_taken, head = True, self._response_head
        if not self._finish_taken and finished_at is not None:
            self._finish_taken, finish = True, (finished_at - self.started_at, self.log_fields)
            if self.waited:
                finish += (self.waited,)
        if credit := self._consumed - self._credited:
            self._credited += credit
        return head, chunks, finish, ended, credit

    async def _run(self) -> None:
        adapter = self.context.adapter
        self._state = _RUNNING
        try:
            if self._client is _CANCELLED:
                raise asyncio.CancelledError
            if adapter.find_route is not None:
                self.head = self.head._replace(route=adapter.find_route(self.kind, self.head))
            self.prepare()
            adapter.contexts.enter(self.internal_id, self.head, self._serve_request)
            if adapter.span is not None:
                with adapter.span(self.serve_request, self):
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
        while self._backlog is not None:
            with contextlib.suppress(asyncio.CancelledError):
                await self.changed()
        self._state = _ENDED
        if not self._posted:
            self._post()

    async def _write_in_turn(self, data: bytes, more: bool) -> None:
        if self._client is _CANCELLED or self._state is _ENDED:
            raise asyncio.CancelledError  # The writer would wait for credit for ever.
        if self._backlog is None:
            self._backlog = WriteQueue()
        backlog = self._backlog
        turn = backlog.join()
        try:
            self._advance(backlog)
            await turn
            backlog.accept(data, more)
        finally:
            backlog.leave(turn)
            if self._backlog is backlog:  # A hang-up drops it.
                self._advance(backlog)

    def _advance(self, backlog: WriteQueue) -> None:
        pieces = backlog.take(self._credit)
        self._credit -= sum(map(len, pieces))
        self._output += pieces
        if backlog.is_empty:
            self._backlog = None
        if backlog.has_last:
            self.finished = True
            if backlog.is_empty:
                self._finished_at = time.monotonic()
            self._wake()
        self._post()

    def _post(self) -> None:
        if not self._posted:
            self._posted = True
            self.context.post(self)

    def _wake(self) -> None:
        if self._waiters:
            waiters, self._waiters = self._waiters, None
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)
