"""The response of a handle call on the link, as the caller's code reads it.

Serve's `DeploymentResponse` expects a future from its router, and a `ReplicaResult` from that
future. `UnaryResult` and `StreamResult` are both at once, and read from the call's `Inbox`.
"""

import asyncio
import inspect
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, NoReturn, Protocol

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError, TaskCancelledError
from ray.experimental import get_local_object_locations
from ray.serve._private.replica_result import ActorReplicaResult
from ray.serve.exceptions import RequestCancelledError
from ray.serve.handle import DeploymentResponse, DeploymentResponseGenerator

from . import values
from .grpc_transport import GrpcTransport
from .replica import LocalReplica, fetch
from .values import Encoded, Large, NotCarried, decode, decode_error, encode

# The callee's generator is paused while this many bytes of its stream are unread.
_MAX_UNREAD: Final = 4 * 1024 * 1024

# What a running call's timeout raises. Older releases wait for the reference before `ray.get`.
_WAITS_FOR_REF = "timeout_s" in inspect.signature(ActorReplicaResult.to_object_ref).parameters
_RunningTimeout = TimeoutError if _WAITS_FOR_REF else GetTimeoutError

# Half of the calls that a replica's actor runs at once. Health checks need the others.
_MAX_PENDING_REFS = 500
RESPONSES = (DeploymentResponse, DeploymentResponseGenerator)

Condition = Callable[["Inbox"], bool]


class Raised(NamedTuple):
    """The callee's exception."""

    encoded: bytes


@dataclass(slots=True, eq=False, repr=False)
class Inbox:
    """What has come back of one call. The router's loop writes, and any thread reads.

    An item is an encoded value, a `Raised`, or an `ObjectRef` to either.
    """

    grpc: GrpcTransport | None  # what encodes the items, if Ray does not
    items: deque[tuple[Any, int]] = field(default_factory=deque)  # each with its size
    assigned: bool = False  # it has left the queue for a replica
    ended: bool = False
    failure: BaseException | None = None  # why it ended early
    routed: Any = None  # Serve's own response, if its router took the call after all
    on_room: Callable[[], None] | None = None
    _waiters: deque[tuple[Condition, Callable[[], None]]] = field(default_factory=deque)
    _written: int = 0  # bytes
    _read: int = 0

    # For the writer, which wakes the readers with `notify`

    def add(self, item: Any, size: int) -> None:
        self._written += size
        self.items.append((item, size))

    def has_room(self, on_room: Callable[[], None]) -> bool:
        """If there is no room, `on_room` is called by the reader that makes some."""
        self.on_room = on_room  # Set first, since a reader may empty the inbox at any moment.
        if self._written - self._read < _MAX_UNREAD:
            self.on_room = None
            return True
        return False

    def notify(self) -> None:
        waiters = self._waiters
        for waiter in waiters.copy() if waiters else ():
            condition, callback = waiter
            if condition(self) and self._remove(waiter):
                callback()

    # For readers

    def is_assigned(self) -> bool:
        return self.assigned or self.ended

    def is_readable(self) -> bool:
        return self.ended or bool(self.items)

    def is_in_ray(self) -> bool:
        """Whether its result is with Serve's router or in the object store."""
        return self.routed is not None or isinstance(self.peek(), ray.ObjectRef)

    def peek(self) -> Any:
        """The first item, or None. A call with one result leaves it here, to be read again."""
        return self.items[0][0] if self.items else None

    def take(self) -> Any:
        """Raises `IndexError` if there is nothing."""
        item, size = self.items.popleft()
        self._read += size
        if (on_room := self.on_room) and self._written - self._read < _MAX_UNREAD // 2:
            self.on_room = None
            on_room()
        return item

    def when(self, condition: Condition, callback: Callable[[], None]) -> Any:
        """Call `callback` once the condition holds, on this thread or on the writer's."""
        waiter = (condition, callback)
        self._waiters.append(waiter)
        if condition(self) and self._remove(waiter):
            callback()
        return waiter

    async def wait(self, condition: Condition) -> None:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[None] = loop.create_future()

        def wake() -> None:
            with suppress(RuntimeError):  # That loop has closed.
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


class Control(Protocol):
    """What a result asks of its call. Safe on any thread."""

    def cancel(self) -> None: ...

    def on_wait_cancelled(self) -> None: ...

    def discard_output(self) -> None: ...


