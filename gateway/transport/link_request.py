"""A request's way to a replica: wait in the queue, travel on a link, and retry if that is safe.

A request that a replica refused has run no user code, so it always goes back to the queue. One
whose link broke may have run. It is replayed at most once, if its method is safe and no part of
the response has come.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from time import monotonic
from typing import Any

from gateway.base.errors import HANDLER_FAILED, REPLICA_LOST, SESSION_ENDED, Failure, Reason
from gateway.base.request import Request
from gateway.base.stream import Downstream
from gateway.routing.pool import Pool, RejectReason
from gateway.routing.replica import Replica
from gateway.transport.memory import BufferAccount
from gateway.wire import frames
from gateway.wire.channel import Channel
from gateway.wire.frames import PIECE, WINDOW, Cancel, Credit, Idle, Reply, SendBuffer, encode
from gateway.wire.link import Links

logger = logging.getLogger(__name__)

_RETRY_AFTER = 1.0
# Only these may run twice. PUT and DELETE should be idempotent, but no handler is held to that.
_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})
_REPLAY_SHARE, _MIN_REPLAYS = 0.2, 3
# A client's close arrives behind its body. Reading on past the size of its socket's buffers is
# the only way to learn that a queued request was abandoned.
_READ_AHEAD_WHILE_QUEUED = 8 * 1024 * 1024
_SMALL_BODY = 4096
_UNFIT_HEAD = Failure(Reason.HEAD_TOO_LARGE, "The request's head is too large to pass on.")


class UpstreamState(Enum):
    """A retry leads from ASSIGNED or SENT back to QUEUED. From ASSIGNED on, it holds a slot."""

    NEW = auto()
    QUEUED = auto()
    ASSIGNED = auto()  # to a replica, whose link may still be opening
    SENT = auto()  # but the agent has not answered, so it can still be sent again
    ACCEPTED = auto()
    DONE = auto()


# Globals, because looking up an enum's member is slow before Python 3.12.
NEW, QUEUED, ASSIGNED, SENT, ACCEPTED, DONE = UpstreamState


@dataclass(eq=False)
class UpstreamContext:
    """What a worker's upstream requests share."""

    links: Links
    buffers: BufferAccount
    open_requests: Callable[[], int]
    count_retry: Callable[[str, str], None]  # with the application's name and the reason
    replaying: int = 0

    def may_replay(self) -> bool:
        """A retry budget, so that lost links cannot multiply the load."""
        return self.replaying < max(_MIN_REPLAYS, _REPLAY_SHARE * self.open_requests())


