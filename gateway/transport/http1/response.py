"""Turns a response into HTTP/1.1 bytes."""

import re
from http import HTTPStatus

from gateway.base.errors import PLAIN_TEXT, Failure
from gateway.base.request import Header, Request
from gateway.base.stream import BadResponse, Headers

_PHRASES = {status.value: status.phrase for status in HTTPStatus}
STATUS_LINES = {
    status: f"HTTP/1.1 {status} {_PHRASES.get(status, '')}\r\n".encode()
    for status in range(100, 600)
}
_NAME = re.compile(rb"[!#$%&'*+.^_`|~0-9a-z-]+")
_FORBIDDEN = bytes([*range(0x09), *range(0x0A, 0x20), 0x7F])
# A value is legal if this leaves it as it is. A regular expression takes three times as long.
_CLEAN = bytes.maketrans(_FORBIDDEN, b"?" * len(_FORBIDDEN))
_FRAMING = (b"content-length", b"transfer-encoding", b"connection")
# Looking up a short Content-Length, rather than parsing and formatting it, saves 0.4 µs a response.
_SHORT_LENGTHS = {(b"content-length", b"%d" % length): length for length in range(2048)}
_LENGTH_LINES = {n: b"content-length: %d\r\n" % n for n in _SHORT_LENGTHS.values()}
_MAX_CACHED = 2048

# Most responses repeat a few headers, and checking one costs more than finding it here.
_lines: dict[Header, bytes] = {}


def header_line(name: bytes, value: bytes) -> bytes:
    name = name.lower()
    if not _NAME.fullmatch(name) or value.translate(_CLEAN) != value:
        raise BadResponse(f"the header {name[:80]!r} has characters that HTTP forbids")
    return b"%s: %s\r\n" % (name, value)


def content_length(value: bytes, earlier: int | None) -> int:
    """`earlier` is what another Content-Length of the same response has said."""
    length = int(value) if value.strip().isdigit() and len(value) < 20 else None
    if length is None or earlier not in (None, length):
        raise BadResponse("the Content-Length is not one number")
    return length


def is_event_stream(name: bytes, value: bytes) -> bool:
    return name == b"content-type" and value.lower().startswith(b"text/event-stream")


def unbuffered(headers: Headers) -> Headers:
    """nginx holds an event stream back until its end, unless the response says otherwise."""
    has_chosen = any(name.lower() == b"x-accel-buffering" for name, _ in headers)
    return () if has_chosen else ((b"x-accel-buffering", b"no"),)


class ResponseEncoder:
    """For one response at a time. Raises BadResponse rather than break the framing."""

    __slots__ = ("_bodiless", "_chunked", "_remaining", "has_wrong_length", "keep_alive")

    def __init__(self) -> None:
        self.keep_alive = self._bodiless = self._chunked = False
        self.has_wrong_length = False  # The connection must end after what was last returned.
        self._remaining: int | None = None

    @property
    def ends_by_closing(self) -> bool:
        return not self._chunked and self._remaining is None

    def start(
        self,
        request: Request | None,
        keep_alive: bool,
        status: int,
        headers: Headers,
        common_lines: bytes,
        data: bytes,
        end_stream: bool,
    ) -> bytes:
        if not 200 <= status <= 599:
            raise BadResponse(f"the status {status} is not a final one")
        self.keep_alive, self._chunked, self._remaining = keep_alive, False, None
        self._bodiless = request is not None and request.method == "HEAD"
        parts = [STATUS_LINES[status], common_lines]
        self._add_headers(headers, parts)
        length = self._remaining
        if status == 204 or status == 304:
            self._bodiless = True
        elif length is None and not self._bodiless:
            if end_stream:
                length = self._remaining = len(data)
            elif request is not None and request.version == "1.1":
                self._chunked = True
                parts.append(b"transfer-encoding: chunked\r\n")
            else:
                self.keep_alive = False
        if length is not None and status != 204:
            parts.append(_LENGTH_LINES.get(length) or b"content-length: %d\r\n" % length)
        parts.append(b"\r\n" if self.keep_alive else b"connection: close\r\n\r\n")
        is_whole = end_stream and length == len(data) and not self._bodiless
        parts.append(data if is_whole else self.body(data, end_stream))
        return b"".join(parts)

    def body(self, data: bytes, end_stream: bool) -> bytes:
        if self._bodiless:
            return b""
        if self._chunked:
            last = b"0\r\n\r\n" if end_stream else b""
            return b"%x\r\n%s\r\n%s" % (len(data), data, last) if data else last
        if self._remaining is not None:
            self._remaining -= len(data)
            if self._remaining < 0 or (self._remaining and end_stream):
                # As on Serve's proxy, every piece that fits is sent, and one that overruns is not.
                self.has_wrong_length = True
                return data if self._remaining > 0 else b""
        return data

    def _add_headers(self, headers: Headers, parts: list[bytes]) -> None:
        """Headers that frame the body are only noted, as `start` writes its own."""
        for header in headers:
            line = _lines.get(header)
            if line is None:
                name, value = header
                if name == b"x-request-id" and value.translate(_CLEAN) == value:
                    line = b"x-request-id: %s\r\n" % value
                elif self._remaining is None and (length := _SHORT_LENGTHS.get(header)) is not None:
                    self._remaining = length
                    continue
                elif (lower := name.lower()) in _FRAMING:
                    self._note_framing(lower, value)
                    continue
                elif is_event_stream(lower, value):
                    line = header_line(name, value)
                    line += b"".join(header_line(*added) for added in unbuffered(headers))
                elif len(line := header_line(name, value)) < 256:
                    if len(_lines) >= _MAX_CACHED:
                        _lines.clear()
                    _lines[header] = line
            parts.append(line)

    def _note_framing(self, name: bytes, value: bytes) -> None:
        if name == b"content-length":
            self._remaining = content_length(value, self._remaining)
        elif name == b"connection" and b"close" in value.lower():
            self.keep_alive = False


def refusal(failure: Failure, common_lines: bytes) -> bytes:
    """The whole answer to bytes that never became a request."""
    headers, body = PLAIN_TEXT.response(failure)
    return ResponseEncoder().start(
        None, False, failure.http_status, headers, common_lines, body, True
    )
