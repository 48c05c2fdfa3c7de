"""HTTP and WebSocket requests, as the ASGI messages that Serve's entry point expects."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Iterable, Mapping
from typing import Any, ClassVar

from starlette.websockets import WebSocketDisconnect

from ..ray_compat.replica.adapter import CallKind
from ..wire import messages
from ..wire.frames import HttpDetails
from .call import Call, logger

AsgiMessage = Mapping[str, Any]

_ABNORMAL_CLOSE = 1006
_INTERNAL_ERROR = 1011
# Seconds for which a handler's messages to a closed WebSocket are dropped before they raise.
_SEND_GRACE = 1.0


class ClientLeft(OSError):
    """Raised into a handler that goes on writing to a closed WebSocket."""


def _headers(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    # Converted here, so that a wrong type fails its own request and never the link.
    return [(b"" + name, b"" + value) for name, value in headers]


def _as_bytes(body: object) -> bytes:
    # Serve cannot pickle a memoryview. Taking one would hide that until the fallback is needed.
    if not isinstance(body, bytes | bytearray):
        raise TypeError(f"Serve can send bytes or a bytearray, not a {type(body).__name__}.")
    return bytes(body)


class HttpCall(Call):
    kind: ClassVar[CallKind] = "http"
    keeps_chunks: ClassVar[bool] = True
    _body_delivered = False
    _discarding = False

    def serve(self) -> Awaitable[None]:
        adapter, details = self.context.adapter, self.head.details
        may_lack_handler = details and HttpDetails(*details).may_lack_handler
        if may_lack_handler and not callable(adapter.user_code.instance):
            return self._refuse(404)  # A plain model need not speak HTTP.
        return adapter.call_http(self._scope(), self.receive, self.send)

    async def receive(self) -> AsgiMessage:
        if not self._body_delivered:
            data = await self.read() if self._input or self.more_input else b""
            if data is not None:
                more = self.more_input or bool(self._input)
                self._body_delivered = not more
                return {"type": "http.request", "body": data, "more_body": more}
        while not (self.client_left or self.finished):
            await self.changed()
        return {"type": "http.disconnect"}

    async def send(self, message: AsgiMessage) -> None:
        kind = message["type"]
        if self._discarding:
            return
        if self.finished:
            # Not raised, because under Serve's proxy the handler runs on. A second head is
            # Serve's own 500 for an exception, which is logged anyway.
            self._discarding = True
            if kind != "http.response.start":
                logger.warning("Dropped the ASGI message %r: the response is complete.", kind)
        elif kind == "http.response.body" and self.status:
            body = message.get("body", b"")
            await self.write(
                body if type(body) is bytes else _as_bytes(body), message.get("more_body", False)
            )
        elif kind != "http.response.start":
            raise RuntimeError(f"Unexpected ASGI message {kind!r}.")
        elif self.status:
            # Serve answers an exception with a 500, even in the middle of another response.
            self._discarding = True
        else:
            status = int(message["status"])
            if not 200 <= status <= 599:
                raise RuntimeError(f"Invalid HTTP status {status}.")
            # Serve and FastAPI write the answer to an exception while they are handling it.
            if status >= 500 and (error := sys.exc_info()[1]):
                self.note_exception(error)
            self.respond(status, _headers(message.get("headers", ())))
            self.status = str(status)

    async def _refuse(self, status: int) -> None:
        await HttpCall.send(self, {"type": "http.response.start", "status": status})
        await self.write(b"", False)

    def _scope(self) -> dict[str, Any]:
        head = self.head
        return {
            "type": self.kind,
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "method": head.method,
            "headers": list(head.headers),
            "client": head.client,
            "server": head.server,
            "http_version": head.version,
            "scheme": head.scheme,
            "root_path": head.root_path,
            "path": head.path,
            "raw_path": head.raw_path,
            "query_string": head.query,
            "state": {},
        }


class WebSocketCall(HttpCall):
    kind = "websocket"
    keeps_chunks = False
    _connected = False
    _accepted = False
    _dropping_since = 0.0
    _own_close = (_ABNORMAL_CLOSE, "")
    _disconnect: AsgiMessage | None = None

    async def serve(self) -> None:
        scope = self._scope()
        del scope["method"]
        scope["asgi"]["spec_version"] = "2.4"
        offered = b",".join(v for name, v in self.head.headers if name == b"sec-websocket-protocol")
        scope["subprotocols"] = [p.strip() for p in offered.decode("latin-1").split(",") if p]
        scope["extensions"] = {"websocket.http.response": {}}
        try:
            await self.context.adapter.call_http(scope, self.receive, self.send)
        except (ClientLeft, WebSocketDisconnect):
            if not (self.client_left or self.finished or not self.more_input):
                raise
        except Exception as error:
            self.note_exception(error)
            await self._close_if_open(_INTERNAL_ERROR)
            raise
        await self._close_if_open(1000)

    async def receive(self) -> AsgiMessage:
        if not self._connected:
            self._connected = True
            return {"type": "websocket.connect"}
        if self._disconnect is None:
            kind, payload = await self.read_message() or (None, b"")
            if kind == messages.TEXT:
                return {"type": "websocket.receive", "text": payload.decode()}
            if kind == messages.BINARY:
                return {"type": "websocket.receive", "bytes": payload}
            # Another task may have read the client's close meanwhile.
            if self._disconnect is None:
                code, reason = self._own_close if kind is None else messages.decode_close(payload)
                self._disconnect = {"type": "websocket.disconnect", "code": code, "reason": reason}
        return self._disconnect

    async def send(self, message: AsgiMessage) -> None:
        kind = message["type"]
        if not self._accepted:
            await self._answer_handshake(message)
        elif kind == "websocket.close":
            await self._close_if_open(message.get("code") or 1000, message.get("reason") or "")
        elif kind != "websocket.send":
            if "status" in message:  # Serve or FastAPI answers an exception as if over HTTP.
                if error := sys.exc_info()[1]:
                    self.note_exception(error)
                await self._close_if_open(_INTERNAL_ERROR)
        elif self.client_left or self.finished or self._disconnect is not None:
            await self._drop()
        elif message.get("bytes") is not None:
            await self.write(messages.encode(messages.BINARY, _as_bytes(message["bytes"])), True)
        elif message.get("text") is not None:
            await self.write(messages.encode(messages.TEXT, message["text"].encode()), True)

    async def _drop(self) -> None:
        """Serve never raises, so a broadcast survives a listener that has just left.

        But a handler that only sends would then keep its slot for ever.
        """
        now = time.monotonic()
        self._dropping_since = self._dropping_since or now
        if self._task is not None and now - self._dropping_since > _SEND_GRACE:
            raise ClientLeft
        await asyncio.sleep(0)

    async def _answer_handshake(self, message: AsgiMessage) -> None:
        kind = message["type"]
        if kind == "websocket.accept":
            headers = _headers(message.get("headers") or ())
            if subprotocol := message.get("subprotocol"):
                headers.append((b"sec-websocket-protocol", subprotocol.encode()))
            self._accepted, self.status = True, "101"
            self.respond(101, headers)
        elif kind == "websocket.close":
            await self._refuse(403)
        elif kind.startswith("websocket.http.") or message.get("status", 0) >= 500 or self.status:
            await super().send({**message, "type": kind.removeprefix("websocket.")})
        else:
            raise RuntimeError(f"Unexpected ASGI message {kind!r} on a WebSocket.")

    async def _close_if_open(self, code: int, reason: str = "") -> None:
        if self._accepted and not self.finished:
            self._own_close = (code, reason)
            await self.write(messages.encode_close(code, reason), False)
