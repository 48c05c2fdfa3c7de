"""WebSockets: frames on one side, and the link's messages on the other.

`Framer` translates between the two, for a server or a client, and does no I/O. `WebSocket` serves
one on a client's connection.
"""

import base64
import binascii
import logging
import time
from typing import TYPE_CHECKING

from websockets.exceptions import ProtocolError
from websockets.frames import Close, CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side, State
from websockets.utils import accept_key

from gateway.base.errors import Failure, Reason
from gateway.base.request import Request
from gateway.base.stream import ClientStream, Handler, Headers
from gateway.telemetry.recorder import close_label
from gateway.transport.buffers import BULK_SLICE, SLICE, WriteBuffer
from gateway.transport.http1.response import STATUS_LINES, header_line
from gateway.transport.memory import BufferAccount
from gateway.transport.sockets import StallClock
from gateway.wire import messages

if TYPE_CHECKING:
    from gateway.transport.http1.connection import HttpConnection

logger = logging.getLogger(__name__)


_MAX_REASON = 123
_DATA = (Opcode.TEXT, Opcode.BINARY, Opcode.CONT)
_PING_SECONDS = 20.0
_MAX_EARLY_BYTES = 64 * 1024
_BAD_HANDSHAKE = Failure(Reason.BAD_REQUEST, "This is not a valid WebSocket version 13 handshake.")


def sendable_close(code: int, reason: str) -> tuple[int, str]:
    """Some codes only describe a close, or are reserved, and may not be sent in a frame."""
    try:
        Close(code, "").check()
    except ProtocolError:
        logger.error("An application closed a WebSocket with the forbidden code %d.", code)
        code = CloseCode.INTERNAL_ERROR
    return int(code), reason.encode()[:_MAX_REASON].decode(errors="ignore")


class Framer:
    def __init__(self, side: Side, max_message: int | None) -> None:
        self.ending: tuple[int, str] | None = None  # the peer's close, or why we refuse its frames
        self.messages_received = 0
        self._protocol = Protocol(side, max_size=max_message)
        self._message = bytearray()
        self._kind: int | None = None  # of the message that has begun

    @property
    def is_open(self) -> bool:
        return self._protocol.state is State.OPEN

    @property
    def peer_has_closed(self) -> bool:
        return self._protocol.close_rcvd is not None

    @property
    def size(self) -> int:
        """The bytes of a message that is not yet whole."""
        return len(self._message) + len(self._protocol.reader.buffer)

    @property
    def in_message(self) -> bool:
        return self._kind is not None or bool(self._protocol.reader.buffer)

    def receive(self, data: bytes) -> bytes:
        """Returns the messages that `data` completes, encoded for the link."""
        protocol = self._protocol
        if self.ending is not None:
            return b""
        protocol.receive_data(data)
        whole = []
        for frame in protocol.events_received():
            if isinstance(frame, Frame) and frame.opcode in _DATA and self.ending is None:
                whole.append(self._add(frame))
        failure = protocol.close_sent if protocol.parser_exc is not None else None
        if self.ending is None and (close := protocol.close_rcvd or failure):
            self.ending = (close.code, close.reason)
        return b"".join(whole)

    def send(self, kind: int, payload: bytes) -> None:
        if self.is_open:
            protocol = self._protocol
            send = protocol.send_text if kind == messages.TEXT else protocol.send_binary
            send(payload)

    def send_close(self, code: int, reason: str) -> int:
        """Returns the code that is sent."""
        code, reason = sendable_close(code, reason)
        if self.is_open:
            self._protocol.send_close(code, reason)
        return code

    def send_empty_close(self) -> None:
        if self.is_open:
            self._protocol.send_close()

    def send_ping(self) -> None:
        if self.is_open:
            self._protocol.send_ping(b"")

    def output(self) -> bytes:
        return b"".join(self._protocol.data_to_send())

    def discard(self) -> None:
        """Free the input now: the library's parser is in a cycle, which waits for the collector."""
        self.ending = self.ending or (CloseCode.ABNORMAL_CLOSURE, "")
        self._message, self._kind = bytearray(), None
        self._protocol.reader.discard()
        self._protocol.parser.close()

    def _add(self, frame: Frame) -> bytes:
        # The library's parser keeps its last frame for as long as the socket is quiet.
        payload, frame.data = frame.data, b""
        if frame.opcode is not Opcode.CONT:
            self._kind = messages.TEXT if frame.opcode is Opcode.TEXT else messages.BINARY
        if self._message or not frame.fin:
            self._message += payload
            if not frame.fin:
                return b""
            payload, self._message = self._message, bytearray()
        kind, self._kind = self._kind, None
        assert kind is not None
        if kind == messages.TEXT:
            try:
                str(payload, "utf-8")
            except UnicodeDecodeError:
                self.ending = (CloseCode.INVALID_DATA, "invalid UTF-8")
                self._protocol.fail(*self.ending)
                return b""
        self.messages_received += 1
        return messages.encode(kind, payload)


