"""One client's HTTP/2 connection: its input, its output, its limits and its end.

A response's body waits in the library until the client's window and the socket have room for it.
The library reports what has happened as events, both when it reads and when it writes.
"""

import asyncio
import logging
import time
from typing import TYPE_CHECKING

import ngh2
from ngh2 import ErrorCode, Setting

from gateway.base.errors import Failure, Reason
from gateway.base.request import Address
from gateway.transport.buffers import BULK_SLICE, PARSE_SECONDS, InputBuffer, WriteBuffer
from gateway.transport.http1.parser import MALFORMED
from gateway.transport.http2.stream import Http2Stream
from gateway.transport.sockets import SLOW_HEAD, PeerState, peer_state

if TYPE_CHECKING:
    from gateway.transport.server import HttpServer

logger = logging.getLogger(__name__)

MAX_STREAMS = 128
_STREAM_WINDOW = 1024 * 1024
_WRITE_SIZE = 64 * 1024
# Closing with input unread resets the connection, and the client might lose our last frames.
_LINGER_SECONDS = 5.0
# A client may send this many frames other than DATA at once, and this many more each second.
# Each piece of a response earns it more, so only frames that lead to no answer use them up.
_FRAME_BURST, _FRAMES_PER_SECOND = 2000, 100
# While a client does not read, each frame that it sends may add a reply to the library's queue.
_FRAMES_WHILE_UNREAD = 1000
_PREFACE_SIZE, _FRAME_HEADER_SIZE, _LARGEST_FRAME = 24, 9, 16 * 1024
_DATA, _HEADERS, _CONTINUATION, _END_HEADERS = 0, 1, 9, 4

_FLOOD = Failure(Reason.BAD_REQUEST, "The connection sent too many frames that ask for nothing.")


class FrameCounter:
    """Follows the frames' headers, for two things that the library does not report."""

    __slots__ = ("_ends_head", "_partial", "_skip", "head_since")

    def __init__(self) -> None:
        self.head_since: float | None = None  # when a block of headers began that is not yet whole
        self._skip = _PREFACE_SIZE  # bytes until the next frame
        self._partial = b""  # the start of a frame's header
        self._ends_head = False  # whether the current frame ends a block of headers

    def count(self, data: bytes, now: float) -> int:
        """Returns how many frames other than DATA begin in these bytes."""
        data, position, frames = self._partial + data, self._skip, 0
        while position <= len(data):
            if self._ends_head:
                self.head_since, self._ends_head = None, False
            if position + _FRAME_HEADER_SIZE > len(data):
                break
            high, middle, low, kind, flags = data[position : position + 5]
            position += _FRAME_HEADER_SIZE + (high << 16 | middle << 8 | low)
            frames += kind != _DATA
            if kind == _HEADERS:
                self.head_since = now
            if kind in (_HEADERS, _CONTINUATION):
                self._ends_head = bool(flags & _END_HEADERS)
        self._partial, self._skip = data[position:], max(0, position - len(data))
        return frames


