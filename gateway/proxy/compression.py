"""`compress`: decodes a request's body and encodes its response.

It stands between a client and its exchange, and is not in the filter chain. So `max_body` and every
filter see the decoded request, and the response's head can depend on its body. Each direction works
in steps of about a millisecond, which share the loop through a `ParseQueue`.
"""

import math
import re
import sys
import zlib
from collections import deque
from collections.abc import Callable
from typing import Any

from gateway.base.errors import Failure, Reason, body_too_large
from gateway.base.request import Header, Request
from gateway.base.stream import SMALL_BODY, BadResponse, ClientStream, Downstream, Headers
from gateway.transport.buffers import ParseQueue
from gateway.transport.http1.response import content_length
from gateway.transport.memory import ITEM_COST, BufferAccount

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_STEP = 64 * 1024
_SMALLEST = 1024  # A shorter response fits in one packet as it is.
_GZIP_BITS = 16 + zlib.MAX_WBITS
# RFC 9659 limits the window to 8 MiB. Ours is small, because each open response has one.
_ZSTD_DECODING: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 23}
_ZSTD_ENCODING: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.window_log: 16,
}
_STATE_COST = 256 * 1024  # about the memory of an encoder, or of a decoder without its window
_DECODERS: dict[bytes, Callable[[], Any]] = {
    b"gzip": lambda: zlib.decompressobj(_GZIP_BITS),
    b"x-gzip": lambda: zlib.decompressobj(_GZIP_BITS),
    b"deflate": zlib.decompressobj,
    b"zstd": lambda: zstd.ZstdDecompressor(options=_ZSTD_DECODING),
}
# Other types are compressed already, or may be.
_COMPRESSIBLE = re.compile(
    rb"\s*(text/(?!event-stream)|[^;]*[/+-](json|jsonl|ndjson|xml|yaml|javascript|wasm)\s*(;|$))"
)
_WEIGHT = re.compile(rb"\s*q=([01](\.\d{0,3})?)\s*")
_UNKNOWN_CODING = Failure(
    Reason.BAD_REQUEST, "The request's Content-Encoding must be gzip, deflate or zstd.", status=415
)
_CORRUPT = Failure(Reason.BAD_REQUEST, "The request's body does not match its Content-Encoding.")


def choose_coding(accept_encoding: bytes) -> bytes | None:
    """The coding that the client likes best. In a tie, zstd wins, because it is faster."""
    weights = {}
    for item in accept_encoding.lower().split(b",", 32):
        name, has_weight, parameter = item.partition(b";")
        weight = _WEIGHT.fullmatch(parameter)
        weights[name.strip()] = float(weight[1]) if weight else 0.0 if has_weight else 1.0
    # "*" stands for gzip alone, since a client that has zstd names it.
    ours = {b"zstd": weights.get(b"zstd", 0), b"gzip": weights.get(b"gzip", weights.get(b"*", 0))}
    coding, best = max(ours.items(), key=lambda pair: pair[1])
    return coding if best and best >= weights.get(b"identity", 0) else None


def _values(headers: Headers, name: bytes) -> bytes:
    return b",".join(value for key, value in headers if key.lower() == name).lower()


class Pieces:
    """A queue of bytes that wait to be decoded or encoded, one step at a time."""

    def __init__(self) -> None:
        self.cost = 0  # their memory
        self.is_complete = False  # whether the last has been added
        self._pieces: deque[bytes] = deque()
        self._taken = 0  # of the first piece

    def add(self, data: bytes, end_stream: bool) -> None:
        self.is_complete = end_stream
        if data:
            self._pieces.append(data)
            self.cost += len(data) + ITEM_COST

    def take(self) -> bytes:
        if not self._pieces:
            return b""
        first = self._pieces[0]
        data = first[self._taken : self._taken + _STEP]
        self._taken += _STEP
        if self._taken >= len(first):
            self._pieces.popleft()
            self._taken = 0
            self.cost -= len(first) + ITEM_COST
        return data


