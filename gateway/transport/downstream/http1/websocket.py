"""A WebSocket on a client's connection: frames on one side, the link's messages on the other."""

import base64
import binascii
import time
from collections.abc import Callable

from websockets.exceptions import ProtocolError
from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side, State
from websockets.utils import accept_key

from gateway.base.errors import Failure, Reason
from gateway.base.request import Request
from gateway.base.stream import BadResponse, ClientStream, Downstream, Handler, Headers
from gateway.config.limits import Limits
from gateway.telemetry.outcomes import close_label
from gateway.transport.downstream.http1.response import STATUS_LINES, header_line
from gateway.transport.downstream.http1.write_buffer import WriteBuffer
from gateway.wire import messages

_PING_SECONDS = 20.0
_MAX_REASON = 123
_MAX_EARLY_BYTES = 64 * 1024
_BAD_HANDSHAKE = Failure(Reason.BAD_REQUEST, "This is not a valid WebSocket version 13 handshake.")


def _valid_key(request: Request) -> str | None:
    key = (request.header(b"sec-websocket-key") or b"").strip()
    try:
        well_formed = len(base64.b64decode(key, validate=True)) == 16
    except binascii.Error:
        return None
    version = request.header(b"sec-websocket-version")
    return key.decode() if well_formed and version == b"13" and request.method == "GET" else None


class WebSocket:
    """The `Downstream` of one WebSocket request. A refusal goes out as plain HTTP."""

    def __init__(
        self, http: Downstream, writer: WriteBuffer, limits: Limits, close: Callable[[bool], None]
    ) -> None:
        self._http = http
        self._writer = writer
        self._close = close
        self._protocol = Protocol(Side.SERVER, max_size=limits.max_websocket_message)
        self._decoder = messages.MessageDecoder()
        self._stream: ClientStream | None = None
        self._accepted = self._client_closed = self._application_is_behind = False
        self._early = b""
        self._message = bytearray()
        self._message_kind = messages.BINARY
        self._heard_at = time.monotonic()
        self._pinged = False

    def start(self, request: Request, handler: Handler, common_lines: bytes, early: bytes) -> None:
        self._common_lines, self._early = common_lines, early
        self._key = _valid_key(request)
        self._stream = handler(request, self)
        if self._key is None:
            self._stream.fail(_BAD_HANDSHAKE)
        self._stream.start()

    # From the connection

    def data_received(self, data: bytes) -> None:
        self._heard_at, self._pinged = time.monotonic(), False
        if not self._accepted:
            self._early += data
            if len(self._early) > _MAX_EARLY_BYTES:
                self._writer.reset()
            return
        self._protocol.receive_data(data)
        for frame in self._protocol.events_received():
            if isinstance(frame, Frame) and not self._client_closed:
                self._on_frame(frame)
        if self._protocol.parser_exc is not None and (sent := self._protocol.close_sent):
            self._client_left(sent.code, sent.reason)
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
        if self._accepted:
            self._client_left(CloseCode.ABNORMAL_CLOSURE, "")
        elif self._stream is not None:
            self._stream.on_client_gone()

    def check(self, now: float) -> None:
        if not self._accepted or self._application_is_behind:
            self._heard_at = now
        elif now - self._heard_at > 2 * _PING_SECONDS:
            self._writer.reset()
        elif now - self._heard_at > _PING_SECONDS and not self._pinged:
            self._pinged = True
            if self._protocol.state is State.OPEN:
                self._protocol.send_ping(b"")
                self._flush()

    def going_away(self) -> None:
        if self._accepted:
            self._send_close(CloseCode.GOING_AWAY, "The gateway is stopping.")
            self._client_left(CloseCode.GOING_AWAY, "")
        self._writer.close()

    # From the exchange

    def on_response_head(
        self, status: int, headers: Headers, data: bytes, end_stream: bool
    ) -> None:
        if status == 101:
            self._accept(headers)
            self.on_response_body(data, end_stream)
        else:
            self._http.on_response_head(status, headers, data, end_stream)

    def on_response_body(self, data: bytes, end_stream: bool) -> None:
        if not self._accepted:
            self._http.on_response_body(data, end_stream)
            return
        for kind, payload in self._decoder.feed(data):
            if self._protocol.state is not State.OPEN:
                break
            if kind == messages.TEXT:
                self._protocol.send_text(payload)
            elif kind == messages.BINARY:
                self._protocol.send_binary(payload)
            else:
                self._send_close(*messages.decode_close(payload))
        self._flush()
        if self._early and not end_stream:
            early, self._early = self._early, b""
            self.data_received(early)

    def on_failure(self, failure: Failure) -> None:
        if self._accepted:
            self._send_close(CloseCode.INTERNAL_ERROR, failure.message)
        else:
            self._http.on_failure(failure)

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
        self._accepted = True

    def _on_frame(self, frame: Frame) -> None:
        assert self._stream is not None
        if frame.opcode is Opcode.CLOSE and (close := self._protocol.close_rcvd):
            self._client_left(close.code, close.reason)
        if frame.opcode not in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
            return
        if frame.opcode is not Opcode.CONT:
            self._message_kind = messages.TEXT if frame.opcode is Opcode.TEXT else messages.BINARY
        self._message += frame.data
        if not frame.fin:
            return
        payload, self._message = bytes(self._message), bytearray()
        if self._message_kind == messages.TEXT and not _is_utf8(payload):
            self._protocol.fail(CloseCode.INVALID_DATA, "invalid UTF-8")
            self._client_left(CloseCode.INVALID_DATA, "invalid UTF-8")
        else:
            self._stream.on_request_body(messages.encode(self._message_kind, payload), False)

    def _client_left(self, code: int, reason: str) -> None:
        if self._client_closed or self._stream is None:
            return
        self._client_closed = True
        self._stream.report_status(close_label(code))
        self._stream.on_request_body(messages.encode_close(code, reason), True)
        self._stream.on_client_gone()

    def _send_close(self, code: int, reason: str) -> None:
        if self._protocol.state is not State.OPEN:
            return
        try:
            self._protocol.send_close(code, reason.encode()[:_MAX_REASON].decode(errors="ignore"))
        except ProtocolError as error:
            raise BadResponse(f"the close code {code} is not allowed") from error
        if self._stream is not None:
            self._stream.report_status(str(int(code)))
        self._flush()

    def _flush(self) -> None:
        self._writer.write(b"".join(self._protocol.data_to_send()))
        if self._protocol.state is not State.OPEN:
            # Linger if the client's own close frame is still to come.
            self._close(self._protocol.close_rcvd is None)


def _is_utf8(payload: bytes) -> bool:
    try:
        payload.decode()
    except UnicodeDecodeError:
        return False
    return True
