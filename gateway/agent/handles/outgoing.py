"""One handle call's way to a replica and back.

A call waits for any results that are its arguments, queues in its callee's pool, and opens a stream
on the link. Its results go into an `Inbox`, which the caller's response object reads. Until it has
been sent, it can still be *diverted*: handed to Serve's router, as if the agent were not there.

A large value travels as an *outline* and *attachments*. The attachments are its large buffers,
which bypass msgpack, and the outline is the rest.

All this runs on the loop of Serve's router, except where a method says otherwise.
"""

import enum
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from ...ray_compat.handles import values
from ...ray_compat.handles.grpc_transport import GrpcTransport
from ...ray_compat.handles.replica import fetch
from ...ray_compat.handles.result import (
    RESPONSES,
    Inbox,
    Raised,
    cancelled,
    fetch_from_ray,
    inbox_of,
)
from ...ray_compat.handles.router import (
    CalleeReplica,
    HandleRequest,
    ServeRouter,
    is_fetched,
    log_fault,
)
from ...ray_compat.handles.values import MIN_ATTACHMENT, Encoded, Large, NotCarried
from ...routing.pool import RejectReason
from ...routing.queue import NORMAL
from ...routing.replica import Replica
from ...wire.channel import Channel
from ...wire.frames import (
    WINDOW,
    Cancel,
    Credit,
    HandleDetails,
    Reply,
    SendBuffer,
    encode,
    encode_open,
)
from ...wire.messages import MessageDecoder
from ..stats import count_carried, count_not_carried
from . import KIND, LARGE_VALUE, TICKET, VALUE

if TYPE_CHECKING:
    from .client import Callee, HandleClient

_MAX_HEAD = 64 * 1024
_ITEM_OVERHEAD = 128  # bytes of memory that an item takes besides its own
_REFERENCE_SIZE = 1024 * 1024  # assumed for an unread item in the object store, of unknown size
# Empty values for the fields of a `RequestHead` that only HTTP uses, from `client` to `query`.
_NOT_HTTP = (None, None, "", "", "", "", b"", b"")


