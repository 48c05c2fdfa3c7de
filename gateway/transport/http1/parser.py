"""Turns a connection's bytes into requests, within the limits on a request's head. No I/O."""

import re
from collections import deque
from typing import NoReturn

import httptools
from msgspec import Struct

from gateway.base.errors import Failure, Reason
from gateway.base.request import HTTP, WEBSOCKET, Address, Header, Request
from gateway.config.schema import Limits

MALFORMED = Failure(Reason.BAD_REQUEST, "Invalid HTTP request received.")
_FIELD_OVERHEAD = len(b": \r\n")
# The memory that Python spends on a header and on a request, beside their bytes.
_FIELD_COST, _REQUEST_COST = 128, 1024
# These would let a Host change the path or the user of a URL that is built from it.
BAD_HOST = re.compile(rb"[\s/?#@\\]")
_NOTED = frozenset({b"content-length", b"host", b"expect", b"transfer-encoding"})
# These are integers, because `in` finds one many times faster than a bytes object.
_SLASH, _HASH = b"/#"


class ParsedRequest(Struct, eq=False):
    """A request, and what has arrived of its body since the body was last taken."""

    request: Request
    keep_alive: bool
    expects_continue: bool
    cost: int  # the memory that its head takes
    body: list[bytes] = []
    complete: bool = False


def head_cost(size: int, fields: int, target: bytes) -> int:
    """The memory that a request's head takes. Its target is kept raw, split and decoded."""
    return size + 2 * len(target) + _FIELD_COST * fields + _REQUEST_COST


def head_too_large(max_bytes: int, max_fields: int) -> Failure:
    message = f"The request's head is over the limit of {max_bytes} bytes and {max_fields} fields."
    return Failure(Reason.HEAD_TOO_LARGE, message)


class _Refused(Exception):
    pass


