import asyncio
import contextlib
import gzip
import os
import socket
import sys
import zlib
from asyncio import to_thread

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from gateway.transport.grpc import clients
from gateway.transport.grpc.connection import COUNTED_RESPONSE
from tests.apps.echo_pb2 import Note
from tests.support import grpc_misbehaviour as bad
from tests.support.grpc_misbehaviour import MIB, RawGrpc, framed
from tests.unit.agent.replica import on_a_loop, until
from tests.unit.rig import echo_gateway

CHECK, WATCH = "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"
STALL = 0.4

pytestmark = pytest.mark.parametrize("listener", ["core", "aio"])
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's byte counts")


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch, caplog):
    monkeypatch.setattr(clients, "_SAMPLE_SECONDS", 0.02)
    yield
    worker = [record for record in caplog.get_records("call") if record.name != "ray.serve"]
    assert [record.message for record in worker if record.exc_info] == []


async def code_of(call):
    with contextlib.suppress(grpc.RpcError):
        await call
    return (await call.code()).name


async def serves_a_bystander(gateway):
    assert (await gateway.stub.Unary(Note(text="a"), timeout=30)).text == "a"


def unread_answer(port):
    client = RawGrpc(port)
    client.send(client.open("Unary"), framed(Note(count=8 * MIB).SerializeToString()), end=True)
    return client


def silent_call(port, method="Unary"):
    client = RawGrpc(port)
    client.open(method)
    return client


async def half_send_once_asked(gateway, size, method):
    """What comes before the gateway asks is grpcio's read-ahead, which has a bound of its own."""
    known = set(gateway.clients.connections)
    client = silent_call(gateway.port, method)
    connections = gateway.clients.connections
    await until(lambda: any(connections[peer].reading for peer in connections.keys() - known))
    await to_thread(client.send, 1, framed(bytes(size), declared=2 * size))
    return client


@on_linux
@on_a_loop
async def test_clients_that_stall_lose_their_calls(listener):
    stalls = [bad.stop_reading, bad.stop_sending, bad.half_send, unread_answer, silent_call]
    stalls += [lambda port: silent_call(port, CHECK), bad.reset, bad.flood]
    async with echo_gateway(listener, stall_timeout=STALL, response_buffer="64KiB") as gateway:
        stalled = await asyncio.gather(*(to_thread(stall, gateway.port) for stall in stalls))
        await until(lambda: all(client.has_ended(1) for client in stalled), 30)
        await until(gateway.is_idle)
        await serves_a_bystander(gateway)
        for client in stalled:
            client.close()
        await until(lambda: len(gateway.clients.connections) == 1)


@on_a_loop
async def test_a_quiet_upload_is_stalled_and_a_quiet_conversation_is_not(listener):
    async with echo_gateway(listener, stall_timeout=STALL) as gateway:
        chat, waiting = gateway.stub.Bidi(), gateway.stub.Unary(Note(text="wait"))
        for _ in range(2):
            await chat.write(Note(text="a"))
            assert (await chat.read()).text == "a"
            upload = gateway.stub.ClientStream()
            await upload.write(Note())
            assert (await upload.code()).name == "DEADLINE_EXCEEDED"
            assert "too slowly" in await upload.details()
        await chat.done_writing()
        assert (await chat.code()).name == "OK"
        assert waiting.cancel()
        await until(gateway.is_idle)


@on_linux
@on_a_loop
async def test_one_message_may_take_longer_than_the_stall_timeout(listener):
    request = framed(Note(data=bytes(400_000)).SerializeToString())
    async with echo_gateway(listener, stall_timeout=1) as gateway:
        with RawGrpc(gateway.port) as client:
            stream = client.open("Unary")
            for start in range(0, len(request), 30_000):
                await to_thread(client.send, stream, request[start : start + 30_000])
                await asyncio.sleep(0.1)
            for _ in range(14):
                client.give_room(stream, 25_000)
                await asyncio.sleep(0.1)
            await until(lambda: client.has_ended(stream))
            assert client.received == len(request)


