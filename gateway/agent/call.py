"""One request inside the replica: its task, and its bytes in both directions.

A call belongs to the user's loop until its state is `ENDED`, and to the system loop from then on.
Before that, the system loop only constructs it, keeps `unacked_bytes` and sends its output.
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

from ..ray_compat.replica.adapter import INTERNAL_ID_PREFIX, CallKind, ReplicaAdapter, ServeRequest
from ..wire import frames
from ..wire.channel import Channel
from ..wire.frames import (
    BULK_PIECE,
    EXCEPTION,
    PIECE,
    WINDOW,
    End,
    Header,
    RequestHead,
    ResponseHead,
)
from ..wire.messages import MessageDecoder

if TYPE_CHECKING:
    from .llm_call import ModelBackend

logger = logging.getLogger("ray.serve")  # so that errors reach the replica's own log


# Clients choose request ids and may repeat them, so Serve needs another that is unique.
_internal_ids = map(f"{INTERNAL_ID_PREFIX}{os.urandom(12).hex()}-{{}}".format, itertools.count())

# When user code shares the system loop, output waits at most this long for the loop to turn.
_FLUSH_INTERVAL = 0.001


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
ADMITTED, RUNNING, ENDED = CallState
CONNECTED, LEFT, CANCELLED = ClientState


class MethodShape(NamedTuple):
    """What the agent must know of a gRPC method to call it."""

    client_streams: bool
    server_streams: bool
    request_class: tuple[str, str]  # its module, and its dotted name there


class WriteQueue:
    """The writes that wait for credit. They leave in order, and each leaves whole or not at all.

    The queue holds the data of one write, whose writer goes on while it leaves piece by piece.
    Later writers wait. Each hands over its own data with `accept` when it wakes, so a writer that
    is cancelled sends nothing, even if it was just about to wake.
    """

    def __init__(self) -> None:
        self.has_last = False  # it has accepted the write that ends the response
        self._accepted = b""
        self._position = 0  # in `_accepted`
        self._writers: dict[asyncio.Future[None], None] = {}

    @property
    def is_empty(self) -> bool:
        return self._position == len(self._accepted) and not self._writers

    def join(self) -> asyncio.Future[None]:
        """The future is done when all earlier writes have left. Always call `leave` afterwards."""
        writer: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._writers[writer] = None
        return writer

    def accept(self, data: bytes, more: bool) -> None:
        if not self.has_last:
            self._accepted, self._position, self.has_last = data, 0, not more

    def leave(self, writer: asyncio.Future[None]) -> None:
        del self._writers[writer]

    def take(self, credit: int) -> list[bytes]:
        """The next pieces, of `credit` bytes at most."""
        pieces = []
        while credit > 0 and self._position < len(self._accepted):
            piece = self._accepted[self._position : self._position + min(credit, PIECE)]
            self._position += len(piece)
            credit -= len(piece)
            pieces.append(piece)
        if self._position == len(self._accepted) and self._writers:
            writer = next(iter(self._writers))
            if not writer.done():
                writer.set_result(None)
        return pieces

    def cancel(self) -> None:
        for writer in self._writers:
            writer.cancel()


@dataclass(slots=True)
class AgentContext:
    """What calls need from their agent."""

    adapter: ReplicaAdapter
    model: "ModelBackend"
    post: Callable[["Call"], None]  # has the system loop call `send_output`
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
    unacked_bytes: int  # request bytes for which the worker has not got its credit back

    started_at: float = field(default_factory=time.monotonic)
    waited: float = 0.0  # seconds on standby, before `started_at`
    internal_id: str = field(default_factory=_internal_ids.__next__)
    status: str = ""  # for Serve's access log
    log_fields: dict[str, Any] | None = None  # sent to the worker with the response's last byte
    error: BaseException | None = None
    finished: bool = False  # the response is written. Background work may still be running.
    state: CallState = ADMITTED
    _client: ClientState = CONNECTED
    _serve_request: ServeRequest | None = None
    _task: asyncio.Task[None] | None = None
    _waiters: list[asyncio.Future[None]] | None = None
    _messages: tuple[MessageDecoder, deque[tuple[int, bytes]]] | None = None
    _consumed: int = 0  # request bytes that the handler has read
    _response_head: ResponseHead | None = None
    _output: list[bytes] = field(default_factory=list)
    _attachments: deque[bytes] | None = None  # each is added before the output that refers to it
    _credit: int = WINDOW
    _queue: WriteQueue | None = None  # only while a write waits for credit
    _finished_at: float | None = None  # when the response's last byte joined the output
    _flushed_at: float = 0.0
    posted: bool = False  # the system loop has been told that there is output
    unsendable: bool = False  # its response did not fit in a frame, so the rest is dropped
    # What `send_output` has sent already.
    _credited: int = 0
    _head_sent: bool = False
    _finish_sent: bool = False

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
        return self._client is not CONNECTED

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
        if self._queue is not None:
            self._advance(self._queue)
        self._wake()

    def hang_up(self, interrupt: bool) -> None:
        if self._client is not CANCELLED:
            # Work that follows a complete response, such as a background task, is not cancelled.
            self._client = CANCELLED if interrupt and not self.finished else LEFT
            if self._client is CANCELLED and self.state is RUNNING and self._task is not None:
                # Its handle calls are cancelled first, so that those of its clean-up still run.
                self.context.adapter.cancel_children(self.internal_id)
                self._task.cancel()
        if interrupt and self._queue is not None:
            self._queue.cancel()  # No more credit will come.
            self._queue = None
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
            if self._client is CANCELLED or self.finished:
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

    async def read_all(self) -> bytes:
        pieces = []
        while piece := await self.read():
            pieces.append(piece)
        if piece is None:
            raise asyncio.CancelledError
        return b"".join(pieces)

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
        if size <= self._credit and size <= PIECE and self._queue is None:
            self._credit -= size
            if size:
                self._output.append(data)
            if not more:
                self.finished, self._finished_at = True, time.monotonic()
                if self._waiters:
                    self._wake()
            if not self.posted:
                self._post()
        else:
            await self._queue_write(data, more)
        if more and (flush := self.context.flush):
            # A generator may block between two events, and never let the loop turn.
            now = time.monotonic()
            if now - self._flushed_at > _FLUSH_INTERVAL:
                self._flushed_at = now
                flush()

    def note_exception(self, error: BaseException) -> None:
        """Only its type leaves the replica, because its text may hold users' data."""
        self.log_fields = {**(self.log_fields or {}), EXCEPTION: type(error).__name__}

    def changed(self) -> asyncio.Future[None]:
        """Done at the next input, credit, hang-up or end of the response."""
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # Dropping the abandoned ones bounds the list for handlers that poll.
        self._waiters = [*(w for w in self._waiters or () if not w.done()), waiter]
        return waiter

    # For the system loop

    def has_failed(self) -> bool:
        """Whether the ended call counts as a failure of the replica, for outlier ejection."""
        return self.error is not None

    def send_output(self, channel: Channel, end: End | None) -> None:
        """Add the frames for what is new to `channel`. Read `state` first, to find `end`.

        The user's loop writes head, data, finish and end in that order. They are read in reverse,
        so that none is sent without those before it, and no lock is needed.
        """
        finished_at = self._finished_at
        chunks = self._output.copy()  # The user's loop may append meanwhile.
        del self._output[: len(chunks)]
        head = finish = None
        if not self._head_sent and self._response_head is not None:
            self._head_sent, head = True, self._response_head
        if not self._finish_sent and finished_at is not None:
            self._finish_sent = True
            finish = (finished_at - self.started_at, self.waited, self.log_fields)
        if end is None and (credit := self._consumed - self._credited):
            self._credited += credit
            self.unacked_bytes -= credit
            channel.add(frames.encode(frames.Credit(self.stream, credit)))
        if self.unsendable:
            return
        while self._attachments:
            channel.attach(self.stream, self._attachments.popleft())
        if len(chunks) > 1:
            if not self.keeps_chunks:
                chunks = [b"".join(chunks)]
            most = frames.CHUNKS_PER_REPLY
            while len(chunks) > most:
                channel.add(frames.encode_reply(self.stream, head, chunks[:most], None, None))
                head = None
                del chunks[:most]
        if head or chunks or finish or end:
            channel.add(frames.encode_reply(self.stream, head, chunks, finish, end))

    async def _run(self) -> None:
        adapter = self.context.adapter
        self.state = RUNNING
        try:
            if self._client is CANCELLED:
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
            self.note_exception(error)
            logger.exception("Request failed.")
        self._task = None
        while self._queue is not None:
            with contextlib.suppress(asyncio.CancelledError):
                await self.changed()
        self.state = ENDED
        if not self.posted:
            self._post()

    async def _queue_write(self, data: bytes, more: bool) -> None:
        if self._client is CANCELLED or self.state is ENDED:
            raise asyncio.CancelledError  # The writer would wait for credit for ever.
        if self._queue is None:
            self._queue = WriteQueue()
        queue = self._queue
        writer = queue.join()
        try:
            self._advance(queue)
            await writer
            queue.accept(data, more)
        finally:
            queue.leave(writer)
            if self._queue is queue:  # A hang-up drops it.
                self._advance(queue)

    def _advance(self, queue: WriteQueue) -> None:
        pieces = queue.take(self._credit)
        self._credit -= sum(map(len, pieces))
        self._output += pieces
        if queue.is_empty:
            self._queue = None
        if queue.has_last:
            self.finished = True
            if queue.is_empty:
                self._finished_at = time.monotonic()
            self._wake()
        self._post()

    def _post(self) -> None:
        if not self.posted:
            self.posted = True
            self.context.post(self)

    def _wake(self) -> None:
        if self._waiters:
            waiters, self._waiters = self._waiters, None
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)
