"""A WebSocket on a client's connection: frames on one side, records on the other."""

import base64
import binascii
import time
from collections.abc import Callable

from websockets.exceptions import ProtocolError
from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side, State
from websockets.utils import accept_key

from gateway.base.errors import Failure, Reason
from gateway.base.request import BadResponse, Call, Downstream, Handler, Request, ResponseHead
from gateway.config.schema import Limits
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
        self, http: Downstream, outlet: WriteBuffer, limits: Limits, close: Callable[[bool], None]
    ) -> None:
        self._http = http
        self._outlet = outlet
        self._close = close
        self._protocol = Protocol(Side.SERVER, max_size=limits.max_websocket_message)
        self._decoder = messages.MessageDecoder()
        self._call: Call | None = None
        self._accepted = self._client_closed = self._application_is_behind = False
        self._early = b""
        self._message = bytearray()
        self._message_kind = messages.BINARY
        self._heard_at = time.monotonic()
        self._pinged = False

    def start(self, request: Request, handler: Handler, common_lines: bytes, early: bytes) -> None:
        self._request, self._common_lines, self._early = request, common_lines, early
        self._key = _valid_key(request)
        self._call = handler(request, self)
        if self._key is None:
            self._call.fail(_BAD_HANDSHAKE)
        self._call.start()

    # From the connection

    def data_received(self, data: bytes) -> None:
        self._heard_at, self._pinged = time.monotonic(), False
        if not self._accepted:
            self._early += data
            if len(self._early) > _MAX_EARLY_BYTES:
                self._outlet.reset()
            return
        self._protocol.receive_data(data)
        for frame in self._protocol.events_received():
            if isinstance(frame, Frame) and not self._client_closed:
                self._on_frame(frame)
        if self._protocol.parser_exc is not None and (sent := self._protocol.close_sent):
            self._client_left(sent.code, sent.reason)
        self._flush()
        if self._outlet.paused:
            # Each ping earns a pong, so a client that does not read must not be read either.
            self._http.pause_reading()

    def drained(self) -> None:
        if not self._application_is_behind:
            self._http.resume_reading()
        if self._call is not None:
            self._call.resume()

    def connection_lost(self) -> None:
        if self._accepted:
            self._client_left(CloseCode.ABNORMAL_CLOSURE, "")
        elif self._call is not None:
            self._call.cancel()

    def check(self, now: float) -> None:
        if not self._accepted or self._application_is_behind:
            self._heard_at = now
        elif now - self._heard_at > 2 * _PING_SECONDS:
            self._outlet.reset()
        elif now - self._heard_at > _PING_SECONDS and not self._pinged:
            self._pinged = True
            if self._protocol.state is State.OPEN:
                self._protocol.send_ping(b"")
                self._flush()

    def going_away(self) -> None:
        if self._accepted:
            self._send_close(CloseCode.GOING_AWAY, "The gateway is stopping.")
            self._client_left(CloseCode.GOING_AWAY, "")
        self._outlet.close()

    # From the exchange

    def reply(self, head: ResponseHead | None, data: bytes, more: bool) -> None:
        if head is not None and head[0] == 101:
            self._accept(head)
        if not self._accepted:
            self._http.reply(head, data, more)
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
        if self._early and more:
            early, self._early = self._early, b""
            self.data_received(early)

    def fail(self, failure: Failure) -> None:
        if self._accepted:
            self._send_close(CloseCode.INTERNAL_ERROR, failure.message)
        else:
            self._http.fail(failure)

    def is_writable(self) -> bool:
        return self._outlet.is_writable()

    def pause_reading(self) -> None:
        self._application_is_behind = True
        self._http.pause_reading()

    def resume_reading(self) -> None:
        self._application_is_behind = False
        self._http.resume_reading()

    def _accept(self, head: ResponseHead) -> None:
        lines = [header_line(name, value) for name, value in head[1]]
        lines.append(b"upgrade: websocket\r\nconnection: Upgrade\r\n")
        lines.append(b"sec-websocket-accept: %s\r\n\r\n" % accept_key(str(self._key)).encode())
        self._outlet.write(b"".join([STATUS_LINES[101], self._common_lines, *lines]))
        self._accepted = True

    def _on_frame(self, frame: Frame) -> None:
        assert self._call is not None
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
            self._call.feed(messages.encode(self._message_kind, payload), True)

    def _client_left(self, code: int, reason: str) -> None:
        if self._client_closed or self._call is None:
            return
        self._client_closed = True
        if self._request.outcome == "101":
            # A client's own codes would be an unbounded metric label.
            self._request.outcome = str(int(code)) if code < 3000 else "other"
        self._call.feed(messages.encode_close(code, reason), False)
        self._call.cancel()

    def _send_close(self, code: int, reason: str) -> None:
        if self._protocol.state is not State.OPEN:
            return
        try:
            self._protocol.send_close(code, reason.encode()[:_MAX_REASON].decode(errors="ignore"))
        except ProtocolError as error:
            raise BadResponse(f"the close code {code} is not allowed") from error
        self._request.outcome = str(int(code))
        self._flush()

    def _flush(self) -> None:
        self._outlet.write(b"".join(self._protocol.data_to_send()))
        if self._protocol.state is not State.OPEN:
            # Linger if the client's own close frame is still to come.
            self._close(self._protocol.close_rcvd is None)


def _is_utf8(payload: bytes) -> bool:
    try:
        payload.decode()
    except UnicodeDecodeError:
        return False
    return True