class Decoder:
    """A request's body on its way from compressed pieces to plain ones."""

    def __init__(self, coding: bytes) -> None:
        self.input = Pieces()
        self.received = 0
        self._coding = coding
        self._state: Any = None  # None between two members, of which a body may have several
        self._unread = b""  # taken from the input, and not yet by the state
        self._has_more = False  # whether the state may have output without more input
        self._decoded = 0

    @property
    def has_work(self) -> bool:
        return bool(self.input.cost or self._unread or self._has_more)

    @property
    def cost(self) -> int:
        window = min(self._decoded, 2**23) if self._coding == b"zstd" else 0
        return self.input.cost + _STATE_COST + window

    def step(self) -> tuple[bytes, bool]:
        """The next piece, and whether it is the last. Raises ValueError for a corrupt body."""
        output = b""
        if self.has_work:
            data = self._unread if self._unread or self._has_more else self.input.take()
            state = self._state or _DECODERS[self._coding]()
            try:
                output = state.decompress(data, _STEP)
            except (zlib.error, zstd.ZstdError) as error:
                raise ValueError from error
            self._decoded += len(output)
            self._state = None if state.eof else state
            # zlib hands back the input that it has not read, and zstd keeps it.
            tail = getattr(state, "unconsumed_tail", b"")
            self._unread = state.unused_data if state.eof else tail
            wants_input = getattr(state, "needs_input", len(output) < _STEP)
            self._has_more = not (state.eof or wants_input)
        is_last = self.input.is_complete and not self.has_work
        if is_last and self._state is not None:
            raise ValueError
        return output, is_last


class Encoder:
    """A response's body on its way from plain pieces to compressed ones."""

    def __init__(self, coding: bytes, length: int | None) -> None:
        self.input = Pieces()
        self._remaining = length
        self._state: Any
        if coding == b"zstd":
            self._state = zstd.ZstdCompressor(options=_ZSTD_ENCODING)
            self._flush_mode: int = zstd.ZstdCompressor.FLUSH_BLOCK
        else:
            self._state = zlib.compressobj(1, wbits=_GZIP_BITS)
            self._flush_mode = zlib.Z_SYNC_FLUSH

    def add(self, data: bytes, end_stream: bool) -> None:
        # The client will not see the Content-Length, so it could not tell that a part is missing.
        if self._remaining is not None:
            self._remaining -= len(data)
            if self._remaining < 0 or (self._remaining and end_stream):
                raise BadResponse("the body does not match its Content-Length")
        self.input.add(data, end_stream)

    def step(self) -> tuple[bytes, bool]:
        """The next piece, and whether it is the last. It flushes whenever input runs out."""
        data = self.input.take()
        output: bytes = self._state.compress(data)
        if self.input.cost:
            return output, False
        if self.input.is_complete:
            return output + self._state.flush(), True
        return output + self._state.flush(self._flush_mode) if data else output, False