class Http2Connection(asyncio.Protocol):
    def __init__(
        self,
        server: "HttpServer",
        writer: WriteBuffer,
        scheme: str,
        client: Address,
        local: Address,
    ) -> None:
        self.server = server
        self.scheme, self.client, self.local = scheme, client, local
        self.backlogged: set[Http2Stream] = set()  # those with body in the library's queue
        self.frames_allowed: float = _FRAME_BURST
        self.heads_cost = 0  # the memory that the heads of the open streams take
        self._writer = writer
        self._streams: dict[int, Http2Stream] = {}
        self._input = InputBuffer()
        self._frames = FrameCounter()
        self._frames_while_unread = self._counted = 0
        # `_since` is when the connection opened, last lost a stream, or closed.
        self._since = self._checked = time.monotonic()
        self._warned_at: float | None = None  # when the client was told that the server will stop
        self._was_used = self._said_goodbye = self.closed = False
        self._flushing = self._must_write = self._reading_paused = False

        limits = server.buffers.limits
        # A head over the limits gets a 431. The library ends the connection at twice the size.
        self._largest_head = 2 * limits.max_header_bytes + 32 * limits.max_header_fields
        options = ngh2.Configuration(
            auto_window_update=False,
            max_inbound_header_list_size=self._largest_head,
            max_inbound_header_count=max(1024, 2 * limits.max_header_fields),
            max_continuations=8 + self._largest_head // _LARGEST_FRAME,
            max_send_header_block_length=2**24,
        )
        self.h2 = ngh2.Connection(ngh2.Role.SERVER, options)
        self.h2.initiate_connection(
            {
                Setting.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
                Setting.INITIAL_WINDOW_SIZE: _STREAM_WINDOW,
                Setting.MAX_HEADER_LIST_SIZE: self._largest_head,
                Setting.NO_RFC7540_PRIORITIES: 1,
            }
        )
        # Uploads that are paused must not use up the window of the others. The library gives
        # credit back only when half of a window is consumed, so this is twice what they can hold.
        self.h2.set_local_window_size(2 * (MAX_STREAMS + 1) * _STREAM_WINDOW)

    # From the engine

    def data_received(self, data: bytes) -> None:
        if not self.closed:
            self._input.append(data)
            self._parse_input()

    def pause_writing(self) -> None:
        self._writer.pause()

    def resume_writing(self) -> None:
        self._writer.resume()
        self._frames_while_unread = 0
        self.flush()
        self._update_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self.server.forget(self)
        self._writer.connection_lost()
        self._close(self._writer.failure)

    # From the server

    def check(self, now: float) -> None:
        """Enforce the time limits. Called every second, so that requests need no timers."""
        writer, limits = self._writer, self.server.buffers.limits
        if self.frames_allowed < _FRAME_BURST:
            self.frames_allowed += _FRAMES_PER_SECOND * (now - self._checked)
        self._checked = now
        if not writer.closing and self._has_ended(now):
            writer.close()
            self._close()
        if writer.has_stalled(now):
            self.shut_down()
        if self.closed:
            return
        for stream in list(self._streams.values()):
            stream.check(now, self._reading_paused, writer.paused)
        head_since = self._frames.head_since
        if head_since and now - head_since > limits.header_timeout and not self._reading_paused:
            self.shed(SLOW_HEAD)
        elif not self._streams:
            limit = self.server.keep_alive if self._was_used else limits.header_timeout
            if now - self._since > limit:
                self._say_goodbye()

    def close_if_idle(self, idle_since: float) -> None:
        if self.closed:
            if self._since < idle_since and not self._writer.closing:
                self._writer.close()
        elif self._warned_at is not None:
            if self._warned_at < idle_since:
                self._say_goodbye()
        elif not self._streams and self._since < idle_since:
            self._say_goodbye()

    def shut_down(self) -> None:
        self._writer.reset()
        self._close()

    # From the streams

    def flush(self, even_if_paused: bool = False) -> None:
        """Write what the library has ready, and act on its events, until neither is left."""
        self._must_write |= even_if_paused
        if self._flushing or self.closed:
            return
        self._flushing = True
        h2, writer = self.h2, self._writer
        try:
            while not self.closed:
                if self._must_write:
                    self._must_write = False
                    writer.write(h2.data_to_send(2 * _LARGEST_FRAME))
                while not writer.paused and (data := h2.data_to_send(_WRITE_SIZE)):
                    writer.write(data)
                if events := h2.events():
                    self._on_events(events)
                elif not (self.backlogged and self._recount_backlogs()):
                    break
        finally:
            self._flushing = False
        self._count_input()

    def _recount_backlogs(self) -> bool:
        """Returns whether any has changed, after which its stream may have written more."""
        return sum(stream.recount() for stream in list(self.backlogged)) > 0

    # Input

    def _parse_input(self) -> None:
        now = time.monotonic()
        deadline = now + PARSE_SECONDS
        while self._can_parse() and now < deadline:
            data = self._input.take(BULK_SLICE)
            frames = self._frames.count(data, now)
            self.frames_allowed -= frames
            if self._writer.paused:
                self._frames_while_unread += frames
            if self.frames_allowed < 0:
                self.shed(_FLOOD)
                return
            try:
                self.h2.receive_data(data)
            except ngh2.ProtocolError as error:
                # The library cannot go on after this, not even to write a GOAWAY.
                logger.debug("An HTTP/2 client broke the protocol or a limit: %s", error)
                self.server.on_refusal(MALFORMED)
                self._close()
                return
            self.flush()
            now = time.monotonic()
        self._update_reading()

    def _can_parse(self) -> bool:
        return self._input.size > 0 and self._frames_while_unread < _FRAMES_WHILE_UNREAD

    def _update_reading(self) -> None:
        if self._can_parse():
            self.server.parse_queue.join(self._parse_input)
        pause, transport = self._input.size > 0, self._writer.transport
        if pause != self._reading_paused and not transport.is_closing():
            self._reading_paused = pause
            (transport.pause_reading if pause else transport.resume_reading)()

    def _count_input(self) -> None:
        size = self._input.size + self.heads_cost
        if self._frames.head_since and not self.closed:
            size += self._largest_head  # A few compressed bytes can stand for all of it.
        if size != self._counted:
            self._counted = size
            self.server.buffers.hold_request(self, size)

    def _on_events(self, events: list[ngh2.Event]) -> None:
        """Requests are passed on last, so one that is reset at once never reaches a replica."""
        if type(last := events[-1]) is ngh2.ConnectionClosed:
            if last.error_code:
                self.server.on_refusal(MALFORMED)
            self._close()
            return
        streams = self._streams
        arrived: dict[Http2Stream, None] = {}
        for event in events:
            if type(event) is ngh2.RequestReceived:
                new = Http2Stream(self, event.stream_id, event.headers, event.end_stream)
                streams[event.stream_id], arrived[new], self._was_used = new, None, True
            elif type(event) is ngh2.DataReceived:
                if stream := streams.get(event.stream_id):
                    stream.on_data(event.data, event.end_stream)
                    arrived[stream] = None
            elif type(event) is ngh2.TrailersReceived:
                if stream := streams.get(event.stream_id):
                    stream.on_data(b"", True)  # ASGI has no place for the trailers themselves.
                    arrived[stream] = None
            elif type(event) is ngh2.StreamClosed and event.stream_id in streams:
                streams.pop(event.stream_id).on_closed()
                self._since = time.monotonic()
            if self.closed:
                return
        for stream in arrived:
            stream.advance()
        if self.server.draining and self._was_used and self._warned_at is None:
            self._drain(is_busy=bool(arrived) and len(streams) > 1)

    # The end

    def _drain(self, is_busy: bool) -> None:
        """GOAWAY comes as late as it can, because httpx fails its open requests when one comes.

        A client that overlaps its requests may never pause. It gets a warning, and a second to
        act on it, so that no request on its way is refused.
        """
        if not self._streams:
            self._say_goodbye()
        elif is_busy and not (self.closed or self._said_goodbye):
            self._warned_at = time.monotonic()
            self.h2.send_shutdown_notice()

    def _say_goodbye(self) -> None:
        """Take no more streams. The library reports the end once the open ones have closed."""
        if not (self.closed or self._said_goodbye):
            self._said_goodbye = True
            self.h2.send_goaway()
            self.flush()

    def shed(self, failure: Failure) -> None:
        """End the connection and all its streams, because it is over a limit."""
        if not self.closed:
            self.server.on_refusal(failure)
            self.h2.terminate_connection(ErrorCode.ENHANCE_YOUR_CALM)
            self._writer.write(self.h2.data_to_send())
            self._close(failure)

    def _has_ended(self, now: float) -> bool:
        """An engine sees no close while it is paused, and reports none while it has to write."""
        if self._writer.engine_is_closing():
            return True
        if self.closed:
            return now - self._since > _LINGER_SECONDS
        return self._reading_paused and peer_state(self._writer.descriptor) is not PeerState.PRESENT

    def _close(self, failure: Failure | None = None) -> None:
        if self.closed:
            return
        self.closed, self._since = True, time.monotonic()
        self._input.clear()
        streams, self._streams = self._streams, {}
        for stream in streams.values():
            stream.on_closed(failure)
        del self.h2  # It holds the unsent bodies, which the account no longer counts.
        self._count_input()
        self._update_reading()
        self._writer.write_eof()
