"""A WebSocket on the real connection, between the websockets client and an exchange's stand-in."""

import random
import time
from types import SimpleNamespace

import pytest
from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.uri import parse_uri

from gateway.base.errors import REPLICA_LOST
from gateway.config.schema import Limits
from gateway.transport.buffers import ParseQueue, WriteBatch, WriteBuffer
from gateway.transport.http1.connection import HttpConnection
from gateway.transport.memory import BufferAccount
from gateway.wire import messages
from tests.unit.agent.replica import on_a_loop
from tests.unit.transport.http1.test_connection import Wire


class Socket:
    """Both ends of one WebSocket. To the gateway it is the `ClientStream`."""

    def __init__(self, **limits):
        self.received, self.statuses, self.gone = [], [], 0
        self.input_ended = False
        self._decoder = messages.MessageDecoder()
        server = SimpleNamespace(
            handler=self._handle,
            buffers=BufferAccount(Limits(**limits)),
            writes=WriteBatch(lambda: 1),
            parse_queue=ParseQueue(),
            common_lines=b"",
            draining=False,
            forget=lambda _: None,
        )
        self.wire, self.client = Wire(), ClientProtocol(parse_uri("ws://host/"))
        self.connection = HttpConnection(server, -1, "http", ("client", 1), ("server", 2))
        self.connection.connection_made(self.wire)
        self.client.send_request(self.client.connect())
        self.pump()

    def accept(self):
        self.websocket.on_response_head(101, (), b"", False)
        self.pump()
        return self

    def pump(self):
        """Carries bytes both ways. Returns the frames that the client got."""
        frames = []
        for _ in range(2):
            self.connection.data_received(b"".join(self.client.data_to_send()))
            written, self.wire.written = self.wire.written, b""
            self.client.receive_data(written)
            frames += [e for e in self.client.events_received() if isinstance(e, Frame)]
        return frames

    def _handle(self, request, websocket):
        self.websocket = websocket
        return self

    def on_request_body(self, data, end_stream):
        assert not self.input_ended
        self.received += self._decoder.feed(data)
        self.input_ended = end_stream

    def start(self): ...

    def report_status(self, status):
        self.statuses.append(status)

    def on_client_gone(self):
        self.gone += 1

    def close_code(self):
        kind, payload = self.received[-1]
        assert kind == messages.CLOSE and self.input_ended
        return messages.decode_close(payload)[0]


@on_a_loop
async def test_fragments_reach_the_application_as_one_message():
    socket = Socket().accept()
    socket.client.send_text("é".encode()[:1], fin=False)
    socket.client.send_ping(b"between")
    socket.client.send_continuation("é".encode()[1:], fin=True)
    assert [frame.opcode for frame in socket.pump()] == [Opcode.PONG]
    assert socket.received == [(messages.TEXT, "é".encode())]


@on_a_loop
async def test_a_message_that_the_link_cut_reaches_the_client_whole():
    socket, data = Socket().accept(), messages.encode(messages.BINARY, b"whole")
    for byte in data:
        socket.websocket.on_response_body(bytes([byte]), False)
    assert [frame.data for frame in socket.pump()] == [b"whole"]


@on_a_loop
async def test_frames_that_come_before_the_accept_wait_for_it():
    socket = Socket()
    socket.connection.data_received(Frame(Opcode.BINARY, b"early").serialize(mask=True))
    assert socket.received == []
    assert socket.accept().received == [(messages.BINARY, b"early")]


@on_a_loop
async def test_a_refusal_is_plain_http():
    socket = Socket()
    socket.websocket.on_response_head(403, (), b"No.", True)
    assert socket.wire.written.startswith(b"HTTP/1.1 403 ")
    assert socket.wire.written.endswith(b"No.") and socket.wire.ended


@pytest.mark.parametrize(("payload", "code"), [(b"\xff", 1007), (bytes(11), 1009)])
@on_a_loop
async def test_a_bad_message_closes_both_sides_with_its_code(payload, code):
    socket = Socket(max_websocket_message=10).accept()
    socket.client.send_text(payload)
    socket.pump()
    assert socket.client.close_rcvd.code == socket.close_code() == code


@on_a_loop
async def test_a_silent_client_is_pinged_and_then_dropped(monkeypatch):
    resets = []
    monkeypatch.setattr(WriteBuffer, "reset", lambda _: resets.append(True))
    socket = Socket().accept()
    socket.connection.check(time.monotonic() + 21)
    assert socket.wire.written == Frame(Opcode.PING, b"").serialize(mask=False)
    assert not resets
    socket.connection.check(time.monotonic() + 41)
    assert resets


@on_a_loop
async def test_the_first_of_any_order_of_endings_decides_the_close_code():
    endings = {"client closes": "1000", "handler closes": "4000", "link": "1011", "reset": "1006"}
    for seed in range(100):
        socket, order = Socket().accept(), random.Random(seed).sample(list(endings), 4)
        exchange_ended = False
        for ending in order:
            if ending == "reset":
                socket.wire.close()
                socket.connection.connection_lost(None)
                break
            if ending == "client closes" and socket.client.close_sent is None:
                socket.client.send_close(1000)
            elif ending != "client closes" and not exchange_ended:
                exchange_ended = True
                if ending == "link":
                    socket.websocket.on_failure(REPLICA_LOST)
                else:
                    socket.websocket.on_response_body(messages.encode_close(4000), True)
            socket.pump()
        assert socket.statuses[0] == endings[order[0]], order
        assert socket.gone == 1, order
