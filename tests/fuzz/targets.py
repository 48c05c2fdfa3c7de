"""Each target takes any bytes, and raises only on a fault. `SEEDS` are valid inputs."""

import asyncio
import contextlib
import socket
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import msgpack
import orjson

from gateway.base.errors import UserError
from gateway.config import load
from gateway.config.schema import Config, Limits
from gateway.transport.buffers import ParseQueue, WriteBatch
from gateway.transport.http1.connection import HttpConnection
from gateway.transport.memory import BufferAccount
from gateway.wire import channel, frames, handshake, messages
from tests.support import http2, misbehaviour
from tests.support.process import ROOT

_KEY = b"a key that no input knows"


@cache
def _loop():
    return asyncio.new_event_loop()


def _pieces(data):
    """The first byte chooses where the rest is cut."""
    step = data[0] + 1 if data else 1
    return [data[start : start + step] for start in range(1, len(data), step)]


def link_frames(data):
    """Frames come out the same however they are cut, or the peer is refused."""

    def read(pieces):
        decoder, seen = channel.BlockDecoder(4096), []
        try:
            for array in [a for piece in pieces for a in decoder.feed(memoryview(piece))]:
                frame = frames.decode(array)
                if type(frame) is frames.Open:
                    frames.decode_head(frame.head)
                # A bulk block reads as one frame for each piece.
                if type(frame) is not frames.Data:
                    seen.append(repr(frame))
        except frames.ProtocolError:
            return None
        return seen

    assert read([data[1:]]) == read(_pieces(data))


def stream_messages(data):
    """Messages come out the same however they are cut, and every byte is accounted for."""
    decoder = messages.MessageDecoder()
    whole = [message for piece in _pieces(data) for message in decoder.feed(piece)]
    assert whole == messages.MessageDecoder().feed(data[1:])
    encoded = b"".join(messages.encode(*message) for message in whole)
    assert data[1:].startswith(encoded) and len(encoded) + decoder.size == len(data[1:])
    for kind, payload in whole:
        if kind == messages.CLOSE:
            messages.decode_close(payload)
        elif kind == messages.STATUS:
            with contextlib.suppress(ValueError):
                status = messages.decode_status(payload)
                assert type(status.code) is type(status.details) is str