def cancelled() -> BaseException:
    error: BaseException = TaskCancelledError()
    return error


def inbox_of(response: Any) -> Inbox:
    """The inbox of a response that is passed to another call. Raises `NotCarried`."""
    result = response._replica_result_future
    if type(result) is UnaryResult:
        return result._inbox
    if not isinstance(response, DeploymentResponse):
        raise NotCarried("response_argument")
    inbox = Inbox(None)
    inbox.routed, inbox.ended = response, True
    return inbox


async def fetch_from_ray(inbox: Inbox) -> Encoded | None:
    """A result that came through Ray, or None if it failed or the link cannot carry it."""
    try:
        ref = await inbox.routed._to_object_ref() if inbox.routed else inbox.peek()
        # Where Ray can wait without fetching, a value that is too large stays on its node.
        await (ref._ready() if hasattr(ref, "_ready") else ref)
        if (get_local_object_locations([ref])[ref]["object_size"] or 0) > values.MAX_INLINE:
            return None
        return encode(await ref)
    except (Exception, asyncio.CancelledError):  # Serve's router then gives the caller the error.
        return None


class _Result:
    # Makes asyncio take this for a future, so that Serve awaits it with no trip round the loop.
    _asyncio_future_blocking = False

    def __init__(
        self, inbox: Inbox, control: Control, replica: LocalReplica, request_id: str
    ) -> None:
        self._inbox = inbox
        self._control = control
        self._replica = replica
        self._request_id = request_id
        self._ref: Any = None

    def __await__(self) -> Generator[Any, None, "_Result"]:
        yield from ()
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("The response of a handle call cannot be pickled.")

    def result(self, timeout: float | None = None) -> "_Result":
        return self

    def cancel(self) -> None:
        self._control.cancel()

    async def _wait(self, condition: Condition) -> None:
        try:
            await self._inbox.wait(condition)
        except asyncio.CancelledError:
            self._control.on_wait_cancelled()
            raise

    def _open(self, item: Any) -> Any:
        """Return or raise what an item holds. For None, raise the inbox's failure."""
        grpc = self._inbox.grpc
        if type(item) is bytes:
            return grpc.decode(item) if grpc else decode(item)
        if type(item) is Large:
            return grpc.decode(item.attachments[0]) if grpc else decode(item)
        if item is not None:
            raise grpc.decode_error(item.encoded) if grpc else decode_error(item.encoded)
        assert self._inbox.failure is not None
        raise self._inbox.failure.with_traceback(None)

    def _put(self, item: Any) -> Any:
        """An item as a reference. `ray.get` raises an object that is one of Ray's errors."""
        if type(item) is Raised:
            return ray.put(RayError.from_bytes(item.encoded) if item.encoded else cancelled())
        if item is None and isinstance(self._inbox.failure, RayError):
            return ray.put(self._inbox.failure)
        return ray.put(self._open(item))

    def _open_sync(self, item: Any, timeout: float | None = None) -> Any:
        try:
            is_ref = isinstance(item, ray.ObjectRef)
            return ray.get(item, timeout=timeout) if is_ref else self._open(item)
        except TaskCancelledError:
            raise RequestCancelledError(self._request_id) from None

    async def _open_async(self, item: Any) -> Any:
        try:
            return await item if isinstance(item, ray.ObjectRef) else self._open(item)
        except TaskCancelledError:
            raise asyncio.CancelledError from None