class RequestParser:
    def __init__(self, limits: Limits, scheme: str, client: Address, local: Address) -> None:
        self.requests: deque[ParsedRequest] = deque()
        self.failure: Failure | None = None  # where the bytes stopped making sense
        self.in_head = False
        self.heads_cost = 0  # of the requests that the connection has not yet finished with
        self.unfinished = 0  # bytes that httptools has taken, and not yet passed to a callback
        self.body_left = 0  # of a declared length
        self.upgrade_data: bytes | None = None  # what followed a WebSocket's handshake
        self._max_bytes, self._max_fields = limits.max_header_bytes, limits.max_header_fields
        self.scheme, self.client, self.local = scheme, client, local
        self._parser = httptools.HttpRequestParser(self)
        self._parsed: ParsedRequest | None = None
        self._target = b""
        self._headers: list[Header] = []
        self._head_size = 0
        self._length: int | None = None
        self._expects_continue = False
        self._has_host = False
        self._good_host = b""

    def feed(self, data: bytes) -> None:
        if self.failure is not None:
            return
        if self.upgrade_data is not None:
            self.upgrade_data += data
            return
        if self.body_left:
            data = self._take_body(data)
        while data:
            self.unfinished += len(data)
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._after_upgrade_head(data[upgrade.args[0] :])
                continue
            except httptools.HttpParserCallbackError:
                if self.failure is None:
                    raise
            except httptools.HttpParserError:
                self.failure = MALFORMED
            else:
                # httptools holds an unfinished field or trailer without telling us.
                if self.unfinished > self._max_bytes:
                    self.failure = self._too_large()
            return

    @property
    def in_body(self) -> bool:
        return self._parsed is not None

    @property
    def size(self) -> int:
        """The memory of heads, whole and partial."""
        return self.heads_cost + self.unfinished + _FIELD_COST * len(self._headers)

    def close(self) -> None:
        """Breaks the cycle with httptools, so that memory is freed without the collector."""
        self.failure = self.failure or MALFORMED
        self.requests.clear()
        self._parsed, self._headers, self._target, self._good_host = None, [], b"", b""
        self.heads_cost = self.unfinished = 0
        vars(self).pop("_parser", None)

    # Called by httptools

    def on_message_begin(self) -> None:
        self.in_head = True
        self._head_size = 0
        self._length = None
        self._expects_continue = self._has_host = False

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.in_head:
            return  # A trailer. ASGI has no place for it.
        # httptools lets no white space into a value but spaces and tabs.
        name, value = name.lower(), value.rstrip()
        self._headers.append((name, value))
        self._head_size += len(name) + len(value)
        if name not in _NOTED:
            return
        if name == b"host":
            # A missing one passes, as load balancers' health checks often leave it out.
            if self._has_host:
                self._refuse(MALFORMED)
            self._has_host = True
            if value != self._good_host:
                if BAD_HOST.search(value):
                    self._refuse(MALFORMED)
                self._good_host = value[:256]
        elif name == b"content-length":
            self._length = int(value)
        elif name == b"expect":
            self._expects_continue = value.lower() == b"100-continue"
        elif name == b"transfer-encoding" and value.strip().lower() != b"chunked":
            # Another server on the path might frame this body differently.
            self._refuse(MALFORMED)

    def on_headers_complete(self) -> None:
        parser, target, fields = self._parser, self._target, len(self._headers)
        size = self._head_size + _FIELD_OVERHEAD * fields + len(target)
        if size > self._max_bytes or fields > self._max_fields:
            self._refuse(self._too_large())
        version = parser.get_http_version()
        if target and target[0] == _SLASH and _HASH not in target:
            path, _, query = target.partition(b"?")
        else:
            path, query = self._split_unusual_target()
        if not path.isascii() or version not in ("1.1", "1.0"):
            self._refuse(MALFORMED)
        request = Request(
            HTTP,
            parser.get_method().decode(),
            path,
            query,
            self._headers,
            version,
            self.scheme,
            self.client,
            self.local,
            self._length,
        )
        if version == "1.0" and request.header(b"transfer-encoding"):
            self._refuse(MALFORMED)
        keep_alive = version == "1.1" and parser.should_keep_alive()
        cost = head_cost(size, fields, target)
        self.heads_cost += cost
        self._headers, self._target = [], b""
        self._parsed = parsed = ParsedRequest(
            request, keep_alive, self._expects_continue and version == "1.1", cost
        )
        self.requests.append(parsed)
        self.in_head = False
        self.unfinished = 0
        self.body_left = self._length or 0

    def on_body(self, data: bytes) -> None:
        assert self._parsed is not None
        self._parsed.body.append(data)
        if self.body_left:
            self.body_left -= len(data)
        self.unfinished = 0

    def on_message_complete(self) -> None:
        assert self._parsed is not None
        self._parsed.complete = True
        self._parsed = None
        self.unfinished = self.body_left = 0

    def _split_unusual_target(self) -> tuple[bytes, bytes]:
        try:
            url = httptools.parse_url(self._target)
        except httptools.HttpParserInvalidURLError:
            self._refuse(MALFORMED)
        return url.path or b"/", url.query or b""

    def _take_body(self, data: bytes) -> bytes:
        """Bypass httptools, which would only copy these bytes. Returns what follows the body."""
        body, rest = data[: self.body_left], data[self.body_left :]
        self.on_body(body)
        if not self.body_left:
            self.on_message_complete()
            self._parser = httptools.HttpRequestParser(self)
        return rest

    def _after_upgrade_head(self, rest: bytes) -> bytes:
        """Returns what is still to be parsed."""
        request = self.requests[-1].request
        if request.method == "CONNECT":
            self.heads_cost -= self.requests.pop().cost
            self.failure = MALFORMED
        elif (request.header(b"upgrade") or b"").strip().lower() == b"websocket":
            request.protocol, request.scheme = WEBSOCKET, self.scheme.replace("http", "ws")
            self.upgrade_data = rest
        else:
            # An upgrade that we decline, such as h2c. httptools has skipped the body, so
            # parse the request again without the offer.
            self.heads_cost -= self.requests.pop().cost
            target = request.raw_path + (b"?" + request.query if request.query else b"")
            lines = [b"%s %s HTTP/%s" % (request.method.encode(), target, request.version.encode())]
            lines += [b"%s: %s" % header for header in request.headers if header[0] != b"upgrade"]
            self._parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([*lines, b"", rest])
        return b""

    def _too_large(self) -> Failure:
        return head_too_large(self._max_bytes, self._max_fields)

    def _refuse(self, failure: Failure) -> NoReturn:
        self.failure = failure
        raise _Refused