def link_handshake(data):
    """A stranger gets no channel from either end."""

    async def stranger(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            writer.write(data)
            writer.write_eof()
            await reader.read()

    async def meet_both_ends():
        ours, theirs = socket.socketpair()
        with contextlib.suppress(OSError):
            talking = asyncio.create_task(stranger(*await asyncio.open_connection(sock=theirs)))
            await listener._authenticate(_Untuned(fileno=ours.detach()))
            raise AssertionError("the listener let a stranger in")
        await talking
        async with await asyncio.start_server(stranger, "127.0.0.1", 0) as server:
            with contextlib.suppress(OSError):
                await handshake.dial(*server.sockets[0].getsockname(), [_KEY], 1, require_tls=False)
                raise AssertionError("the dialler trusted a stranger")

    listener = _listener()
    _loop().run_until_complete(asyncio.wait_for(meet_both_ends(), 20))


class _Untuned(socket.socket):
    def setsockopt(self, *_):
        """A socket pair has no TCP options."""


@cache
def _listener():
    async def make():
        sock = socket.create_server(("127.0.0.1", 0))
        listener = handshake.Listener(sock, lambda: [_KEY], None, 1, None)
        listener.close()
        return listener

    return _loop().run_until_complete(make())


class _Exchange:
    """Echoes a body or a WebSocket's messages, and allows no call out of order."""

    def __init__(self, request, client, open_exchanges):
        self._request, self._client, self._open = request, client, open_exchanges
        self._started = self._complete = False
        open_exchanges.add(self)

    def on_request_body(self, data, end_stream):
        assert not self._complete
        self._complete = end_stream
        if self._request.protocol == "websocket" and not end_stream:
            self._client.on_response_body(data, False)
        elif self._request.protocol == "http":
            self._answer()

    def start(self):
        assert not self._started
        self._started = True
        if self._request.protocol == "websocket" and self in self._open:
            self._client.on_response_head(101, (), b"", False)
        else:
            self._answer()

    def fail(self, failure):
        self._answer(failure.http_status)

    def on_client_gone(self):
        self._open.discard(self)

    def report_status(self, status): ...

    def _answer(self, status=200):
        if self in self._open and (status != 200 or (self._started and self._complete)):
            self._open.remove(self)
            self._client.on_response_head(status, (), b"answer", True)


class _Transport(asyncio.Transport):
    closed = ended = False

    def write(self, data):
        assert not self.ended

    def close(self):
        self.closed = self.ended = True

    abort = close

    def write_eof(self):
        self.ended = True

    def is_closing(self):
        return self.closed

    def set_protocol(self, protocol):
        self.protocol = protocol

    def can_write_eof(self):
        return True

    def get_write_buffer_size(self):
        return 0

    def pause_reading(self): ...

    def resume_reading(self): ...


def client_connection(data):
    """HTTP/1.1, HTTP/2 and WebSocket bytes raise nothing, and leave nothing behind."""

    async def serve():
        errors, exchanges = [], set()
        asyncio.get_running_loop().set_exception_handler(lambda _, error: errors.append(error))
        server = SimpleNamespace(
            handler=lambda request, client: _Exchange(request, client, exchanges),
            buffers=BufferAccount(Limits(max_header_bytes=512, max_websocket_message=200)),
            writes=WriteBatch(lambda: 2),
            parse_queue=ParseQueue(),
            on_refusal=lambda _: None,
            forget=lambda _: None,
            connections=set(),
            common_headers=(),
            common_lines=b"",
            draining=False,
        )
        connection, transport = HttpConnection(server, -1, "http", None, None), _Transport()
        server.connections.add(connection)
        transport.set_protocol(connection)
        connection.connection_made(transport)
        for piece in _pieces(data):
            if not transport.closed:
                transport.protocol.data_received(piece)
                await asyncio.sleep(0)
        transport.protocol.connection_lost(None)
        await asyncio.sleep(0)
        held = (server.buffers.request_bytes, server.buffers.response_bytes)
        assert (errors, exchanges, held) == ([], set(), (0, 0))

    _loop().run_until_complete(serve())


def configuration(data):
    """A file is refused with a message, or can reach the workers and the status."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "gateway.yaml").write_bytes(data)
        try:
            plain = load.to_plain(load.load(path))
        except UserError:
            return
    Config.model_validate(msgpack.unpackb(msgpack.packb(plain)))
    orjson.dumps(plain)


def _block(*sent):
    packed = [msgpack.packb(frames.encode(frame)) for frame in sent]
    return channel.encode_block(packed, sum(map(len, packed)))


_HEAD = frames.RequestHead(
    "GET", "/", "1", "", "", [(b"a", b"b")], None, None, "1.1", "http", "", "/", b"/", b"", None
)
_STATUS = msgpack.packb(messages.Status("OK", "", [("a", "b")]))
_CLIENT = misbehaviour.Target(0)
SEEDS = {
    link_frames: [
        b"\7" + _block(frames.Open(1, False, "http", _HEAD, b"a", True), frames.Credit(1, 5)),
        b"\2" + channel.encode_bulk_start(1, 3, False) + b"abc" + _block(frames.Want()),
    ],
    stream_messages: [b"\3" + messages.encode_close(1000, "é") + messages.encode(3, _STATUS)],
    link_handshake: [b"SGWY\1\0" + bytes(80), b"SGWY\1\1" + bytes(80)],
    client_connection: [
        b"\x20" + _CLIENT.head("POST", "/", "content-length: 1", "expect: 100-continue") + b"a",
        b"\x09" + _CLIENT.head("PUT", "", "transfer-encoding: chunked") + b"1\r\na\r\n0\r\n\r\n",
        b"\xff" + _CLIENT.head("GET", "?a", "connection: upgrade", "upgrade: h2c") * 2,
        b"\x10"
        + _CLIENT.head("GET", "/", *misbehaviour.UPGRADE)
        + b"".join(misbehaviour.frame(*f) + b"ab" for f in ((1, 2, False), (9, 2), (0, 2), (8, 2))),
        b"\x30"
        + http2.PREFACE
        + http2.OPEN_WINDOWS
        + http2.request(1, "/", ("content-length", "2"), method="POST", end=False)
        + http2.frame(http2.DATA, 1, b"ab", http2.END_STREAM)
        + http2.request(3, "/?a", end=False)
        + http2.cancel(3),
    ],
    configuration: [
        (ROOT / "examples/gateway.yaml").read_bytes(),
        b'limits: {max_queued: 1, stall_timeout: 1e3s, response_buffer: "1.5MiB"}\n',
        b'apps: {"\\u00e9": {timeout: 5m, split: {a: 50, b: 50}, cors: {origins: ["*"]}}}\n',
        b"keys: [{name: a, sha256: %s, requests_per_second: 1, burst: 2}]\n" % (b"a" * 64),
        b"tls: {cert: a, key: b}\nmodels: [{id: a, app: b, server: c}]\nllm: {aliases: {x: a}}",
    ],
}