class Arguments:
    """A call's arguments as bytes. Other calls' results are added once they have come."""

    __slots__ = ("_fetched", "_keywords", "_positional", "_size", "awaited")

    def __init__(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """Raises `NotCarried`."""
        self.awaited: list[Inbox] = []
        self._fetched: dict[Inbox, Encoded | None] = {}
        self._size = 0
        self._positional = [self._encode(value) for value in arguments]
        self._keywords = {name: self._encode(value) for name, value in keywords.items()}

    def needs_ray(self) -> bool:
        """Whether `fetch` must come before `join`. Call it once each of `awaited` is readable."""
        return not self._fetched and any(inbox.is_in_ray() for inbox in self.awaited)

    async def fetch(self) -> None:
        for inbox in filter(Inbox.is_in_ray, self.awaited):
            self._fetched[inbox] = result = await fetch_from_ray(inbox)
            if result is None:
                return

    def join(self, attachments: list[bytes]) -> bytes:
        """Call it once each of `awaited` is readable. Raises `NotCarried`."""
        positional, keywords = self._positional, self._keywords
        if not self.awaited and self._size < MIN_ATTACHMENT:
            return values.pack((positional, keywords))
        outlines = [self._outline(value, attachments) for value in positional]
        named = {name: self._outline(value, attachments) for name, value in keywords.items()}
        return values.pack((outlines, named))

    def _encode(self, value: Any) -> Encoded | Inbox:
        if isinstance(value, RESPONSES):
            if (inbox := inbox_of(value)).grpc is not None:
                raise NotCarried("response_argument")
            self.awaited.append(inbox)
            return inbox
        encoded = values.encode(value)
        self._size += len(encoded)
        if self._size > values.MAX_INLINE:
            raise NotCarried("large")
        return encoded

    def _outline(self, value: Encoded | Inbox, attachments: list[bytes]) -> bytes:
        if isinstance(value, Inbox):
            value = self._fetched.get(value) or _result_of(value)
        if isinstance(value, bytes):
            return value
        attachments += value.attachments
        return value.outline


def _result_of(inbox: Inbox) -> Encoded:
    """Raises `NotCarried` for an error or an `ObjectRef`, so that Serve handles that call."""
    if isinstance(item := inbox.peek(), (bytes, Large)):
        return item
    raise NotCarried("response_argument")


class GrpcArguments:
    """The same for Serve's gRPC transport, which serializes all arguments together."""

    __slots__ = ("_encoded", "_grpc", "_places", "awaited")

    def __init__(
        self, grpc: GrpcTransport, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        """Raises `NotCarried`."""
        self._grpc = grpc
        self.awaited: list[Inbox] = []
        self._places: list[int | str] = []  # the position or keyword of each of `awaited`
        positional = tuple(map(self._set_aside, range(len(arguments)), arguments))
        named = {name: self._set_aside(name, value) for name, value in keywords.items()}
        self._encoded = grpc.encode_arguments(positional, named)

    def join(self, attachments: list[bytes]) -> bytes:
        """Call it once each of `awaited` is readable. Raises `NotCarried`."""
        results = map(_result_of, self.awaited)
        parts = self._encoded + [r if isinstance(r, bytes) else r.attachments[0] for r in results]
        self._grpc.check_size(sum(map(len, parts)))
        return values.pack((self._places, *[values.detach(part, attachments) for part in parts]))

    def _set_aside(self, place: int | str, value: Any) -> Any:
        if not isinstance(value, RESPONSES):
            return value
        inbox = inbox_of(value)
        if inbox.grpc is not self._grpc or not self._grpc.passes_results_on:
            raise NotCarried("response_argument")
        self.awaited.append(inbox)
        self._places.append(place)
        return None


class OutgoingState(enum.Enum):
    """A refusal leads from SENT back to QUEUED. Nothing else is ever sent again."""

    NEW = enum.auto()  # it may wait for the calls whose results are its arguments
    QUEUED = enum.auto()
    SENT = enum.auto()  # it holds a slot, though the link may still be opening
    DONE = enum.auto()


NEW, QUEUED, SENT, DONE = OutgoingState


class OutgoingCall:
    """A `Waiter` to its pool, a `Stream` to its link and a `Control` to its result."""

    # The pool reads these of every waiter. A handle call has no priority or sticky session.
    priority = NORMAL
    caller_name = ""
    affinity: tuple[bytes, ...] = ()
    home = ""
    arrival = 0
    submitted_at = 0.0

    _state = NEW
    _callee: "Callee"
    _replica: Replica
    _info: CalleeReplica
    _channel: Channel | None = None  # set while a stream is open
    _stream_id = 0
    _counted_as_queued = False
    _queue_seconds = 0.0
    _unacked_bytes = 0
    _ticket = ""  # for a value that is still to be fetched through Ray
    _discarding = False  # nobody will read its results, but it runs to its end
    _reads_ahead = False  # without limit, however little of the stream is read
    _is_counted = False  # in its callee's open calls

    def __init__(
        self,
        client: "HandleClient",
        router: ServeRouter,
        request: HandleRequest,
        arguments: Arguments | GrpcArguments,
    ) -> None:
        """On the thread of `.remote()`. Raises `NotCarried`."""
        self._names = names = request.describe()
        _, self._route, self.request_id, self.model_id, self.session_id = names
        try:
            pickled = values.encode_metadata(request.metadata)
            "".join(names).encode()  # A lone surrogate would fail later, in msgpack.
        except Exception:
            raise NotCarried("unpicklable") from None
        if len(pickled) > _MAX_HEAD:
            raise NotCarried("large")
        self.inbox = Inbox(request.grpc)
        self._details = HandleDetails(pickled, request.is_streaming)
        self._client = client
        self._router = router
        self._request = request
        self._arguments: Arguments | GrpcArguments | None = arguments  # until the call has ended
        self._arg_attachments: list[bytes] = []  # kept for a retry after a refusal
        self._result_attachments: list[bytes] = []  # whose outlines have not come yet
        self._body = SendBuffer()
        self._decoder = MessageDecoder()

    @property
    def request(self) -> "OutgoingCall":
        """Where the balancer finds `model_id`, `session_id` and `affinity`."""
        return self

    def start(self) -> None:
        try:
            self._client.counters.add_call(self._request)
            self._callee = self._client.callee(self._router)
        except Exception:
            self._give_up()
            return
        self._callee.open_calls += 1
        self._is_counted = True
        self._submit()

    @property
    def parent_id(self) -> str:
        return self._request.parent_id

    def read_ahead(self, callee: "Callee") -> None:
        """If this is a paused stream from `callee`, buffer the rest, so that it frees its slot."""
        if self.inbox.on_room is not None and self._callee is callee:
            self._reads_ahead, self.inbox.on_room = True, None
            self._read_on()

    def divert(self, reason: str) -> None:
        """Give a call that has not started to Serve's router."""
        self._leave_queue()
        count_not_carried(self._router.callee, reason)
        try:
            self.inbox.routed = self._request.send_by_serve()
        except Exception as error:
            self._end(error)
        else:
            self._end()

    # From the result, on any thread

    def cancel(self) -> None:
        self._client.post(self._cancel)

    def on_wait_cancelled(self) -> None:
        """As in Serve, this withdraws a queued call. Only gRPC also stops one that is running."""
        request = self._request
        # With a separate router loop, a task there reads a gRPC stream, and is not cancelled.
        read_elsewhere = request.is_streaming and request.has_separate_loop
        stops = request.grpc is not None and not read_elsewhere
        self._client.post(self._cancel if stops else self._cancel_if_unassigned)

    def discard_output(self) -> None:
        self._client.post(self._discard_output)

    # From the pool

    def on_assigned(self, replica: Replica, granted: bool) -> None:
        self._set_queued(False)
        self._state, self._replica, self._info = SENT, replica, self._callee.info_of(replica)
        self._router.count_running(self._info, 1)
        self._callee.links.to(self._callee.pool, replica).open(self, granted)

    def on_rejected(self, why: RejectReason) -> None:
        self.divert("unsupported")  # The pool has no limit and no timeout, so it never rejects.

    # From the link

    def on_open(self, channel: Channel, stream_id: int, granted: bool) -> bool:
        if self.inbox.ended:
            self._release()
            return False
        self._channel, self._stream_id = channel, stream_id
        self._queue_seconds = monotonic() - self.submitted_at
        body = self._body
        head = (*self._names, self._request.headers, *_NOT_HTTP, self._details)
        for attachment in self._arg_attachments:
            channel.attach(stream_id, attachment)
        data = body.take_first()
        frame = encode_open(stream_id, granted, KIND, head, data, not body.end_sent)
        try:
            self._client.send(channel, frame)
        except Exception:  # A frame that cannot be packed is not written.
            self._release()
            self._give_up()
            return False
        if not body.end_sent:
            self._send_body(channel)
        self.inbox.assigned = True
        self.inbox.notify()
        return True

    def on_credit(self, size: int) -> None:
        assert self._channel is not None
        if not self.inbox.ended:
            self._body.add_credit(size)
            self._send_body(self._channel)

    def on_attachment(self, data: bytes) -> None:
        if not self.inbox.ended:
            self._result_attachments.append(data)
            self._unacked_bytes += len(data)

    def on_reply(self, reply: Reply) -> None:
        inbox = self.inbox
        if inbox.ended:
            return
        for kind, payload in self._decoder.feed(reply.data):
            if kind == TICKET:
                self._ticket = payload.decode()
            elif kind == LARGE_VALUE:
                count = int.from_bytes(payload[:4], "big")
                large = Large(payload[4:], self._result_attachments[:count])
                del self._result_attachments[:count]
                if not self._discarding:
                    inbox.add(large, len(large))
            elif not self._discarding:
                item = payload if kind == VALUE else Raised(payload)
                inbox.add(item, len(payload) + _ITEM_OVERHEAD)
        if reply.finish is not None:
            self._end()
        else:
            self._unacked_bytes += len(reply.data)
            self._read_on()

    def on_end(self) -> None:
        self._release()
        self._end(cancelled())  # An end with no finish means that the handler was cancelled.

    def on_refused(self) -> None:
        self._release()
        if self.inbox.ended:
            return
        self.inbox.assigned = False
        if reason := self._callee.why_unusable():
            self.divert(reason)
            return
        self._body.rewind()
        self._state = QUEUED
        self._callee.pool.resubmit(self)
        self._set_queued(self._state is QUEUED)

    def on_lost(self) -> None:
        self._release()
        if self.inbox.grpc is not None:  # That transport cannot tell whether a replica has died.
            self._end(self._info.unavailable())
        elif not self.inbox.ended:
            self._client.run(self._fail_as_lost())

    def _submit(self) -> None:
        arguments = self._arguments
        if self._state is not NEW or arguments is None:
            return
        for inbox in arguments.awaited:
            if not inbox.is_readable():
                inbox.when(Inbox.is_readable, partial(self._client.post, self._submit))
                return
        if arguments.awaited and isinstance(arguments, Arguments) and arguments.needs_ray():
            self._client.run(self._fetch_and_submit(arguments))
            return
        try:
            if reason := self._callee.why_unusable():
                raise NotCarried(reason)
            if not self._router.is_available:
                raise NotCarried("no_replica")
            self._body.add(arguments.join(self._arg_attachments), True)
            queue_is_full = self._router.check_queue(self._request)
            if queue_is_full is None:
                self._request.trace()
        except NotCarried as error:
            self.divert(error.reason)
        except Exception:
            self._give_up()
        else:
            if queue_is_full is not None:
                self._end(queue_is_full)
                return
            self._state = QUEUED
            self._callee.pool.submit(self)
            self._set_queued(self._state is QUEUED)

    async def _fetch_and_submit(self, arguments: Arguments) -> None:
        await arguments.fetch()
        self._submit()

    def _give_up(self) -> None:
        """The agent's own code has raised before the call was sent, so Serve can take it."""
        log_fault()
        self.divert("unsupported")

    def _send_body(self, channel: Channel) -> None:
        body = self._body
        while body.can_send():
            channel.send_data(self._stream_id, body.take(), not body.end_sent)

    def _read_on(self) -> None:
        """Let the callee send more, unless the reader is behind."""
        inbox, channel = self.inbox, self._channel
        if inbox.ended or channel is None:
            return
        has_no_limit = self._discarding or self._reads_ahead
        if has_no_limit or inbox.has_room(partial(self._client.post, self._read_on)):
            if self._unacked_bytes >= WINDOW // 4:
                channel.send(encode(Credit(self._stream_id, self._unacked_bytes)))
                self._unacked_bytes = 0
            if self._ticket:
                ref, self._ticket = fetch(self._info.actor, self._ticket), ""
                if not self._discarding:
                    inbox.add(ref, _REFERENCE_SIZE)
                self._client.run(self._cancel_unless_fetched(ref))
        inbox.notify()

    async def _cancel_unless_fetched(self, ref: Any) -> None:
        if not await is_fetched(ref):
            self._interrupt()  # Otherwise the callee would keep its slot for ever.

    async def _fail_as_lost(self) -> None:
        self._end(await self._info.explain_lost_link())

    def _cancel(self) -> None:
        inbox = self.inbox
        if inbox.routed is not None:
            # Serve raises the error of a call that it could not send. Its reader gets that too.
            with suppress(Exception):
                inbox.routed.cancel()
        elif not inbox.ended and (self._details.is_streaming or not inbox.items):
            self._leave_queue()
            self._interrupt()
            self._end(cancelled())

    def _interrupt(self) -> None:
        # The slot stays taken until the handler has really stopped.
        if self._channel is not None:
            self._channel.send(encode(Cancel(self._stream_id, interrupt=True)))

    def _cancel_if_unassigned(self) -> None:
        if not self.inbox.is_assigned():
            self._cancel()

    def _discard_output(self) -> None:
        self._discarding = True
        self.inbox.items.clear()
        self._read_on()

    def _leave_queue(self) -> None:
        if self._state is QUEUED:
            self._callee.pool.withdraw(self)
            self._set_queued(False)

    def _set_queued(self, queued: bool) -> None:
        if queued != self._counted_as_queued:
            self._counted_as_queued = queued
            self._router.count_queued(1 if queued else -1)

    def _release(self) -> None:
        self._state, self._channel = DONE, None
        self._router.count_running(self._info, -1)
        self._callee.pool.release(self._replica)

    def _end(self, failure: BaseException | None = None) -> None:
        """End the call for its reader. Its slot is released separately, when the callee says so."""
        inbox = self.inbox
        if inbox.ended:
            return
        carried = inbox.routed is None and self.arrival > 0  # The pool numbers what it has taken.
        if carried:
            count_carried(self._router.callee)
        inbox.failure, inbox.ended, inbox.on_room = failure, True, None
        inbox.notify()
        if self._state is not SENT:
            self._state = DONE
        if self._is_counted:
            self._callee.open_calls -= 1
        self._client.replica.open_calls.remove(self._request.parent, self)
        self._request.forget_arguments()
        self._body.clear()
        self._arguments, self._arg_attachments, self._result_attachments = None, [], []
        if carried:
            self._router.count_routed(self._route)
            self._client.counters.add_wait(self._router, self._queue_seconds)