class Compression:
    """A `ClientStream` to the client, and a `Downstream` to the exchange."""

    def __init__(
        self, request: Request, client: Downstream, buffers: BufferAccount, steps: ParseQueue
    ) -> None:
        self._request = request
        self._client = client
        self._buffers = buffers
        self._steps = steps
        self._exchange: ClientStream | None = None  # None again once either side has ended
        self._max_body: float = math.inf
        self._decoder: Decoder | None = None
        self._encoder: Encoder | None = None
        self._paused = self._ended = False
        self._accepted = _values(request.headers, b"accept-encoding")
        self._coding = _values(request.headers, b"content-encoding").strip()
        if self._coding in _DECODERS:
            self._decoder = Decoder(self._coding)
            request.remove_header(b"content-encoding")
            request.remove_header(b"content-length")
            # To some frameworks, a request with neither header has no body.
            if request.version == "1.1" and not request.header(b"transfer-encoding"):
                request.headers.append((b"transfer-encoding", b"chunked"))

    def attach(self, exchange: ClientStream, max_body: float) -> "Compression":
        """Call this when the filters have seen the head. They may have answered already."""
        if not self._ended:
            self._exchange, self._max_body = exchange, max_body
            if self._decoder is None and self._coding not in (b"", b"identity"):
                exchange.fail(_UNKNOWN_CODING)
        return self

    # The request

    def on_request_body(self, data: bytes, end_stream: bool) -> None:
        if self._exchange is None:
            return
        if (decoder := self._decoder) is None:
            self._exchange.on_request_body(data, end_stream)
            return
        # The exchange counts the decoded bytes, but endless input may decode to nothing.
        decoder.received += len(data)
        if decoder.received > self._max_body:
            self.fail(body_too_large(self._max_body))
            return
        decoder.input.add(data, end_stream)
        self._decode()

    def start(self) -> None:
        if self._exchange is not None:
            self._exchange.start()

    def pause_reading(self) -> None:
        self._paused = True
        self._pause_client()

    def resume_reading(self) -> None:
        self._paused = False
        decoder = self._decoder
        if decoder is not None and (decoder.has_work or decoder.input.is_complete):
            self._steps.join(self._decode)
        else:
            self._client.resume_reading()

    def _pause_client(self) -> None:
        # A small body must arrive whole before its request starts, however large it is once
        # decoded. Nothing reads it until then, so a pause in the middle of it would never end.
        if self._decoder is None or self._decoder.received > SMALL_BODY:
            self._client.pause_reading()

    def _decode(self) -> None:
        decoder, exchange = self._decoder, self._exchange
        if decoder is None or exchange is None:
            return
        if not self._paused:
            try:
                data, is_last = decoder.step()
            except ValueError:
                self.fail(_CORRUPT)
                return
            if is_last:
                self._drop_decoder()
            if data or is_last:
                exchange.on_request_body(data, is_last)
        if self._exchange is None:
            return
        if self._decoder is not None and decoder.has_work:
            self._pause_client()
            if not self._paused:
                self._steps.join(self._decode)
        elif not self._paused:
            self._client.resume_reading()
        if self._decoder is not None:
            self._buffers.hold_request(self, decoder.cost)

    def _drop_decoder(self) -> None:
        if self._decoder is not None:
            self._decoder = None
            self._buffers.hold_request(self, 0)

    # The response

    def on_response_head(
        self, status: int, headers: Headers, data: bytes, end_stream: bool
    ) -> None:
        self._encoder = None
        if status == 304 or _is_compressible(status, headers):
            length = len(data) if end_stream else None
            for name, value in headers:
                if name.lower() == b"content-length":
                    length = content_length(value, None)
            vary = {name.strip() for name in _values(headers, b"vary").split(b",")}
            if vary.isdisjoint((b"accept-encoding", b"*")):
                headers = [*headers, (b"vary", b"accept-encoding")]
            if status != 304 and (coding := self._coding_for(length)):
                encoder = Encoder(coding, length)
                encoder.add(data, end_stream)
                headers = [*_without_length(headers), (b"content-encoding", coding)]
                self._encoder = encoder
                data, end_stream = encoder.step()
        self._client.on_response_head(status, headers, data, end_stream)
        self._after_writing(end_stream)

    def on_response_body(self, data: bytes, end_stream: bool) -> None:
        if self._encoder is None:
            self._client.on_response_body(data, end_stream)
            self._after_writing(end_stream)
        else:
            self._encoder.add(data, end_stream)
            self._encode()

    def on_failure(self, failure: Failure) -> None:
        if not self._ended:
            self._end()
            self._client.on_failure(failure)

    def is_writable(self) -> bool:
        return not (self._encoder and self._encoder.input.cost) and self._client.is_writable()

    def resume_writing(self) -> None:
        if self._exchange is not None and self.is_writable():
            self._exchange.resume_writing()

    def _coding_for(self, length: int | None) -> bytes | None:
        if self._request.method == "HEAD" or (length is not None and length < _SMALLEST):
            return None
        # Encoders take memory, and a plain response is better than one that is shed.
        if self._buffers.response_bytes > self._buffers.limits.total_response_buffer // 4:
            return None
        return choose_coding(self._accepted)

    def _encode(self) -> None:
        if self._encoder is not None:
            data, is_last = self._encoder.step()
            if data or is_last:
                self._client.on_response_body(data, is_last)
            self._after_writing(is_last)

    def _encode_later(self) -> None:
        self._encode()
        self.resume_writing()

    def _after_writing(self, end_stream: bool) -> None:
        if end_stream:
            self._end()
        elif (encoder := self._encoder) is not None:
            if encoder.input.cost:
                self._steps.join(self._encode_later)
            self._buffers.hold_response(self, encoder.input.cost + _STATE_COST)

    # The end

    def report_status(self, status: str) -> None:
        """Only gRPC and WebSockets have one, and they are never compressed here."""

    def on_client_gone(self) -> None:
        exchange = self._exchange
        self._end()
        if exchange is not None:
            exchange.on_client_gone()

    def fail(self, failure: Failure) -> None:
        if self._exchange is not None:
            self._exchange.fail(failure)
        # The exchange may have ended while the rest of its response waited here.
        self.on_failure(failure)

    shed = fail

    def _end(self) -> None:
        self._exchange, self._ended = None, True
        self._drop_decoder()
        if self._encoder is not None:
            self._encoder = None
            self._buffers.hold_response(self, 0)


def _is_compressible(status: int, headers: Headers) -> bool:
    return (
        status not in (204, 206)
        and _COMPRESSIBLE.match(_values(headers, b"content-type")) is not None
        and not _values(headers, b"content-encoding")
        and b"no-transform" not in _values(headers, b"cache-control")
    )


def _without_length(headers: Headers) -> list[Header]:
    """Drops or weakens the headers that describe the plain bytes."""
    kept = []
    for name, value in headers:
        if name.lower() == b"etag" and not value.startswith(b"W/"):
            kept.append((name, b"W/" + value))
        elif name.lower() not in (b"content-length", b"accept-ranges", b"content-digest"):
            kept.append((name, value))
    return kept
