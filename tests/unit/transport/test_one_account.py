"""Large messages of every kind count in the worker's one account, which bounds them."""

import asyncio
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

import gateway
from gateway.config.schema import Limits
from gateway.control.records import ClusterOptions, ServeProxy, Snapshot
from gateway.transport import memory
from gateway.transport.grpc import clients
from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.support.grpc_misbehaviour import MIB, RawGrpc, framed
from tests.unit.agent.replica import on_a_loop, until
from tests.unit.rig import (
    Plane,
    all_is_released,
    echo_gateway,
    grpc_listening,
    on_uvloop,
    stack,
    use_proxy,
)
from tests.unit.transport.grpc.test_limits import code_of, half_send_once_asked

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's byte counts")
SIZES = ("max_queued_bytes", "max_grpc_message", "max_websocket_message")


def test_only_the_worker_and_its_mirrors_make_an_account():
    root = Path(gateway.__file__).parent
    makers = [path for path in root.rglob("*.py") if "BufferAccount(" in path.read_text()]
    assert sorted(path.name for path in makers) == ["data_plane.py", "mirror.py"]


@on_a_loop
async def test_grpc_calls_to_a_busy_proxy_share_the_budget():
    plane = Plane({"limits": dict.fromkeys(SIZES, "16MiB"), "apps": {"app": {"via": "proxy"}}})
    note, calls = Note(data=bytes(7 * MIB)), []
    with socket.create_server(("127.0.0.1", 0)) as busy:  # It accepts no connection.
        proxy = ServeProxy(("127.0.0.1",), grpc_port=busy.getsockname()[1])
        plane.change(Snapshot(ClusterOptions(proxy=proxy)).changes_since())
        async with grpc_listening(plane) as server:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{server.clients.port}") as channel:
                for count in range(1, 9):
                    calls.append(EchoStub(channel).Unary(note))
                    await until(
                        lambda count=count: (
                            sum(call.done() for call in calls) == max(count - 3, 0)
                            and plane.buffers.request_bytes // MIB == 7 * min(count, 3)
                        ),
                        30,
                    )
                refused = [await code_of(call) for call in calls if call.done()]
                assert refused == ["RESOURCE_EXHAUSTED"] * 5
            await until(lambda: plane.buffers.request_bytes == 0)
        await plane.close()


@on_uvloop
async def test_http_bodies_for_a_busy_proxy_count():
    async with stack(via="proxy") as served:
        with socket.create_server(("127.0.0.1", 0)) as busy:
            use_proxy(served.plane, busy.getsockname()[1])
            client = served.plane.open(method="POST")
            client.stream.on_request_body(bytes(32 * MIB), True)
            client.stream.start()
            await until(lambda: served.plane.buffers.request_bytes in range(MIB, 32 * MIB))
            client.stream.on_client_gone()
        await all_is_released(served)


@on_linux
@on_a_loop
async def test_half_read_messages_are_shed_as_memory_grows_below_an_earlier_peak(monkeypatch):
    """Waiting for a new peak, or for the regular look, would let each burst go beyond the last."""
    trims = []

    def trim():
        trims.append(True)
        memory.return_freed_memory()

    monkeypatch.setattr(clients, "_SAMPLE_SECONDS", 3600)
    monkeypatch.setattr(clients, "return_freed_memory", trim)
    assert len(b"x" * (256 * MIB))
    memory.return_freed_memory()
    async with echo_gateway(**dict.fromkeys(SIZES, "32MiB")) as served:  # 40 MiB in all
        senders = [await half_send_once_asked(served, 15 * MIB, "Unary") for _ in range(6)]
        await until(lambda: sum(sender.has_ended(1) for sender in senders) >= 3 and trims)
        assert served.buffers.request_bytes <= 40 * MIB
        for sender in senders:
            sender.close()
        await until(served.is_idle)


@on_linux
@on_a_loop
async def test_of_24_large_calls_on_one_connection_only_those_that_fit_are_read():
    limits = {"max_queued_bytes": "64MiB", "max_grpc_message": "32MiB"}  # 72 MiB in all
    start = framed(bytes(3 * MIB), declared=30 * MIB)
    async with echo_gateway(**limits) as served:
        with RawGrpc(served.port) as client:
            streams = [client.open("Unary") for _ in range(24)]
            connections = served.clients.connections.values()
            await until(lambda: [len(each.reading) for each in connections] == [24])
            for stream in streams:
                await asyncio.to_thread(client.send, stream, start)
            await asyncio.to_thread(client.send, streams[0], bytes(MIB))
            await until(lambda: len(client.ended) == 22)
            assert client.ended == set(streams[2:])
            assert served.buffers.request_bytes <= 64 * MIB
        await until(served.is_idle)


@on_linux
@on_a_loop
async def test_while_memory_is_tight_two_large_messages_are_read_at_a_time(monkeypatch):
    monkeypatch.setattr(clients, "_ALERT_FOR_SECONDS", 3600)
    monkeypatch.setattr(clients, "_MAX_PERMIT_WAIT", 3600)
    request = framed(Note(data=bytes(MIB)).SerializeToString())
    async with echo_gateway(slots=1, max_queued_bytes="1MiB") as served:
        first = served.stub.Unary(Note(text="wait"))
        await until(lambda: served.slots.load)
        assert await code_of(served.stub.Unary(Note(data=bytes(2 * MIB)))) == "RESOURCE_EXHAUSTED"
        first.cancel()
        await until(lambda: served.is_idle() and served.clients._pressure_until)
        senders = [RawGrpc(served.port, window=2 * MIB) for _ in range(24)]
        for sender in senders:
            sender.send(sender.open("Unary"), request[:60_000])
        await until(lambda: len(served.clients.relayed) == 24)
        assert (await served.stub.Unary(Note(text="small"))).text == "small"
        assert sum(len(each.reading) for each in served.clients.connections.values()) == 2
        served.buffers.limits = Limits()  # The rest may queue.
        with ThreadPoolExecutor(24) as threads:
            for sender in senders:
                threads.submit(sender.send, 1, request[60_000:], end=True)
            await until(lambda: all(sender.received == len(request) for sender in senders), 30)
        for sender in senders:
            sender.close()


@pytest.mark.parametrize(
    ("engine", "via"), [("uvloop", "link"), ("asgi", "link"), ("uvloop", "proxy")]
)
@on_uvloop
async def test_a_websocket_message_from_an_application_is_bounded(engine, via):
    async def app(scope, receive, send):
        await receive()
        await send({"type": "websocket.accept"})
        while (message := await receive())["type"] == "websocket.receive":
            await send({"type": "websocket.send", "bytes": bytes(int(message["text"]))})

    limits = {"total_response_buffer": "2MiB", "max_websocket_message": "1MiB"}
    async with stack(engine, {"limits": limits}, via, app) as served:
        async with connect(f"ws://127.0.0.1:{served.target.port}/app", max_size=None) as client:
            await client.send(str(2 * MIB))
            assert len(await client.recv()) == 2 * MIB
            await client.send(str(4 * MIB))
            with pytest.raises(ConnectionClosed) as closed:
                await client.recv()
        assert closed.value.rcvd.code == 1009
        await all_is_released(served)