@on_linux
@on_a_loop
async def test_half_sent_messages_count_and_the_largest_is_shed(listener):
    limits = {"max_grpc_message": "32MiB", "max_queued_bytes": "32MiB"}  # 40 MiB in all
    async with echo_gateway(listener, **limits) as gateway:
        senders = []
        for size, method in ((15, "Bidi"), (10, "Unary"), (10, "ClientStream")):
            senders.append(await half_send_once_asked(gateway, size * MIB, method))
        await until(lambda: gateway.buffers.request_bytes >= 35 * MIB)
        senders.append(await half_send_once_asked(gateway, 10 * MIB, "Unary"))
        await until(lambda: senders[0].has_ended(1))
        await until(lambda: gateway.buffers.request_bytes // MIB == 30)
        assert not any(sender.has_ended(1) for sender in senders[1:])
        await serves_a_bystander(gateway)
        for sender in senders:
            sender.close()
        await until(gateway.is_idle)


@on_a_loop
async def test_whole_messages_near_the_budget_count_once(listener):
    limits = {"max_grpc_message": "32MiB", "max_queued_bytes": "32MiB"}
    async with echo_gateway(listener, total_response_buffer="32MiB", **limits) as gateway:
        chat = gateway.stub.Bidi()
        await chat.write(Note())
        await chat.read()
        for _ in range(2):
            assert len((await gateway.stub.Unary(Note(data=bytes(30 * MIB)))).data) == 30 * MIB
        await until(lambda: gateway.buffers.request_bytes < MIB)
        assert chat.cancel()


@on_linux
@on_a_loop
async def test_unread_answers_count(listener):
    async with echo_gateway(listener, total_response_buffer="20MiB") as gateway:
        readers = []
        for _ in range(5):
            readers.append(reader := await to_thread(unread_answer, gateway.port))
            await until(lambda reader=reader: reader.received or reader.has_ended(1))
            await asyncio.sleep(0.05)
        await until(lambda: sum(reader.has_ended(1) for reader in readers) == 3)
        assert gateway.buffers.response_bytes // MIB == 16
        await serves_a_bystander(gateway)
        for reader in readers:
            reader.close()
        await until(gateway.is_idle)


@on_a_loop
async def test_queued_requests_count(listener):
    async with echo_gateway(listener, slots=1, max_queued_bytes="10MiB") as gateway:
        first = gateway.stub.Unary(Note(text="wait"))
        await until(lambda: gateway.slots.load)
        calls = [gateway.stub.Unary(Note(data=bytes(4 * MIB))) for _ in range(5)]
        await until(lambda: sum(call.done() for call in calls) == 3)
        first.cancel()
        codes = sorted([await code_of(call) for call in calls])
        assert codes == ["OK"] * 2 + ["RESOURCE_EXHAUSTED"] * 3
        await until(gateway.is_idle)


@on_a_loop
async def test_empty_answers_count_and_stop_the_generator(listener):
    async with echo_gateway(listener, total_response_buffer="1MiB") as gateway:
        with await to_thread(bad.stop_reading, gateway.port, (), 10**9, 0):
            await until(lambda: gateway.buffers.response_bytes > MIB, 30)
            await serves_a_bystander(gateway)
        await until(gateway.is_idle, 30)


@on_a_loop
async def test_messages_over_the_limit_are_refused_however_they_come(listener):
    async with echo_gateway(listener, max_grpc_message="1MiB") as gateway:
        large, gzipped = Note(data=bytes(2 * MIB)), {"compression": grpc.Compression.Gzip}
        for call in (
            gateway.stub.Unary(large),
            gateway.stub.Unary(large, **gzipped),
            gateway.stub.ClientStream(iter([Note(), large]), **gzipped),
            gateway.stub.Unary(Note(count=8 * MIB)),
        ):
            assert await code_of(call) == "RESOURCE_EXHAUSTED"
        await until(gateway.is_idle)


@on_a_loop
async def test_compressed_requests_arrive_whole(listener):
    async with echo_gateway(listener) as gateway:
        for algorithm in grpc.Compression:
            for data in (b"", bytes(3 * MIB), os.urandom(1000) * 300, gzip.compress(b"a")):
                note = Note(data=data)
                assert await gateway.stub.Unary(note, compression=algorithm) == note
        # Field 15, unknown to Note, starts as zlib does.
        raw = gateway.channel.unary_unary("/gatewaytest.Echo/Unary")
        assert await raw(b"\x78\x01") == b"\x78\x01"
        assert await code_of(raw(gzip.compress(bytes(100))[:-3])) == "INTERNAL"
        await until(gateway.is_idle)


@on_linux
@on_a_loop
async def test_built_in_methods_take_small_messages_only(listener):
    async with echo_gateway(listener) as gateway:
        check = HealthStub(gateway.channel).Check
        for size, algorithm in ((20_000, None), (5 * MIB, grpc.Compression.Gzip)):
            call = check(HealthCheckRequest(service="a" * size), compression=algorithm)
            assert await code_of(call) == "RESOURCE_EXHAUSTED"
        with await to_thread(bad.half_send, gateway.port, (), 4 * MIB, CHECK) as client:
            await until(lambda: client.has_ended(1))
        assert await code_of(gateway.channel.unary_unary(CHECK)(zlib.compress(b""))) == "OK"
        await until(gateway.is_idle)


@on_a_loop
async def test_watchers_are_bounded_and_crowd_out_nobody(listener):
    async with echo_gateway(listener, max_grpc_calls=64) as gateway:
        with RawGrpc(gateway.port) as client:
            for _ in range(100):
                client.send(client.open(WATCH), framed(b""), end=True)
            await until(lambda: len(client.ended) == 100 - 16)
            assert await code_of(HealthStub(gateway.channel).Check(HealthCheckRequest())) == "OK"
            await serves_a_bystander(gateway)
        await until(gateway.is_idle)


@on_a_loop
async def test_open_calls_are_bounded_and_silent_ones_give_way(listener):
    async with echo_gateway(listener, max_grpc_calls=3) as gateway:
        with silent_call(gateway.port) as silent:
            await until(lambda: gateway.clients._silent_calls)
            calls = [gateway.stub.Unary(Note(text="wait")) for _ in range(3)]
            await until(lambda: gateway.slots.load == 3 and silent.has_ended(1))
        assert await code_of(gateway.stub.Unary(Note())) == "RESOURCE_EXHAUSTED"
        assert all(call.cancel() for call in calls)
        await until(gateway.is_idle)
        await serves_a_bystander(gateway)


@on_a_loop
async def test_connections_are_bounded(listener):
    async with echo_gateway(listener, max_connections=8) as gateway:
        idle = [RawGrpc(gateway.port) for _ in range(30)]
        await until(lambda: sum(not client.closed for client in idle) <= 8)
        assert not all(client.closed for client in idle)
        for client in idle:
            client.close()


@on_a_loop
async def test_idle_and_silent_connections_are_closed(listener):
    async with echo_gateway(listener, keep_alive=0.3, header_timeout=0.3) as gateway:
        address = ("127.0.0.1", gateway.port)
        with RawGrpc(gateway.port) as idle, socket.create_connection(address, 30) as silent:
            await until(lambda: idle.closed, 30)
            with contextlib.suppress(ConnectionResetError):
                while await to_thread(silent.recv, 4096):
                    pass
        await serves_a_bystander(gateway)


@on_a_loop
async def test_an_answer_is_whole_on_both_sides_of_the_size_that_counts(listener):
    async with echo_gateway(listener) as gateway:
        assert await gateway.stub.Unary(Note(), timeout=30) == Note()
        for size in (1, *range(COUNTED_RESPONSE - 32, COUNTED_RESPONSE + 8)):
            assert len((await gateway.stub.Unary(Note(count=size), timeout=30)).data) == size
        await until(gateway.is_idle)
