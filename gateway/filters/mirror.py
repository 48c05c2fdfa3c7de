"""Sends copies of a request to other applications, without the client noticing."""

import dataclasses
from collections.abc import Sequence

import msgpack

from gateway.base.errors import Failure
from gateway.base.request import GRPC, Downstream, Request, ResponseHead, Upstream
from gateway.config.schema import MIB, Limits
from gateway.proxy.exchange import Exchange
from gateway.routing.queue import PRIORITIES
from gateway.transport.buffers import BufferAccount
from gateway.transport.upstream.request import Upstreams
from gateway.wire import messages

# Bounds on what slow mirrors can cost a worker.
MAX_COPIES = 128
MAX_BYTES = 32 * MIB
COPY_TIMEOUT = 60.0


class Mirrors:
    """A worker's open copies."""

    def __init__(self, trips: Upstreams) -> None:
        # Budgets of their own, or waiting copies would use up the room for clients' requests.
        self.trips = Upstreams(
            trips.links, BufferAccount(Limits(max_queued_bytes=MAX_BYTES)), trips.recorder
        )
        self.open: set[Copy] = set()
        self.held = 0

    def copy(self, request: Request, app: str) -> "Copy | None":
        """The caller gives the copy's exchange its upstream."""
        if len(self.open) >= MAX_COPIES:
            self.count_dropped(app)
            return None
        own = dataclasses.replace(
            request,
            headers=list(request.headers),
            timeout=COPY_TIMEOUT,
            outlives_client=False,
            priority=PRIORITIES["low"],
        )
        return Copy(self, own)

    def count_dropped(self, app: str) -> None:
        self.trips.recorder.count("mirrors_dropped", (app,))


class Copy:
    """The client of a copy. It drops the answer, and drops the copy rather than slow the body."""

    def __init__(self, mirrors: Mirrors, request: Request) -> None:
        self.exchange = Exchange(request, self, mirrors.trips.recorder)
        self._mirrors = mirrors
        self._grpc_records = messages.MessageDecoder() if request.protocol == GRPC else None
        self._paused = False
        self._held = 0  # bytes that flow control does not bound
        mirrors.open.add(self)

    def feed(self, data: bytes, more: bool) -> None:
        self.exchange.feed(data, more)
        if data and (self._paused or not more) and not self.exchange.done:
            self._held += len(data)
            self._mirrors.held += len(data)
            if self._mirrors.held > MAX_BYTES:
                self._mirrors.count_dropped(self.exchange.request.app)
                self.abandon()

    def abandon(self) -> None:
        self._end()
        self.exchange.cancel()

    def reply(self, head: ResponseHead | None, data: bytes, more: bool) -> None:
        # A gRPC call's status is in its body, and metrics need it.
        for kind, payload in self._grpc_records.feed(data) if self._grpc_records else ():
            if kind == messages.STATUS:
                self.exchange.request.outcome = msgpack.unpackb(payload)[0]
        if not more:
            self._end()

    def fail(self, failure: Failure) -> None:
        self._end()

    def is_writable(self) -> bool:
        return True

    def pause_reading(self) -> None:
        self._paused = True

    def resume_reading(self) -> None:
        self._mirrors.held -= self._held
        self._paused, self._held = False, 0

    def _end(self) -> None:
        self.resume_reading()
        self._mirrors.open.discard(self)


class Tee:
    """Stands between an exchange and its real upstream, and passes the request on to copies."""

    primary: Upstream

    def __init__(self, receiver: Downstream, copies: Sequence[Copy]) -> None:
        self._receiver = receiver
        self._copies = copies
        self._complete = self._started = False

    # From the exchange

    def feed(self, data: bytes, more: bool) -> None:
        self._complete = not more
        self.primary.feed(data, more)
        for copy in self._copies:
            copy.feed(data, more)

    def start(self) -> None:
        self._started = True
        self.primary.start()
        for copy in self._copies:
            copy.exchange.start()

    def resume(self) -> None:
        self.primary.resume()

    def hang_up(self) -> None:
        self.primary.hang_up()

    def cancel(self) -> None:
        self.primary.cancel()
        self._abandon_unfinished()

    # From the real upstream

    def reply(self, head: ResponseHead | None, data: bytes, more: bool) -> None:
        self._receiver.reply(head, data, more)
        if not more:
            self._abandon_unfinished()

    def fail(self, failure: Failure) -> None:
        self._receiver.fail(failure)

    def is_writable(self) -> bool:
        return self._receiver.is_writable()

    def pause_reading(self) -> None:
        self._receiver.pause_reading()

    def resume_reading(self) -> None:
        self._receiver.resume_reading()

    def _abandon_unfinished(self) -> None:
        """The rest of the request will never come, and copies must not hold slots for it."""
        if not (self._complete and self._started):
            for copy in self._copies:
                copy.abandon()
