"""The calling end of the link: one connection to each replica's agent, opened on first use.

Workers use it, and so do replicas for their handle calls. A link passes each frame to its stream,
keeps the pool's view of the replica up to date, and dials again when it breaks.
"""

import asyncio
import logging
import socket
import struct
import sys
import time
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from ..routing.outliers import needs_review
from ..routing.pool import Pool
from ..routing.replica import Replica
from . import frames
from .channel import MAX_LINK_BLOCK, Channel, Pack
from .handshake import dial, link_key, open_greeted
from .receipts import ReceiptReader

logger = logging.getLogger(__name__)

T = TypeVar("T")

_DIAL_SECONDS = 3.0
_SILENCE_SECONDS = 3.0
_IDLE_SECONDS = 300.0
# An agent sends its stats every second, and links are checked twice a second.
_SILENT_CHECKS = 10
# A link that stays up this long clears the replica's record of failures.
_STABLE_SECONDS = 30.0
# From Linux's struct tcp_info: retransmits, unanswered probes, the retransmission timeout in
# microseconds, and ms since the last ACK.
_TCP_INFO = struct.Struct("2xBB4xI44xI")


class Stream(Protocol):
    """One request on a link. It hears exactly one of `on_end`, `on_refused` and `on_lost`."""

    def on_open(self, channel: Channel, stream_id: int, granted: bool) -> bool:
        """Send the request. False means that it was cancelled or cannot be sent, and has ended."""

    def on_credit(self, size: int) -> None: ...

    def on_reply(self, reply: frames.Reply) -> None: ...

    def on_attachment(self, data: bytes) -> None:
        """Only on a channel that allows them."""

    def on_end(self) -> None: ...

    def on_refused(self) -> None:
        """No user code ran."""

    def on_lost(self) -> None:
        """The link broke, and user code may have run."""


async def dial_replica(
    replica_id: str, host: str, port: int, secrets: Sequence[str], require_tls: bool
) -> Channel:
    keys = [link_key(secret, replica_id) for secret in secrets]
    return await _in_time(dial(host, port, keys, MAX_LINK_BLOCK, require_tls=require_tls))


async def _in_time(opening: Awaitable[T]) -> T:
    try:
        return await asyncio.wait_for(opening, _DIAL_SECONDS)
    except asyncio.TimeoutError:
        raise ConnectionError(f"no answer in {_DIAL_SECONDS:g} s") from None


class Links:
    """The links of one event loop, by replica."""

    def __init__(self, pack: Pack | None = None) -> None:
        """`pack` is a faster msgpack encoder, for a process that has one."""
        self.pack = pack
        self.secrets: Sequence[str] = ()
        self.require_tls = False
        self.by_replica: dict[Replica, Link] = {}

    def to(self, pool: Pool, replica: Replica) -> "Link":
        link = self.by_replica.get(replica)
        if link is None:
            link = self.by_replica[replica] = Link(self, pool, replica)
        return link

    def secrets_for(self, replica: Replica) -> Sequence[str]:
        """A subclass may have secrets for each callee of a handle, or for each cluster."""
        return self.secrets

    def requires_tls(self, replica: Replica) -> bool:
        return self.require_tls

    async def dial(self, replica: Replica) -> tuple[Channel, ReceiptReader]:
        channel = await dial_replica(
            replica.id,
            replica.host,
            replica.port,
            self.secrets_for(replica),
            self.requires_tls(replica),
        )
        channel.pack = self.pack or channel.pack
        try:
            sock, greeting = await _in_time(open_greeted(replica.host, replica.port))
        except BaseException:
            channel.abort()
            raise
        channel.send(frames.encode(frames.Receipts(greeting)))
        return channel, ReceiptReader(sock)

    def check(self) -> None:
        """Called twice a second."""
        now = time.monotonic()
        links = list(self.by_replica.values())
        for link in links:
            link.check(now)
        for pool in {link.pool for link in links if needs_review(link.replica)}:
            pool.review_outliers()

    def close(self) -> None:
        for link in list(self.by_replica.values()):
            link.close()


