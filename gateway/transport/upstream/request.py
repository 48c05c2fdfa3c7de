"""A request's way to a replica: wait in the queue, travel on a link, go again if that is safe."""

from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import Any

from gateway.base.errors import HANDLER_FAILED, REPLICA_LOST, TOO_MANY_QUEUED_BYTES, Failure, Reason
from gateway.base.request import Downstream, Request
from gateway.routing.pool import Pool, RejectReason
from gateway.routing.replica import Replica
from gateway.telemetry.recorder import Recorder
from gateway.transport.buffers import BufferAccount
from gateway.transport.upstream.link import Links
from gateway.wire import frames
from gateway.wire.channel import Channel
from gateway.wire.frames import BULK_PIECE, PIECE, WINDOW

_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "PUT", "DELETE"})
_REPLAY_SHARE, _MIN_REPLAYS = 0.2, 3
# A client's close arrives behind its body. Reading on past the size of its socket's buffers is
# the only way to learn that a queued request was abandoned.
_READ_AHEAD_WHILE_QUEUED = 8 * 1024 * 1024
_RETRY_AFTER = 1.0


class Upstreams:
    """What a worker's trips share."""

    def __init__(self, links: Links, budget: BufferAccount, recorder: Recorder) -> None:
        self.links = links
        self.budget = budget
        self.recorder = recorder
        self.replaying = 0

    def may_replay(self) -> bool:
        return self.replaying < max(_MIN_REPLAYS, _REPLAY_SHARE * self.recorder.open_requests())