def _valid_key(request: Request) -> str | None:
    key = request.header(b"sec-websocket-key") or b""
    try:
        well_formed = len(base64.b64decode(key, validate=True)) == 16
    except binascii.Error:
        return None
    version = request.header(b"sec-websocket-version")
    return key.decode() if well_formed and version == b"13" and request.method == "GET" else None


class WebSocket:
    """The `Downstream` of one WebSocket request. A refusal goes out as plain HTTP."""

    def __init__(self, http: "HttpConnection", writer: WriteBuffer, buffers: BufferAccount) -> None:
        self.accepted = False
        self._http = http
        self._writer = writer
        self._buffers = buffers
        self._framer = Framer(Side.SERVER, buffers.limits.max_websocket_message)
        self._decoder = messages.MessageDecoder()
        self._stream: ClientStream | None = None
        self._client_closed = self._application_is_behind = False
        self._early = b""
        self._heard_at = time.monotonic()
        self._pinged = False
        self._stall = StallClock()
        self._messages_checked = 0

    def start(self, request: Request, handler: Handler, common_lines: bytes, early: bytes) -> None:
        self._common_lines, self._early = common_lines, early
        self._key = _valid_key(request)
        self._stream = handler(request, self)
        if self._key is None:
            self._stream.fail(_BAD_HANDSHAKE)
        self._stream.start()

    # From the connection

    @property
    def next_slice(self) -> int:
        return BULK_SLICE if self._framer.size >= SLICE else SLICE

    def data_received(self, data: bytes) -> None:
        self._heard_at, self._pinged = time.monotonic(), False
        if not self.accepted:
            self._early += data
            if len(self._early) > _MAX_EARLY_BYTES:
                self._writer.reset()
            self._buffers.hold_request(self, len(self._early))
            return
        framer = self._framer
        whole = framer.receive(data)
        # Report the smaller size first, or a message would count here and in the upstream at once.
        self._buffers.hold_request(self, framer.size)
        if whole and self._stream is not None and not self._client_closed:
            self._stream.on_request_body(whole, False)
        if framer.ending is not None:
            self._client_left(*framer.ending)
        self._flush()
        if self._writer.paused:
            # Each ping earns a pong, so a client that does not read must not be read either.
            self._http.pause_reading()

    def drained(self) -> None:
        if not self._application_is_behind:
            self._http.resume_reading()
        if self._stream is not None:
            self._stream.resume_writing()

    def connection_lost(self) -> None:
        self._drop_input()
        self._drop_output()
        if self.accepted:
            self._client_left(CloseCode.ABNORMAL_CLOSURE, "")
        elif self._stream is not None:
            self._stream.on_client_gone()
        self._stream = None

    def check(self, now: float, is_read: bool) -> None:
        """Enforce the time limits. A client may be silent between messages if it answers pings."""
        framer = self._framer
        if framer.messages_received != self._messages_checked or not framer.in_message:
            self._messages_checked = framer.messages_received
            self._stall.stop()
        if not self.accepted or not is_read:
            self._heard_at = now
            self._stall.stop()
        elif framer.in_message and self._stall.has_stalled(now, framer.size, self._buffers.limits):
            self._end(CloseCode.POLICY_VIOLATION, "The message arrived too slowly.")
        elif now - self._heard_at > 2 * _PING_SECONDS:
            self._writer.reset()
        elif now - self._heard_at > _PING_SECONDS and not self._pinged:
            self._pinged = True
            framer.send_ping()
            self._flush()

    def going_away(self) -> None:
        if self.accepted:
            self._end(CloseCode.GOING_AWAY, "The gateway is stopping.")
        self._writer.close()

    # From the memory account

    def shed(self, failure: Failure) -> None:
        if self.accepted:
            self._end(CloseCode.TRY_AGAIN_LATER, failure.message)
        elif self._stream is not None:
            self._drop_input()
            self._stream.fail(failure)

    # From the exchange

    def on_response_head(
        self, status: int, headers: Headers, data: bytes, end_stream: bool
    ) -> None:
        if self.accepted:
            # The exchange failed just after the 101 was written, so an HTTP error cannot follow.
            self._send_close(CloseCode.INTERNAL_ERROR, "")
        elif status == 101:
            self._accept(headers)
            self.on_response_body(data, end_stream)
        else:
            if self._key is None:
                headers = [*headers, (b"sec-websocket-version", b"13")]
            self._http.on_response_head(status, headers, data, end_stream)

    def on_response_body(self, data: bytes, end_stream: bool) -> None:
        if not self.accepted:
            self._http.on_response_body(data, end_stream)
            return
        if not self._framer.is_open or self._writer.closing:
            return
        whole = self._decoder.feed(data)
        if self._decoder.size > self._buffers.max_websocket_reply + messages.START_SIZE:
            self._end(CloseCode.MESSAGE_TOO_BIG, "The application's message is too large.")
            return
        self._buffers.hold_response(self, self._decoder.size)
        for kind, payload in whole:
            if kind == messages.CLOSE:
                self._send_close(*messages.decode_close(payload))
            else:
                self._framer.send(kind, payload)
        self._flush()

    def on_failure(self, failure: Failure) -> None:
        if not self.accepted:
            self._http.on_failure(failure)
        elif failure.reason is Reason.OVERLOADED:
            self._send_close(CloseCode.TRY_AGAIN_LATER, failure.message)
        elif failure.reason in (Reason.NO_KEY, Reason.FORBIDDEN):
            self._send_close(CloseCode.POLICY_VIOLATION, failure.message)
        else:
            self._send_close(CloseCode.INTERNAL_ERROR, failure.message)

    def is_writable(self) -> bool:
        return self._writer.is_writable()

    def pause_reading(self) -> None:
        self._application_is_behind = True
        self._http.pause_reading()

    def resume_reading(self) -> None:
        self._application_is_behind = False
        self._http.resume_reading()

    def _accept(self, headers: Headers) -> None:
        lines = [header_line(name, value) for name, value in headers]
        lines.append(b"upgrade: websocket\r\nconnection: Upgrade\r\n")
        lines.append(b"sec-websocket-accept: %s\r\n\r\n" % accept_key(str(self._key)).encode())
        self._writer.write(b"".join([STATUS_LINES[101], self._common_lines, *lines]))
        self.accepted = True
        if self._early:
            early, self._early = self._early, b""
            self._buffers.hold_request(self, 0)
            self._http.parse_later(early)

    def _end(self, code: int, reason: str) -> None:
        """Close by the gateway's own decision. The client and the handler both get the code."""
        self._send_close(code, reason)
        self._client_left(code, "")

    def _client_left(self, code: int, reason: str) -> None:
        stream = self._stream
        if self._client_closed or stream is None:
            return
        self._client_closed = True
        stream.report_status(close_label(code))
        stream.on_request_body(messages.encode_close(code, reason), True)
        stream.on_client_gone()

    def _send_close(self, code: int, reason: str) -> None:
        if not self._framer.is_open:
            return
        code = self._framer.send_close(code, reason)
        if self._stream is not None:
            self._stream.report_status(str(code))
        self._flush()

    def _flush(self) -> None:
        self._writer.write(self._framer.output())
        if not self._framer.is_open:
            self._drop_input()
            self._drop_output()
            # Linger if the client's own close frame is still to come.
            self._http.close(linger=not self._framer.peer_has_closed)

    def _drop_input(self) -> None:
        self._early = b""
        self._framer.discard()
        self._buffers.hold_request(self, 0)

    def _drop_output(self) -> None:
        self._decoder = messages.MessageDecoder()
        self._buffers.hold_response(self, 0)