class UpstreamRequest:
    """An `Upstream` to its downstream, a `Waiter` to its pool and a `Stream` to its link."""

    __slots__ = (
        "_body",
        "_channel",
        "_counted",
        "_downstream",
        "_finished",
        "_hung_up",
        "_is_idle",
        "_kind",
        "_paused",
        "_pool",
        "_replayed",
        "_replica",
        "_small_body",
        "_state",
        "_status",
        "_stream_id",
        "_unacked_bytes",
        "_upstreams",
        "arrival",
        "priority",
        "request",
        "submitted_at",
    )

    def __init__(
        self,
        upstreams: UpstreamContext,
        pool: Pool,
        request: Request,
        downstream: Downstream,
        kind: str = "",
    ) -> None:
        """`kind` names the agent's class of call, if that is not the request's protocol."""
        self.request = request
        self.priority = request.priority
        self.arrival = 0
        self.submitted_at = 0.0
        self._upstreams = upstreams
        self._pool = pool
        self._downstream: Downstream | None = downstream  # None once it is finished or has left
        self._kind = kind or request.protocol
        self._state = NEW
        # A small body that comes whole fits in the first frame, and needs no buffer.
        self._small_body: bytes | None = None
        self._body: SendBuffer | None = None
        self._replica: Replica | None = None  # set while a slot is held
        self._channel: Channel | None = None  # set while a stream is open
        self._stream_id = self._status = 0
        self._counted = False  # whether the memory account holds bytes of this request
        self._unacked_bytes = 0  # of the response, for which the agent has no credit back
        self._paused = self._hung_up = self._replayed = self._finished = self._is_idle = False

    @property
    def caller_name(self) -> str:
        return self.request.caller.unique_name if self.request.caller else ""

    @property
    def is_queued(self) -> bool:
        return self._state is QUEUED

    # From the downstream

    def on_request_body(self, data: bytes, end_stream: bool) -> None:
        if self._downstream is None:
            return
        body = self._body
        if body is None:
            if end_stream and self._state is NEW and len(data) <= _SMALL_BODY:
                self._small_body = data  # It counts against memory only if it must queue.
                return
            body = self._body = SendBuffer()
        body.add(data, end_stream)
        if self._channel is not None:
            self._send_body(self._channel, body)
        if not end_stream:
            limit = _READ_AHEAD_WHILE_QUEUED if self._state is QUEUED else PIECE
            if body.size > limit:
                self._set_paused(True)
        # A small whole body is about to be started, and counts only if it must then queue.
        if self._state is not NEW or not end_stream or body.size > _SMALL_BODY:
            self._count_bytes()

    def start(self) -> None:
        self._state = QUEUED
        self._pool.submit(self)
        if self._state is QUEUED:
            self._count_bytes()

    def resume_writing(self) -> None:
        if self._unacked_bytes and self._channel is not None:
            self._channel.send(encode(Credit(self._stream_id, self._unacked_bytes)))
            self._unacked_bytes = 0

    def hang_up(self) -> None:
        self._hung_up = True
        if self._channel is not None:
            self._channel.send(encode(Cancel(self._stream_id, interrupt=False)))

    def give_up_slot(self) -> None:
        """For a stream that will stay open and idle, so that it keeps no other request waiting."""
        if self._channel is not None and self._replica is not None and not self._is_idle:
            self._is_idle = True
            self._channel.send(encode(Idle(self._stream_id)))
            self._pool.release(self._replica)

    def cancel(self) -> None:
        if self._detach() is None:
            return
        if self._state is QUEUED:
            self._state = DONE
            self._pool.withdraw(self)
        elif self._channel is not None:
            end_sent = self._body is None or self._body.end_sent
            if self.request.info.used_all_time and end_sent and not self._status:
                assert self._replica is not None
                self._pool.outliers.record(self._replica, True)
            if self._state is SENT:
                waited = self.request.info.queue_seconds
                self._pool.adaptive_timeout.abandoned(self.submitted_at, waited)
            # The slot stays taken until the handler has really stopped.
            self._channel.send(encode(Cancel(self._stream_id, interrupt=True)))

    def shed(self, failure: Failure) -> None:
        """The worker's memory is full, and this request holds the most."""
        if (downstream := self._downstream) is not None:
            self.cancel()
            downstream.on_failure(failure)

    # From the pool

    def on_assigned(self, replica: Replica, granted: bool) -> None:
        self._state, self._replica = ASSIGNED, replica
        if self._counted:
            self._count_bytes()
        self._upstreams.links.to(self._pool, replica).open(self, granted)

    def on_rejected(self, why: RejectReason) -> None:
        if why is RejectReason.HOME_GONE and self.request.may_leave_home:
            self.request.home = ""
            self._pool.resubmit(self)
            return
        self._state = DONE
        self._fail(rejection(self._pool, why))

    # From the link

    def on_open(self, channel: Channel, stream_id: int, granted: bool) -> bool:
        assert self._replica is not None
        if self._downstream is None:
            self._release()
            return False
        info = self.request.info
        info.replica_id = self._replica.id
        info.queue_seconds = monotonic() - self.submitted_at
        self._state, self._channel, self._stream_id = SENT, channel, stream_id
        data, rest = self._small_body, None
        if data is None:
            body = self._body = self._body or SendBuffer()
            data = body.take_first()
            rest = None if body.end_sent else body
        head = _head_of(self.request)
        frame = frames.encode_open(stream_id, granted, self._kind, head, data, rest is not None)
        # Flush at once if the replica has nothing else from us: batching would only add delay.
        alone = self._replica.inflight == 1
        try:
            if alone:
                channel.add(frame)
            else:
                channel.send(frame)
        except ValueError as error:  # too large for a frame, or text that cannot be encoded
            logger.warning("A request to %s does not fit the link: %s", self._pool.app, error)
            self._release()
            self._fail(_UNFIT_HEAD)
            return False
        if rest is not None:
            self._send_body(channel, rest)
        if self._hung_up:
            self.hang_up()
        if alone:
            channel.flush()
        return True

    def on_credit(self, size: int) -> None:
        assert self._channel is not None
        self._accept()
        if self._body is not None and self._downstream is not None:
            self._body.add_credit(size)
            self._send_body(self._channel, self._body)
            self._count_bytes()

    def on_reply(self, reply: Reply) -> None:
        if reply.sizes:
            reply = self._relay_all_but_last(reply, reply.sizes)
        head, data, finish, end = reply.head, reply.data, reply.finish, reply.end
        downstream, replica = self._downstream, self._replica
        if replica is None:
            return
        if head is not None:
            self._status, _ = head
        # Only the end says whether the handler failed, and it may come after the response.
        if end is not None and (downstream is not None or self._finished):
            _, failed, log_fields = end
            if log_fields and downstream is not None:
                self.request.info.log_fields = log_fields
            self._pool.outliers.record(replica, failed or self._status >= 500)
        if downstream is None:
            return
        if finish is not None:
            self._finished = True
            info = self.request.info
            info.replica_seconds, standby_seconds, info.log_fields = finish
            info.queue_seconds += standby_seconds
            self._detach()
        elif self._state is SENT:
            self._accept()
        self._relay(downstream, head, data, finish is not None)

    def _relay_all_but_last(self, reply: Reply, sizes: Sequence[int]) -> Reply:
        """Returns the rest of the reply, with its last chunk."""
        data, start = reply.data, sizes[0]
        self.on_reply(Reply(reply.stream, reply.head, data[:start], None, None))
        for size in sizes[1:]:
            if self._downstream is not None:
                self._relay(self._downstream, None, data[start : start + size], False)
            start += size
        return Reply(reply.stream, None, data[start:], reply.finish, reply.end)

    def _relay(
        self,
        downstream: Downstream,
        head: frames.ResponseHead | None,
        data: bytes,
        end_stream: bool,
    ) -> None:
        try:
            if head is not None:
                status, headers = head
                downstream.on_response_head(status, headers, data, end_stream)
            elif data or end_stream:
                downstream.on_response_body(data, end_stream)
        except Exception:
            # Caught here, or it would end every stream on the link.
            logger.exception("Could not relay a response of %s.", self._pool.app)
            self.cancel()
            downstream.on_failure(HANDLER_FAILED)
        if self._downstream is not None:
            self._unacked_bytes += len(data)
            if self._unacked_bytes >= WINDOW // 4 and downstream.is_writable():
                self.resume_writing()

    def on_attachment(self, data: bytes) -> None:
        raise frames.ProtocolError("only a handle call has attachments")

    def on_end(self) -> None:
        self._release()
        if self._downstream is not None:
            self._fail(HANDLER_FAILED)

    def on_refused(self) -> None:
        self._retry("refused")

    def on_lost(self) -> None:
        replica, pool = self._replica, self._pool
        assert replica is not None
        if not self._may_replay() or (replica.stopping and not pool.has_usable_replica()):
            self._release()
            self._fail(REPLICA_LOST)
            return
        self._replayed = True
        self._upstreams.replaying += 1
        if pool.has_usable_replica():
            self._retry("replayed")
        else:
            # Only the link may have broken, so wait for one more dial.
            self._start_over("replayed")
            self._state, self._channel = ASSIGNED, None
            self._upstreams.links.to(pool, replica).open(self, granted=False)

    def _may_replay(self) -> bool:
        return (
            self._downstream is not None
            and self._state is SENT
            and self.request.method in _SAFE_METHODS
            and not self._replayed
            and self._upstreams.may_replay()
        )

    def _accept(self) -> None:
        self._state, self._small_body = ACCEPTED, None
        if self._body is not None:
            self._body.forget_sent()
        if self._counted:
            self._count_bytes()

    def _retry(self, why: str) -> None:
        self._release()
        if self._downstream is None:
            return
        # A replay must not wait for a successor: this request may be what ended the replica.
        if self._replayed and not self._pool.has_usable_replica():
            self._fail(REPLICA_LOST)
            return
        self._start_over(why)
        self._state = QUEUED
        self._resubmit()
        if self._state is QUEUED:
            self._set_paused(False)
            self._count_bytes()

    def _resubmit(self) -> None:
        """A subclass may send the request elsewhere."""
        self._pool.resubmit(self)

    def _start_over(self, why: str) -> None:
        self._upstreams.count_retry(self._pool.app, why)
        if self._body is not None:
            self._body.rewind()

    def _send_body(self, channel: Channel, body: SendBuffer) -> None:
        while body.can_send():
            channel.send_data(self._stream_id, body.take(), not body.end_sent)
        if body.size <= PIECE:
            self._set_paused(False)

    def _count_bytes(self) -> None:
        """Call this last: going over the memory budget may end any request, including this one."""
        size = self._body.held_bytes if self._body else len(self._small_body or b"")
        if size or self._counted:
            self._counted = size > 0
            self._upstreams.buffers.hold_request(self, size, queued=self._state is QUEUED)

    def _set_paused(self, paused: bool) -> None:
        if paused != self._paused and (downstream := self._downstream) is not None:
            self._paused = paused
            (downstream.pause_reading if paused else downstream.resume_reading)()

    def _release(self) -> None:
        replica, self._replica, self._channel = self._replica, None, None
        assert replica is not None
        self._state = DONE
        if not self._is_idle:
            self._pool.release(replica)

    def _fail(self, failure: Failure) -> None:
        if downstream := self._detach():
            downstream.on_failure(failure)

    def _detach(self) -> Downstream | None:
        """Detach the downstream, and return it unless it is already detached."""
        downstream, self._downstream = self._downstream, None
        if downstream is not None:
            if self._counted:
                self._small_body = None
                if self._body is not None:
                    self._body.clear()
                self._count_bytes()
            if self._replayed:
                self._upstreams.replaying -= 1
        return downstream


