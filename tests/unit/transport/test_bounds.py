"""Single promises of the HTTP and WebSocket listener, on real sockets."""

import asyncio
import gc
import hashlib
import socket
import time
import tracemalloc

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed
from websockets.protocol import Side

from gateway.transport import engines, server, sockets
from gateway.transport.http1.parser import RequestParser
from gateway.transport.websocket import Framer
from tests.apps import target
from tests.support import misbehaviour
from tests.support.authority import Authority
from tests.support.misbehaviour import BINARY, MIB, frame, push
from tests.unit.agent.replica import until
from tests.unit.rig import Plane, all_is_released, on_uvloop, stack

SMALL = {"max_queued_bytes": "1MiB", "max_grpc_message": "1MiB", "max_websocket_message": "4MiB"}


def url(served, path):
    return f"ws://127.0.0.1:{served.target.port}/app{path}"


async def head_of(served, request):
    reader, writer = await asyncio.open_connection("127.0.0.1", served.target.port)
    writer.write(request)
    head = await reader.readuntil(b"\r\n\r\n")
    writer.close()
    return head


def answering(*messages):
    async def app(scope, receive, send):
        for message in messages:
            await send(message)

    return app


@pytest.mark.parametrize("engine", ["socketify", "uvloop"])
@on_uvloop
async def test_a_write_that_meets_a_reset_before_the_poll_does_ends_the_connection(engine):
    class Protocol(asyncio.Protocol):
        transport = lost = None

        def connection_made(self, transport):
            self.transport = transport

        def connection_lost(self, exc):
            self.lost = True

    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        sock, _ = listener.accept()
    sock.setblocking(False)
    chosen, protocol = engines.create(engine, False)[0], Protocol()
    chosen.attach(sock, protocol)
    await until(lambda: protocol.transport)
    misbehaviour.reset(client)
    protocol.transport.write(b"token")
    await until(lambda: protocol.lost)


@on_uvloop
async def test_a_partial_message_is_freed_with_its_connection_and_a_whole_one_at_once():
    async with stack() as served:
        gc.disable()
        tracemalloc.start()
        try:
            sock = await asyncio.to_thread(served.target.websocket, "/echo")
            await asyncio.to_thread(push, sock, frame(BINARY, 16 * MIB) + bytes(8 * MIB), 1, 30)
            await until(lambda: served.plane.buffers.request_bytes >= 8 * MIB)
            sock.close()
            await all_is_released(served)
            framer = Framer(Side.SERVER, None)
            assert len(framer.receive(frame(BINARY, 8 * MIB) + bytes(8 * MIB))) > 8 * MIB
            assert tracemalloc.get_traced_memory()[0] < 4 * MIB
        finally:
            tracemalloc.stop()
            gc.enable()


@pytest.mark.parametrize("via", ["link", "proxy"])
@on_uvloop
async def test_the_largest_partial_message_is_shed_for_smaller_ones(via):
    async with stack(config={"limits": SMALL}, via=via) as served:
        socks = []
        for size in (4 * MIB - 1, 3 * MIB, 3 * MIB, 3 * MIB):
            socks.append(await asyncio.to_thread(served.target.websocket, "/echo"))
            await asyncio.to_thread(push, socks[-1], frame(BINARY, 4 * MIB) + bytes(size), 1, 30)
        assert (await asyncio.to_thread(socks[0].recv, 4))[2:] == (1013).to_bytes(2, "big")
        await until(lambda: served.plane.buffers.request_bytes == 9 * MIB)
        async with connect(url(served, "/echo"), max_size=None) as bystander:
            await bystander.send(bytes(MIB))
            assert len(await bystander.recv()) == MIB
        for sock in socks:
            sock.close()
        await all_is_released(served)


@pytest.mark.parametrize(("engine", "via"), [("uvloop", "link"), ("asgi", "proxy")])
@on_uvloop
async def test_unread_responses_stay_within_their_budget(engine, via):
    limits = {"total_response_buffer": "1MiB"}
    async with stack(engine, {"limits": limits}, via) as served:
        socks = [served.target.request("GET", "/flood") for _ in range(12)]
        await until(lambda: served.replica.slots.load > 6)
        await until(lambda: served.plane.recorder.open_requests() < 12)
        assert served.plane.buffers.response_bytes <= 2 * MIB
        for sock in socks:
            sock.close()
        await all_is_released(served)


@pytest.mark.parametrize("engine", ["socketify", "asgi"])
@on_uvloop
async def test_a_websocket_that_is_quiet_between_messages_is_not_stalled(engine, monkeypatch):
    monkeypatch.setattr(server, "_TICK_SECONDS", 0.02)
    config = {"limits": {"stall_timeout": 0.05}}
    async with stack(engine, config) as served, connect(url(served, "/echo")) as client:
        for message in ("a", bytes(100_000), "b"):
            await client.send(message)
            assert await client.recv() == message
            await asyncio.sleep(0.15)


@pytest.mark.parametrize("engine", ["socketify", "uvloop"])
@on_uvloop
async def test_a_flood_of_empty_messages_is_parsed_over_many_turns_and_loses_none(
    engine, monkeypatch
):
    def receive(framer, data, original=Framer.receive):
        this_turn[0] += len(data)
        return original(framer, data)

    def next_turn():
        most[0], this_turn[0] = max(most[0], this_turn[0]), 0
        handle[0] = loop.call_soon(next_turn)

    async def count(scope, receive, send):
        await receive()
        await send({"type": "websocket.accept"})
        while (await receive())["type"] == "websocket.receive":
            received[0] += 1

    loop, this_turn, most, received, handle = asyncio.get_running_loop(), [0], [0], [0], [None]
    monkeypatch.setattr(Framer, "receive", receive)
    async with stack(engine, app=count) as served:
        with await asyncio.to_thread(served.target.websocket, "/") as sock:
            next_turn()
            await asyncio.to_thread(sock.sendall, frame(BINARY, 0) * 50_000)
            await until(lambda: received[0] == 50_000, 50)
            handle[0].cancel()
    assert most[0] <= 64 * 1024


