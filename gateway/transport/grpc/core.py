"""Runs methods straight on grpcio's core. No other code of a worker uses grpcio's private names.

`grpc.aio` spends three tasks on a call, and a round trip to another thread on each of its steps.
Here a call has one task, and a busy worker takes grpcio's events on its own loop.
"""

import asyncio
import contextvars
import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc
from grpc._cython import cygrpc

from gateway.transport.grpc.methods import FindMethod, Metadata, Method, Options, set_status

logger = logging.getLogger(__name__)

_NO_WAIT = 0.0  # a deadline, in seconds since 1970
_EVENTS_PER_TURN = 256
_PAUSE_SECONDS = 0.001
_NO_FLAGS = 0
_LARGE_MESSAGE = 8 * 2**20
_OK: int = grpc.StatusCode.OK.value[0]
_ENCODINGS = {grpc.Compression.Deflate: "deflate", grpc.Compression.Gzip: "gzip"}
# grpcio hands over one new call for each `request_call`. Making those in batches is cheapest.
_CALLS_REQUESTED = 64
_REQUESTS_PER_BATCH = 16
_CANCEL_SECONDS = 2.0


class Completions:
    """Delivers the events of a grpcio completion queue on the event loop.

    The queue has no descriptor to watch, so a thread waits for its first event. That thread then
    sleeps while the loop takes the following events itself, until the queue is empty.

    Each operation's tag must be a function, which is called with the event. It returns true if the
    event was a large message. Delivery then pauses briefly, so that the loop can count that message
    and enforce the memory budget before the next one is copied.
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
        hand_over = partial(self._loop.call_soon_threadsafe, self._turn, context=self._context)
        while not self._loop.is_closed():
            try:
                # No variable holds the event, or its message would stay in memory while we sleep.
                hand_over(self._queue.poll(None))
            except Exception:
                if not self._loop.is_closed():
                    logger.exception("Lost an event of a gRPC call.")
            else:
                self._loop_is_done.acquire()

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
                # The extra `call_soon` lets tasks whose timers are overdue run first.
                self._loop.call_later(_PAUSE_SECONDS, lambda: self._loop.call_soon(self._turn))
            elif delivered:
                # Poll again after the tasks that were woken, as their operations often end at once.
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


class CoreContext:
    """One call, with the interface of `methods.Context`."""

    cancels_writes = True

    __slots__ = (
        "_call",
        "_code",
        "_deadline",
        "_details",
        "_head",
        "_is_closed",
        "_loop",
        "_metadata",
        "_on_done",
        "_task",
        "_trailers",
        "authority",
    )

    def __init__(self, event: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._call = event.call
        details = event.call_details
        self.authority: str = details.host.decode("utf-8", "replace")
        self._deadline: float = details.deadline
        self._metadata: Metadata = event.invocation_metadata
        self._loop = loop
        self._task: asyncio.Task[None] | None = None
        self._head: Metadata | None = ()  # None once it is sent
        self._code = _OK
        self._details = ""
        self._trailers: Metadata = ()
        self._is_closed = False
        self._on_done: Callable[[Any], None] | None = None

    def start(self, method: Method | None) -> None:
        # Not `create_task`, which would make up a name for each.
        self._task = asyncio.Task(self._run(method), loop=self._loop, name="grpc")

    def cancel(self, code: grpc.StatusCode, details: str) -> None:
        if not self._is_closed:
            self._call.cancel(code.value[0], details)
            if self._task is not None:
                self._task.cancel()

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self._on_done = callback

    def read(self) -> asyncio.Future[Any]:
        message = self._loop.create_future()
        self._begin((cygrpc.ReceiveMessageOperation(_NO_FLAGS),), partial(_on_read, message))
        return message

    def write(self, message: bytes) -> asyncio.Future[None]:
        written = self._loop.create_future()
        self._send([cygrpc.SendMessageOperation(message, _NO_FLAGS)], partial(_on_write, written))
        return written

    def invocation_metadata(self) -> Metadata:
        return self._metadata

    def time_remaining(self) -> float:
        return max(self._deadline - time.time(), 0)

    def peer(self) -> str:
        return self._call.peer().decode()  # type: ignore[no-any-return]

    def peer_identities(self) -> Any:
        return cygrpc.peer_identities(self._call)

    def peer_identity_key(self) -> Any:
        key = cygrpc.peer_identity_key(self._call)
        return key.decode() if key else None

    def auth_context(self) -> Any:
        return {name.decode(): values for name, values in cygrpc.auth_context(self._call).items()}

    def set_compression(self, compression: grpc.Compression) -> None:
        encoding = _ENCODINGS.get(compression)
        self._head = (("grpc-internal-encoding-request", encoding),) if encoding else ()

    def set_code(self, code: grpc.StatusCode) -> None:
        self._code = code.value[0]

    def set_details(self, details: str) -> None:
        self._details = details

    def set_trailing_metadata(self, trailers: Metadata) -> None:
        self._trailers = trailers

    async def _run(self, method: Method | None) -> None:
        try:
            # grpcio holds this tag until the call is over, and the tag holds the task.
            self._begin((cygrpc.ReceiveCloseOnServerOperation(_NO_FLAGS),), self._on_close)
            if method is None:
                set_status(self, grpc.StatusCode.UNIMPLEMENTED, "Method not found!")
                self._finish(None)
            else:
                self._finish(await method.serve(self))
        except asyncio.CancelledError:
            self._call.cancel()
        except Exception as error:
            # The loop logs it, except in the trial, which collects it.
            fault = {"message": "A gRPC call failed inside the gateway.", "exception": error}
            self._loop.call_exception_handler(fault)
            details = f"The gateway failed with {type(error).__name__}."
            self._call.cancel(grpc.StatusCode.INTERNAL.value[0], details)
        finally:
            self._task = None
            if self._is_closed:
                self._release()

    def _finish(self, response: bytes | None) -> None:
        code = self._code
        operations = [
            cygrpc.SendStatusFromServerOperation(
                self._trailers, code, self._details.encode(), _NO_FLAGS
            )
        ]
        if response is not None and code == _OK:
            operations.append(cygrpc.SendMessageOperation(response, _NO_FLAGS))
        self._send(operations, _ignore)

    def _send(self, operations: list[Any], tag: Any) -> None:
        if self._head is not None:
            operations.append(cygrpc.SendInitialMetadataOperation(self._head, _NO_FLAGS))
            self._head = None
        self._begin(operations, tag)

    def _begin(self, operations: Any, tag: Any) -> None:
        if error := self._call.start_server_batch(operations, tag):
            raise RuntimeError(f"grpcio refused an operation with error {error}")

    def _on_close(self, event: Any) -> None:
        self._is_closed = True
        is_cancelled = event.batch_operations[0].cancelled()  # Always, so that the trial covers it.
        if self._task is None:
            self._release()
        elif is_cancelled:
            self._task.cancel()

    def _release(self) -> None:
        # A server cannot finish stopping while a call is referred to.
        on_done, self._on_done, self._call = self._on_done, None, None
        if on_done is not None:
            on_done(self)


def _on_read(future: asyncio.Future[Any], event: Any) -> bool:
    message = event.batch_operations[0].message()
    if not future.done():
        future.set_result(grpc.aio.EOF if message is None else message)
    return message is not None and len(message) >= _LARGE_MESSAGE


def _on_write(future: asyncio.Future[None], event: Any) -> None:
    if not event.success:
        future.cancel()
    elif not future.done():
        future.set_result(None)


def _ignore(_event: Any) -> None:
    pass


class CoreListener:
    def __init__(self, find: FindMethod, options: Options) -> None:
        self._find = find
        self._loop = asyncio.get_running_loop()
        self._queue = cygrpc.CompletionQueue()
        self._server = cygrpc.Server(tuple(options.items()), False)
        self._server.register_completion_queue(self._queue)
        self.completions = Completions(self._queue)
        self._requested = 0
        self._stopping = False

    def bind(self, address: str, credentials: grpc.ServerCredentials | None) -> int:
        secrets = None if credentials is None else credentials._credentials
        port: int = self._server.add_http2_port(address.encode(), secrets)
        if not port:
            raise RuntimeError(f"grpcio cannot bind to {address}")
        return port

    def open(self) -> None:
        """Calls are served once something delivers the `completions`."""
        self._server.start()
        self._request_calls()

    async def start(self) -> None:
        self.open()
        self.completions.start()

    async def stop(self, timeout: float) -> None:
        self._stopping = True
        stopped = self._loop.create_future()
        self._server.shutdown(self._queue, stopped.set_result)
        await asyncio.wait([stopped], timeout=timeout)
        self._server.cancel_all_calls()
        await asyncio.wait([stopped], timeout=_CANCEL_SECONDS)

    def _request_calls(self) -> None:
        while self._requested < _CALLS_REQUESTED and not self._stopping:
            self._server.request_call(self._queue, self._queue, self._on_call)
            self._requested += 1

    def _on_call(self, event: Any) -> None:
        self._requested -= 1
        if self._requested <= _CALLS_REQUESTED - _REQUESTS_PER_BATCH:
            self._request_calls()
        if event.success:
            method = self._find(event.call_details.method.decode("utf-8", "replace"))
            CoreContext(event, self._loop).start(method)