def _head_of(request: Request) -> tuple[Any, ...]:
    """The fields of a `RequestHead`, as a plain tuple because that is faster to make."""
    if request.root_path or request.by_host:
        root_path, path, raw_path = request.as_mounted()
    else:
        root_path, path, raw_path = request.prefix, request.path, request.raw_path
    return (
        request.method,
        request.info.route,
        request.id,
        request.model_id,
        request.session_id,
        request.headers,
        request.client,
        request.server,
        request.version,
        request.scheme,
        root_path,
        path,
        raw_path,
        request.query,
        request.details,
    )


def rejection(pool: Pool, why: RejectReason) -> Failure:
    """What a client is told when a pool turns its request away."""
    if why is RejectReason.HOME_GONE:
        return SESSION_ENDED
    if why is RejectReason.UNAVAILABLE:
        deployment = f"Deployment(name='{pool.name}', app='{pool.app}')"
        return Failure(
            Reason.UNAVAILABLE, f"{deployment} is unavailable because it failed to deploy."
        )
    if why is RejectReason.QUEUE_FULL:
        message = (
            f"Request dropped due to backpressure (num_queued_requests={pool.queue.size}, "
            f"max_queued_requests={pool.max_queued})."
        )
    else:
        message = "Request dropped because no replica had room for it in time."
    config = pool.config
    retry_after = _RETRY_AFTER if config.retry_after is None else config.retry_after
    return Failure(Reason.OVERLOADED, message, retry_after, config.reject_status)