class UpstreamRequest:
    """An `Upstream` to its receiver, a `Waiter` to its pool and a `Stream` to its link."""

    def __init__(
        self, trips: Upstreams, pool: Pool, request: Request, receiver: Downstream, kind: str = ""
    ) -> None:
        """`kind` names the agent's class of call, if that is not the request's protocol."""
        self.request = request
        self.priority = request.priority
        self._trips = trips
        self._pool = pool
        self._receiver: Downstream | None = receiver
        self._kind = kind or request.protocol
        self._unsent: deque[bytes] = deque()
        # Kept until the replica is known to have taken the request; at most one window.
        self._sent: list[bytes] | None = []
        self.arrival = 0
        self.submitted_at = 0.0
        self._replica: Replica | None = None  # set while a slot is held
        self._channel: Channel | None = None  # set while a stream is open
        self._stream_id = 0
        self._more = True
        self._end_sent = False
        self._held = 0  # bytes in `_unsent`
        self._charged = 0  # of those, bytes counted against the queues' budget
        self._credit = WINDOW
        self._owed = 0  # response bytes that the agent has no credit back for
        self._queued = False
        self._paused = False
        self._hung_up = False
        self._replayed = False

    # From the receiver

    def feed(self, data: bytes, more: bool) -> None:
        if self._receiver is None:
            return
        if data:
            self._unsent.append(data)
            self._held += len(data)
        self._more = more
        if self._channel is not None:
            self._send_body(self._channel)
        elif self._queued:
            self._charge()
        if more and self._held > (_READ_AHEAD_WHILE_QUEUED if self._queued else PIECE):
            self._pause()

    def start(self) -> None:
        self._queued = True
        self._pool.submit(self)
        if self._queued:
            self._charge()

    def resume(self) -> None:
        if self._owed and self._channel is not None:
            self._channel.send((frames.CREDIT, self._stream_id, self._owed))
            self._owed = 0

    def hang_up(self) -> None:
        self._hung_up = True
        if self._channel is not None:
            self._channel.send((frames.CANCEL, self._stream_id, False))

    def cancel(self) -> None:
        if self._let_go() is None:
            return
        if self._queued:
            self._leave_queue()
            self._pool.withdraw(self)
        elif self._channel is not None:
            if self._sent is not None:
                self._pool.patience.abandoned(self.submitted_at, self.request.queue_seconds)
            # The slot stays taken until the handler has really stopped.
            self._channel.send((frames.CANCEL, self._stream_id, True))

    # From the pool

    def assigned(self, replica: Replica, granted: bool) -> None:
        self._leave_queue()
        self._replica = replica
        self._trips.links.to(self._pool, replica).open(self, granted)

    def dismissed(self, why: RejectReason) -> None:
        self._leave_queue()
        self._fail(_dismissal(self._pool, why))

    # From the link

    def opened(self, channel: Channel, stream_id: int, granted: bool) -> bool:
        assert self._replica is not None
        if self._receiver is None:
            self._release()
            return False
        request = self.request
        request.replica_id = self._replica.id
        request.queue_seconds = monotonic() - self.submitted_at
        self._channel, self._stream_id = channel, stream_id
        root = request.root_path
        head = (
            request.method,
            request.route,
            request.id,
            request.model_id,
            request.session_id,
            request.headers,
            request.client,
            request.server,
            request.version,
            request.scheme,
            root + request.prefix,
            root + request.path,
            root.encode() + request.raw_path if root else request.raw_path,
            request.query,
            request.extra,
        )
        data = self._next_piece() if self._unsent and len(self._unsent[0]) < BULK_PIECE else b""
        self._end_sent = not self._more and not self._unsent
        # A replica with no other work from us may be idle, so company is not worth waiting for.
        alone = self._replica.inflight == 1
        send = channel.add if alone else channel.send
        send((frames.OPEN, stream_id, granted, self._kind, head, data, not self._end_sent))
        if not self._end_sent:
            self._send_body(channel)
        if self._hung_up:
            self.hang_up()
        if alone:
            channel.flush()
        return True

    def credited(self, size: int) -> None:
        assert self._channel is not None
        self._sent = None
        self._credit += size
        if self._receiver is not None:
            self._send_body(self._channel)

    def replied(self, head: Any, data: bytes, finish: Sequence[Any] | None) -> None:
        self._sent = None
        receiver = self._receiver
        if receiver is None:
            return
        if finish is not None:
            self.request.replica_seconds, self.request.facts = finish[:2]
            self._let_go()
            receiver.reply(head, data, False)
        elif head is not None or data:
            receiver.reply(head, data, True)
            self._owed += len(data)
            if self._owed >= WINDOW // 4 and self._receiver is not None and receiver.is_writable():
                self.resume()

    def ended(self) -> None:
        self._release()
        if self._receiver is not None:
            self._fail(HANDLER_FAILED)

    def refused(self) -> None:
        self._go_again("refused")

    def lost(self) -> None:
        if (
            self._receiver is not None
            and self._sent is not None
            and self.request.method in _IDEMPOTENT
            and not self._replayed
            and self._trips.may_replay()
        ):
            self._replayed = True
            self._trips.replaying += 1
            self._go_again("replayed")
        else:
            self._release()
            self._fail(REPLICA_LOST)

    def _go_again(self, why: str) -> None:
        self._release()
        if self._receiver is None:
            return
        assert self._sent is not None
        self._trips.recorder.count("retries", (self._pool.app, why))
        self._unsent.extendleft(reversed(self._sent))
        self._held += sum(map(len, self._sent))
        self._sent, self._credit = [], WINDOW
        self._queued = True
        self._pool.resubmit(self)
        if self._queued:
            self._charge()
            self._unpause()

    def _send_body(self, channel: Channel) -> None:
        while not self._end_sent and (self._credit if self._unsent else not self._more):
            data = self._next_piece() if self._unsent else b""
            self._end_sent = not self._more and not self._unsent
            channel.send_data(self._stream_id, data, not self._end_sent)
        if self._held <= PIECE:
            self._unpause()

    def _next_piece(self) -> bytes:
        piece = self._unsent.popleft()
        size = min(self._credit, PIECE)
        if len(piece) > size:
            # Views, so that cutting a large message does not copy the rest of it each time.
            view: Any = memoryview(piece)
            piece = view[:size]
            self._unsent.appendleft(view[size:])
        self._credit -= len(piece)
        self._held -= len(piece)
        if self._sent is not None:
            self._sent.append(piece)
        return piece

    def _charge(self) -> None:
        budget = self._trips.budget
        budget.queued_bytes += self._held - self._charged
        self._charged = self._held
        if self._held and budget.queued_bytes > budget.limits.max_queued_bytes:
            self._leave_queue()
            self._pool.withdraw(self)
            self._fail(TOO_MANY_QUEUED_BYTES)

    def _leave_queue(self) -> None:
        self._queued = False
        if self._charged:
            self._trips.budget.queued_bytes -= self._charged
            self._charged = 0

    def _pause(self) -> None:
        if not self._paused and self._receiver is not None:
            self._paused = True
            self._receiver.pause_reading()

    def _unpause(self) -> None:
        if self._paused and self._receiver is not None:
            self._paused = False
            self._receiver.resume_reading()

    def _release(self) -> None:
        replica, self._replica, self._channel = self._replica, None, None
        assert replica is not None
        self._pool.release(replica)

    def _fail(self, failure: Failure) -> None:
        if receiver := self._let_go():
            receiver.fail(failure)

    def _let_go(self) -> Downstream | None:
        """The receiver is about to hear its last. Returns it, unless it already has."""
        receiver, self._receiver = self._receiver, None
        if receiver is not None:
            self._unsent.clear()
            if self._replayed:
                self._trips.replaying -= 1
        return receiver


def _dismissal(pool: Pool, why: RejectReason) -> Failure:
    if why is RejectReason.UNAVAILABLE:
        deployment = f"Deployment(name='{pool.name}', app='{pool.app}')"
        return Failure(
            Reason.UNAVAILABLE, f"{deployment} is unavailable because it failed to deploy."
        )
    status, retry_after = pool.record.get("refusal", (None, None))
    if why is RejectReason.QUEUE_FULL:
        message = (
            f"Request dropped due to backpressure (num_queued_requests={pool.queue.size}, "
            f"max_queued_requests={pool.max_queued})."
        )
    else:
        message = "Request dropped because no replica had room for it in time."
    retry_after = _RETRY_AFTER if retry_after is None else retry_after
    return Failure(Reason.OVERLOADED, message, retry_after, status)