class UnaryResult(_Result):
    def get(self, timeout_s: float | None) -> Any:
        inbox, started_at = self._inbox, time.monotonic()
        if not inbox.block(Inbox.is_readable, timeout_s):
            in_ray_get = inbox.assigned and inbox.grpc is None
            raise (_RunningTimeout if in_ray_get else TimeoutError)("The call timed out.")
        if timeout_s is not None and timeout_s > 0:
            timeout_s = max(0.0, timeout_s - (time.monotonic() - started_at))
        if inbox.routed is not None:
            return inbox.routed.result(timeout_s=timeout_s, _skip_asyncio_check=True)
        return self._open_sync(inbox.peek(), timeout_s)

    async def get_async(self) -> Any:
        inbox = self._inbox
        if not inbox.is_readable():
            await self._wait(Inbox.is_readable)
        if inbox.routed is not None:
            return await (await inbox.routed._fetch_future_result_async()).get_async()
        return await self._open_async(inbox.peek())

    def to_object_ref(self, *, timeout_s: float | None = None) -> Any:
        inbox = self._inbox
        if not inbox.block(self._ref_condition(), timeout_s):
            raise TimeoutError("The call timed out.")
        if inbox.routed is not None:
            return inbox.routed._to_object_ref_sync(timeout_s, True)
        if not inbox.assigned:
            self._open_sync(None)
        return self._make_ref()

    async def to_object_ref_async(self) -> Any:
        inbox = self._inbox
        await self._wait(self._ref_condition())
        if inbox.routed is not None:
            return await inbox.routed._to_object_ref()
        if not inbox.assigned:
            await self._open_async(None)
        return self._make_ref()

    def _ref_condition(self) -> Condition:
        """A reference is made before its value has come, if this replica can serve it later."""
        replica = self._replica
        may_be_pending = (
            not replica.has_one_loop and len(replica.pending_results) < _MAX_PENDING_REFS
        )
        return Inbox.is_assigned if may_be_pending else Inbox.is_readable

    def _make_ref(self) -> Any:
        if self._ref is None:
            replica, item = self._replica, self._inbox.peek()
            if isinstance(item, ray.ObjectRef):
                self._ref = item
            elif replica.has_one_loop and self._inbox.is_readable():
                self._ref = self._put(item)
            else:
                ticket = replica.pending_results.add(self._serve_ref)
                self._ref = fetch(replica.actor_handle, ticket)
        return self._ref

    async def _serve_ref(self) -> Any:
        try:
            return await self.get_async()
        except asyncio.CancelledError:
            self.cancel()  # It may have been `ray.cancel`.
            raise
        except RayTaskError:
            raise
        except RayError as error:
            return error  # Ray raises it as it is. Raised here, it would be wrapped.


class StreamResult(_Result):
    def __del__(self) -> None:
        # In Serve, a generator whose response was dropped runs to its end.
        if not self._inbox.ended:
            self._control.discard_output()

    def __next__(self) -> Any:
        inbox = self._inbox
        while True:
            inbox.block(Inbox.is_readable)
            if inbox.routed is not None:
                return next(inbox.routed._fetch_future_result_sync())
            try:
                item = self._take(StopIteration)
            except IndexError:
                continue
            return self._open_sync(item)

    async def __anext__(self) -> Any:
        inbox = self._inbox
        while True:
            if not inbox.is_readable():
                await self._wait(Inbox.is_readable)
            if inbox.routed is not None:
                return await anext(await inbox.routed._fetch_future_result_async())
            try:
                item = self._take(StopAsyncIteration)
            except IndexError:
                continue
            return self._open(item) if type(item) is bytes else await self._open_async(item)

    def to_object_ref_gen(self) -> Any:
        return _References(self)

    def _take(self, stop: type[Exception]) -> Any:
        """Raises `IndexError` if another reader was faster."""
        inbox = self._inbox
        ended = inbox.ended  # Read first: the last item is written before it.
        try:
            return inbox.take()
        except IndexError:
            if not ended:
                raise
        if inbox.failure is None:
            raise stop
        return None


class _References:
    """A stream as references, like an `ObjectRefGenerator`.

    A real one would need a streaming call from the replica to itself. Ray 2.61 loses the large
    items of such a call, and can abort the process.
    """

    def __init__(self, stream: StreamResult) -> None:
        self._stream = stream
        self._inbox = stream._inbox
        self._failed = False

    def __iter__(self) -> "_References":
        return self

    def __aiter__(self) -> "_References":
        return self

    def __next__(self) -> Any:
        inbox = self._inbox
        while True:
            inbox.block(Inbox.is_readable)
            if inbox.routed is not None:
                return next(inbox.routed._to_object_ref_gen_sync(None, True))
            with suppress(IndexError):
                return self._take(StopIteration)

    async def __anext__(self) -> Any:
        inbox = self._inbox
        while True:
            await self._stream._wait(Inbox.is_readable)
            if inbox.routed is not None:
                return await anext(await inbox.routed._to_object_ref_gen())
            with suppress(IndexError):
                return self._take(StopAsyncIteration)

    def _take(self, stop: type[Exception]) -> Any:
        if self._failed:
            raise stop
        item = self._stream._take(stop)
        self._failed = item is None
        return item if isinstance(item, ray.ObjectRef) else self._stream._put(item)
