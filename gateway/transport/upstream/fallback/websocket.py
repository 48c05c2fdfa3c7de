"""One WebSocket through Serve's proxy. Any answer but a 101 is an HTTP response like another."""

import asyncio

from websockets.frames import CloseCode
from websockets.protocol import Side
from websockets.utils import generate_key

from gateway.base.request import Header
from gateway.transport.upstream.fallback.connections import Connection
from gateway.transport.upstream.fallback.http import HttpRelay
from gateway.transport.websocket_frames import Framer
from gateway.wire import messages

_CLOSE_SECONDS = 10.0
# These describe a missing close frame or code, and cannot be sent in one.
_SENDABLE: dict[int, int] = {
    CloseCode.NO_STATUS_RCVD: CloseCode.NORMAL_CLOSURE,
    CloseCode.ABNORMAL_CLOSURE: CloseCode.GOING_AWAY,
}


class WebSocketRelay(HttpRelay):
    _framer: Framer | None = None  # once the proxy has accepted
    _decoder: messages.MessageDecoder
    _closing: asyncio.TimerHandle | None = None

    def hang_up(self) -> None:
        """The client's close is in the body, and the proxy has a while to answer it."""
        self._closing = asyncio.get_running_loop().call_later(_CLOSE_SECONDS, self.on_close)

    def on_close(self) -> None:
        if self._framer is None:
            super().on_close()
        else:
            self._pass_response(messages.encode_close(CloseCode.INTERNAL_ERROR), True)

    def _own_headers(self) -> list[Header]:
        return [
            (b"connection", b"Upgrade"),
            (b"upgrade", b"websocket"),
            (b"sec-websocket-version", b"13"),
            (b"sec-websocket-key", generate_key().encode()),
        ]

    def _send_body(self, data: bytes, end_stream: bool) -> None:
        if self._framer is None:
            self._early_body += data
            return
        for kind, payload in self._decoder.feed(data):
            if kind == messages.CLOSE:
                code, reason = messages.decode_close(payload)
                self._framer.send_close(_SENDABLE.get(code, code), reason)
            else:
                self._framer.send(kind, payload)
        self._write(self._framer.output())

    def _receive(self, data: bytes) -> None:
        framer = self._framer
        if framer is None:
            data = self._response.feed(data)
            if self._response.status != 101:
                self._response.keep_alive = False
                if self._response.status:
                    self._pass_response(data, self._response.complete)
                return
            framer = self._framer = Framer(Side.CLIENT, self._buffers.max_websocket_reply)
            self._decoder = messages.MessageDecoder()
            early, self._early_body = bytes(self._early_body), bytearray()
            self._send_body(early, self._body_complete)
        whole = framer.receive(data)
        self._write(framer.output())
        self._buffers.hold_response(self, framer.size)
        if framer.ending is not None:
            code, reason = framer.ending
            whole += messages.encode_close(_SENDABLE.get(code, code), reason)
        self._pass_response(whole, framer.ending is not None)

    def _release(self, connection: Connection, reusable: bool) -> None:
        if self._closing is not None:
            self._closing.cancel()
        if self._framer is not None:
            self._framer.discard()
            self._buffers.hold_response(self, 0)
        if self._framer is not None and self._framer.peer_has_closed and not connection.is_full:
            connection.transport.close()  # after our own close frame
        else:
            connection.reset()
