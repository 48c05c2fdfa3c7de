"""The bytes of a request to Serve's proxy, and of its response. No I/O."""

from collections.abc import Sequence
from urllib.parse import quote, unquote

import httptools

from gateway.base.request import Header, Request
from gateway.transport.downstream.http1.response import header_line

_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_HANDSHAKE = {b"sec-websocket-" + name for name in (b"accept", b"extensions", b"key", b"version")}
_OURS = {b"content-length", b"expect", b"x-forwarded-for", b"x-forwarded-proto"}
_NOT_FORWARDED = _HOP_BY_HOP | _HANDSHAKE | _OURS
_NOT_RETURNED = _HOP_BY_HOP | _HANDSHAKE | {b"date", b"server", b"x-request-id"}
# The proxy would cut a target at "#", and might then match another application.
_AS_IS = bytes(range(33, 127)).replace(b"#", b"")


def request_head(request: Request, host: str, own_headers: Sequence[Header]) -> bytes:
    headers = [header for header in request.headers if header[0] not in _NOT_FORWARDED]
    if request.header(b"host") is None:
        headers.append((b"host", host.encode()))
    if request.client is not None:
        headers.append((b"x-forwarded-for", request.client[0].encode()))
    headers += [(b"x-forwarded-proto", request.scheme.replace("ws", "http").encode()), *own_headers]
    first = f"{request.method} {_target(request)} HTTP/1.1\r\n".encode()
    return b"".join([first, *(header_line(*header) for header in headers), b"\r\n"])


def _target(request: Request) -> str:
    # The prefix goes in its plain spelling, so the proxy picks the application that we did.
    depth = request.prefix.count("/") + 1
    segments = quote(request.raw_path, _AS_IS).split("/")
    if unquote("/".join(segments[:depth])) == request.prefix:
        path = "/".join([quote(request.prefix), *segments[depth:]])
    else:
        path = quote(request.path)
    return f"{path}?{quote(request.query, _AS_IS)}" if request.query else path


class ResponseParser:
    """For one response. Raises `httptools.HttpParserError`."""

    def __init__(self, is_head_request: bool) -> None:
        self.status = 0  # until the head is whole
        self.complete = self.keep_alive = False
        self.ends_by_closing = True
        self._is_head_request = is_head_request
        self._headers: list[Header] = []
        self._body: list[bytes] = []
        self._parser = httptools.HttpResponseParser(self)

    @property
    def headers(self) -> list[Header]:
        return [header for header in self._headers if header[0].lower() not in _NOT_RETURNED]

    def feed(self, data: bytes) -> bytes:
        """Returns the body in `data`, or what follows a 101."""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return data[upgrade.args[0] :]
        body, self._body = b"".join(self._body), []
        return body

    def close(self) -> None:
        """Breaks the cycle with httptools."""
        del self._parser

    # Called by httptools

    def on_message_begin(self) -> None:
        self.keep_alive = False  # A second response must never reach the next client.

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self._headers.append((name, value))
            if name.lower() in (b"content-length", b"transfer-encoding"):
                self.ends_by_closing = False

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if self.status:
            return
        if status < 200 and status != 101:
            self._headers.clear()
            return
        self.status, self.keep_alive = status, self._parser.should_keep_alive()
        self.complete = self._is_head_request

    def on_body(self, data: bytes) -> None:
        if self.complete:
            self.keep_alive = False
        else:
            self._body.append(data)

    def on_message_complete(self) -> None:
        self.complete = self.status >= 200
