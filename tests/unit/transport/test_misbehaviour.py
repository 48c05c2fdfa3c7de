"""Each protocol, on each engine and each upstream, meets each misbehaviour.

The client never helps: unless it reset, it keeps its socket open. Slots, bytes and descriptors must
return to zero all the same, while a bystander is served.
"""

import asyncio
import contextlib
import itertools
import logging
import socket

import psutil
import pytest

from gateway.agent import http_call
from gateway.transport import asgi, server, sockets
from gateway.transport.grpc import clients
from gateway.transport.http1 import connection
from gateway.transport.http2 import connection as http2_connection
from gateway.transport.http2 import stream as http2_stream
from gateway.transport.serve_proxy import http
from tests.apps import target as target_app
from tests.apps.echo_pb2 import Note
from tests.support import grpc_misbehaviour, http2, misbehaviour
from tests.support.authority import Authority
from tests.unit.agent.replica import until
from tests.unit.rig import ENGINES, all_is_released, echo_gateway, on_uvloop, stack

PATIENT = {"stall_timeout": 600, "header_timeout": 600, "response_buffer": "64KiB"}
STRICT = PATIENT | {"stall_timeout": 0.2, "header_timeout": 5, "keep_alive": 0.2}
PROTOCOLS = {
    "http": misbehaviour.Http,
    "http2": misbehaviour.Http2,
    "websocket": misbehaviour.WebSocket,
    "model": misbehaviour.Model,
}
GRPC = ["stop_reading", "stop_sending", "reset", "half_send", "oversize", "flood"]
# An ASGI server reads heads and frames by itself, and tells of no reset while it is not reading.
SERVERS_OWN = {
    "http": ("half_sent_head", "reset_behind", "close_behind"),
    "websocket": ("half_sent", "half_sent_in_fragments", "flood"),
    "http2": ("",),  # uvicorn has no HTTP/2
    "model": (),
}


def is_link_only(protocol, engine):
    return protocol == "model" or (protocol == "http2" and engine != "uvloop")


def cases():
    for protocol, acts in PROTOCOLS.items():
        for name in misbehaviour.of(acts):
            for engine in ENGINES:
                if engine == "asgi" and name.startswith(SERVERS_OWN[protocol]):
                    continue
                for via in ("link",) if is_link_only(protocol, engine) else ("link", "proxy"):
                    yield protocol, name, engine, via


@pytest.fixture(autouse=True)
def fast_clocks(monkeypatch):
    monkeypatch.setattr(server, "_TICK_SECONDS", 0.03)
    monkeypatch.setattr(asgi, "_TICK_SECONDS", 0.03)
    monkeypatch.setattr(connection, "_LINGER_SECONDS", 0.05)
    monkeypatch.setattr(http2_connection, "_LINGER_SECONDS", 0.05)
    monkeypatch.setattr(http2_stream, "_LINGER_SECONDS", 0.05)
    monkeypatch.setattr(http, "_CLOSE_SECONDS", 0.05)
    monkeypatch.setattr(clients, "_SAMPLE_SECONDS", 0.03)
    monkeypatch.setattr(http_call, "_SEND_GRACE", 0.05)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls")).issue("server")


def ask(target):
    with target.request("GET", "/echo", "connection: close") as sock:
        assert misbehaviour.read_head(sock).startswith(b"HTTP/1.1 200")


@contextlib.asynccontextmanager
async def bystander(target):
    async def keep_asking():
        while not done.is_set():
            await asyncio.to_thread(ask, target)
            await asyncio.sleep(0.05)

    done = asyncio.Event()
    asking = asyncio.create_task(keep_asking())
    yield
    done.set()
    await asking


@pytest.mark.parametrize(("protocol", "name", "engine", "via"), list(cases()))
@on_uvloop
async def test_everything_is_released(protocol, name, engine, via, certificate, caplog):
    # An end must be noticed, and not merely outwaited.
    limits = PATIENT if name.startswith(("reset", "close")) else STRICT
    if name.startswith("half_sent_head"):
        limits = limits | {"header_timeout": 1}
    config = {"limits": limits, "apps": {"app": {"max_body": "32MiB"}}}
    if protocol == "model":
        config["models"] = [{"id": "m", "app": "app", "server": "Model"}]
    async with stack(engine, config, via, certificate=certificate) as served:
        await asyncio.to_thread(ask, served.target)
        await all_is_released(served)
        descriptors = psutil.Process().num_fds()
        async with bystander(served.target):
            act = misbehaviour.of(PROTOCOLS[protocol])[name]
            sock = await asyncio.to_thread(act, served.target)
            await asyncio.sleep(0.05)  # for the gateway to take up what it must then release
            with sock:
                await all_is_released(served)
        await until(lambda: psutil.Process().num_fds() <= descriptors)
    ours = [record for record in caplog.records if record.name.startswith("gateway.")]
    assert [record.message for record in ours if record.levelno >= logging.ERROR] == []


def open_tokens(protocol, client):
    if protocol == "http2":
        request = http2.request(1, client.prefix + "/tokens")
        return http2.connect(client, http2.OPEN_WINDOWS, request)
    return client.request("GET", "/tokens") if protocol == "http" else client.websocket("/tokens")


@pytest.mark.parametrize("protocol", ["http", "http2", "websocket"])
@on_uvloop
async def test_a_tls_client_that_closes_its_side_behind_a_small_backlog(protocol, certificate):
    """The backlog is too small to pause the writer, and then uvloop tells of no end."""
    is_backed_up = asyncio.Event()

    async def app(scope, receive, send):
        async def with_a_large_start(message):
            if (number := next(numbers)) == 1:
                (connection,) = served.connections
                with sockets.borrow(connection._writer.descriptor) as sock:
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
                message |= {"bytes" if protocol == "websocket" else "body": bytes(200_000)}
            elif number == 10:
                is_backed_up.set()
            await send(message)

        numbers = itertools.count()
        await target_app.app(scope, receive, with_a_large_start)

    async with stack("tls", {"limits": STRICT}, app=app, certificate=certificate) as served:
        with await asyncio.to_thread(open_tokens, protocol, served.target) as sock:
            await is_backed_up.wait()
            socket.socket.shutdown(sock, socket.SHUT_WR)
            await all_is_released(served, 5)


@pytest.mark.parametrize("listener", ["core", "aio"])
@pytest.mark.parametrize("name", GRPC)
@on_uvloop
async def test_everything_is_released_in_grpc(name, listener):
    limits = {**(PATIENT if name == "reset" else STRICT), "keep_alive": 600}
    if name == "oversize":
        limits["max_grpc_message"] = "1MiB"
    async with echo_gateway(listener, **limits) as served:
        await served.stub.Unary(Note())
        descriptors = psutil.Process().num_fds()
        with await asyncio.to_thread(getattr(grpc_misbehaviour, name), served.port) as client:
            assert (await served.stub.Unary(Note(text="bystander"))).text == "bystander"
            await until(lambda: client.has_ended(1) and served.is_idle(), 20)
        await until(lambda: psutil.Process().num_fds() <= descriptors)