class Link:
    def __init__(self, links: Links, pool: Pool, replica: Replica) -> None:
        self.pool = pool
        self.replica = replica
        self.channel: Channel | None = None
        self.stats: dict[str, float] = {}
        self._links = links
        self._receipts: ReceiptReader  # of the open channel
        self._receipt_reads: set[asyncio.Task[int | None]] = set()
        self._streams: dict[int, Stream] = {}
        self._waiting: list[Stream] = []  # for the channel to open
        self._last_id = self._last_id_checked = 0
        self._used_at = self._opened_at = time.monotonic()
        self._closed = False
        self._silent_checks = 0
        self._standby_offered = 0
        self._limit_told = 0  # to the agent, on the open channel
        self._dialling = asyncio.create_task(self._dial(0))

    def open(self, stream: Stream, granted: bool) -> None:
        if self.channel is None:
            self._waiting.append(stream)
        else:
            if self.replica.max_open != self._limit_told:
                self._tell_limit(self.channel)
            self._last_id = stream_id = self._last_id + 1
            if stream.on_open(self.channel, stream_id, granted):
                self._streams[stream_id] = stream
            elif granted:
                self.channel.send(frames.encode(frames.Return()))

    def check(self, now: float) -> None:
        replica = self.replica
        # The load that others put on the replica is old news, so it decays. Otherwise it could
        # keep requests away for good.
        replica.others //= 2
        is_out = replica.unreachable or replica.ejected
        if self._streams or self._waiting or self._receipt_reads or replica.contended:
            self._used_at = now
        elif not replica.listed or (now - self._used_at > _IDLE_SECONDS and not is_out):
            self.close()
            return
        if self._last_id != self._last_id_checked:
            self._last_id_checked, self._used_at = self._last_id, now
        # Counted in checks and not in seconds, so that a stall of this process blames no replica.
        self._silent_checks = 0 if self.channel is None else self._silent_checks + 1
        replica.silent = self._silent_checks > _SILENT_CHECKS
        self._settle_standby()
        if self.channel is not None:
            if replica.max_open != self._limit_told:
                self._tell_limit(self.channel)
            self._receipts.drain()
            if peer_is_silent(self.channel, _SILENCE_SECONDS):
                self._receipts.close()
                self.channel.abort()
            elif now - self._opened_at > _STABLE_SECONDS:
                replica.dial_failures = 0

    def close(self) -> None:
        self._closed, self.replica.silent = True, False
        del self._links.by_replica[self.replica]
        for task in (self._dialling, *self._receipt_reads):
            task.cancel()
        if self.channel is not None:
            self._receipts.close()
            self.channel.close()

    async def _dial(self, delay: float) -> None:
        replica = self.replica
        while True:
            await asyncio.sleep(delay)
            try:
                channel, self._receipts = await self._links.dial(replica)
                break
            except OSError as error:
                delay = self._unreachable(
                    f"cannot be reached at {replica.host}:{replica.port}: {error}"
                )
                waiting, self._waiting = self._waiting, []
                for stream in waiting:
                    stream.on_refused()
        self.channel, self._opened_at = channel, time.monotonic()
        self._limit_told = 0
        channel.start(self._on_frame, self._on_close)
        waiting, self._waiting = self._waiting, []
        for stream in waiting:
            if replica.stopping:
                stream.on_refused()
            else:
                self.open(stream, False)
        self.pool.reachable(replica)

    def _unreachable(self, problem: str) -> float:
        replica = self.replica
        if replica.usable:
            logger.warning("Replica %s of %s %s.", replica.id, self.pool.app, problem)
        return self.pool.unreachable(replica)

    def _on_frame(self, array: Any) -> None:
        frame, replica = frames.decode(array), self.replica
        self._silent_checks = 0
        if type(frame) is frames.Reply:
            stream_id, end = frame.stream, frame.end
            stream = self._streams[stream_id]
            stream.on_reply(frame)
            if end is not None:
                del self._streams[stream_id]
                load, _, _ = end
                others = load - replica.inflight + 1
                replica.others = others if others > 0 else 0
                stream.on_end()
        elif type(frame) is frames.Credit:
            self._streams[frame.stream].on_credit(frame.size)
        elif type(frame) is frames.Attachment:
            self._streams[frame.stream].on_attachment(frame.data)
        elif type(frame) is frames.Refused:
            replica.others = max(0, frame.load - replica.inflight + 1)
            self.pool.refused(replica)
            self._streams.pop(frame.stream).on_refused()
        elif type(frame) is frames.Grant:
            self._use_grant(frame)
        elif type(frame) is frames.Stopping:
            self.pool.stopping(replica)
            for stream_id in [i for i in self._streams if i > frame.last_stream]:
                self._streams.pop(stream_id).on_refused()
        elif type(frame) is frames.Stats:
            self.stats = frame.stats
            # The load also comes with each stream's end, but long streams end rarely.
            replica.others = max(0, frame.load - replica.inflight)
        elif type(frame) is frames.Standby:
            self._standby_offered = frame.places
            self._settle_standby()

    def _tell_limit(self, channel: Channel) -> None:
        """The agent enforces `max_per_replica`, because only it sees all workers and gateways."""
        self._limit_told = self.replica.max_open
        channel.send(frames.encode(frames.Limit(self._limit_told)))

    def _settle_standby(self) -> None:
        """Take the places that the agent offers, for as long as the pool allows standby."""
        places = self._standby_offered if self._standby_offered and self.pool.allows_standby else 0
        if places != self.replica.standby:
            if self.channel is not None:
                self.channel.send(frames.encode(frames.Standby(places)))
            self.pool.set_standby(self.replica, places)

    def _use_grant(self, grant: frames.Grant) -> None:
        assert self.channel is not None
        self.replica.others = max(0, grant.load - self.replica.inflight - 1)
        if not self.pool.granted(self.replica, grant.more_room):
            self.channel.send(frames.encode(frames.Return()))
        if self.replica.contended:
            self.channel.send(frames.encode(frames.Want()))

    def _on_close(self) -> None:
        self.channel, self.stats, self._standby_offered = None, {}, 0
        if not self._closed:
            delay = self._unreachable("lost its link")
            if not self.replica.stopping:
                self._dialling = asyncio.create_task(self._dial(delay))
        self._settle_standby()
        streams, self._streams = self._streams, {}
        if self._closed or not streams:
            self._receipts.close()
            for stream in streams.values():
                stream.on_lost()
            return
        last_started = self._receipts.last_started(self.replica.host, self.replica.port)
        reading = asyncio.create_task(asyncio.wait_for(last_started, _DIAL_SECONDS))
        self._receipt_reads.add(reading)
        reading.add_done_callback(partial(self._end_streams, streams, self._receipts))

    def _end_streams(
        self, streams: dict[int, Stream], receipts: ReceiptReader, reading: asyncio.Task[int | None]
    ) -> None:
        """Retry the streams that the receipts prove never started. The others are lost."""
        self._receipt_reads.remove(reading)
        receipts.close()
        last_started = None if reading.cancelled() or reading.exception() else reading.result()
        for stream_id, stream in streams.items():
            if last_started is not None and stream_id > last_started:
                stream.on_refused()
            else:
                stream.on_lost()


def peer_is_silent(channel: Channel, seconds: float) -> bool:
    """Whether the peer's kernel has left our packets unanswered for this long.

    That tells a peer that is gone from one that is slow. TCP_USER_TIMEOUT would be simpler, but it
    also ends a connection whose receive buffer is full, as when a handler blocks its loop.
    """
    if sys.platform != "linux" or channel.closed or channel.transport.is_closing():
        return False
    sock = channel.transport.get_extra_info("socket")
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    retransmits, probes, timeout_us, silent_ms = _TCP_INFO.unpack(info)
    # If only our packets are lost, old ACKs still arrive. But the timeout doubles with each
    # attempt, so it is about as long as the attempts have lasted.
    if retransmits > 1 and timeout_us > seconds * 1e6:
        return True
    return bool((retransmits > 1 or probes > 1) and silent_ms > seconds * 1000)