@on_uvloop
async def test_a_pipeline_is_parsed_only_as_it_is_served(monkeypatch):
    def feed(parser, data, original=RequestParser.feed):
        original(parser, data)
        waiting.append(len(parser.requests))

    waiting = []
    monkeypatch.setattr(RequestParser, "feed", feed)
    async with stack("socketify") as served:
        reader, writer = await asyncio.open_connection("127.0.0.1", served.target.port)
        for number in range(1000):
            writer.write(served.target.head("POST", "/echo", "content-length: 4") + b"%4d" % number)
        for number in range(1000):
            await reader.readuntil(b"\r\n\r\n")
            assert await reader.readexactly(4) == b"%4d" % number
        writer.close()
        await all_is_released(served)
    assert max(waiting) < 200


@pytest.mark.parametrize("engine", ["socketify", "uvloop", "asgi"])
@pytest.mark.parametrize("code", [1005, 1006, 999])
@on_uvloop
async def test_a_close_code_that_may_not_be_sent_becomes_1011(engine, code):
    app = answering({"type": "websocket.accept"}, {"type": "websocket.close", "code": code})
    async with stack(engine, app=app) as served, connect(url(served, "/")) as client:
        with pytest.raises(ConnectionClosed):
            await client.recv()
        assert client.close_code == 1011


@pytest.mark.parametrize("engine", ["socketify", "uvloop", "asgi"])
@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ([(b"Content-Type", b"text/event-stream; charset=utf-8")], [b"no"]),
        ([(b"content-type", b"text/event-stream"), (b"X-Accel-Buffering", b"yes")], [b"yes"]),
        ([(b"content-type", b"text/plain")], []),
    ],
)
@on_uvloop
async def test_an_event_stream_asks_nginx_not_to_buffer(engine, headers, expected):
    start = {"type": "http.response.start", "status": 200, "headers": headers}
    async with stack(engine, app=answering(start, {"type": "http.response.body"})) as served:
        lines = (await head_of(served, b"GET /app HTTP/1.0\r\n\r\n")).split(b"\r\n")
    assert [line[19:] for line in lines if line.startswith(b"x-accel-buffering: ")] == expected


@pytest.mark.parametrize("engine", ["socketify", "uvloop"])
@on_uvloop
async def test_a_head_is_read_as_the_rfcs_say(engine):
    async def app(scope, receive, send):
        seen.update(scope["headers"])
        await target.app(scope, receive, send)

    seen = {}
    statuses = {
        b"host: [::1]:80\r\nx-tenant: \tacme \t\r\n": b"200",
        b"": b"200",
        b"host: a\r\nHost: a\r\n": b"400",
        b"host: a/admin?\r\n": b"400",
        b"host: a b\r\n": b"400",
    }
    async with stack(engine, app=app) as served:
        for lines, status in statuses.items():
            assert (await head_of(served, b"GET /app HTTP/1.1\r\n%s\r\n" % lines))[9:12] == status
        old = [line.replace("13", "8") for line in misbehaviour.UPGRADE]
        refusal = await head_of(served, served.target.head("GET", "/echo", *old))
    assert seen[b"x-tenant"] == b"acme"
    assert refusal[9:12] == b"400" and b"\r\nsec-websocket-version: 13\r\n" in refusal


@pytest.mark.parametrize("limit", [{"requests_per_second": 0.01}, {"tokens_per_minute": 60}])
@on_uvloop
async def test_a_request_that_is_refused_with_429_has_no_mirror(limit):
    config = {
        "keys": [{"name": "k", "sha256": hashlib.sha256(b"k").hexdigest(), **limit}],
        "models": [{"id": "m", "app": "app", "server": "Model"}],
        "apps": {"app": {"mirror": {"shadow": 100}}},
    }
    plane, statuses = Plane(config, apps=("app", "shadow")), []
    for _ in range(3):
        client = plane.open("/app/v1/completions", "POST", [(b"authorization", b"Bearer k")])
        client.stream.on_request_body(b'{"prompt": "%s"}' % (b"word " * 100), True)
        client.stream.start()
        statuses.append(client.status)
    assert statuses == [None, 429, 429]  # the first still runs, and holds its tokens
    assert plane.table.pool("shadow", "Model").queue.size == 1


@pytest.mark.parametrize("engine", ["socketify", "uvloop", "tls"])
@on_uvloop
async def test_a_steady_reader_is_not_taken_for_a_stalled_one(engine, monkeypatch, tmp_path):
    """Under TLS, uvloop hides a buffer that takes this reader many stall timeouts to drain."""
    monkeypatch.setattr(server, "_TICK_SECONDS", 0.05)
    certificate = Authority(tmp_path).issue("server")
    config = {"limits": {"stall_timeout": 1.5, "response_buffer": "4MiB"}}

    def read_steadily(sock):
        for _ in range(100):
            assert sock.recv(16 * 1024)
            time.sleep(0.04)

    async with stack(engine, config, certificate=certificate) as served:
        with await asyncio.to_thread(served.target.connect) as sock:
            (connection,) = await until(lambda: served.connections)
            with sockets.borrow(connection._descriptor) as theirs:
                theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32 * 1024)
            sock.sendall(served.target.head("GET", "/flood"))
            await asyncio.to_thread(read_steadily, sock)
            assert served.connections
