"""Clients that try to fill a worker's memory. Each leaves its connections open on the stack."""

import gzip
import time
from contextlib import ExitStack

import grpc

from loadtest.clients import MeasurementError
from loadtest.mix import PROBE
from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.support.gateways import Gateway
from tests.support.grpc_misbehaviour import RawGrpc, framed, half_send
from tests.support.misbehaviour import BINARY, KIB, MIB, Target, frame, push, read_head
from tests.support.process import eventually

_PATIENCE = 20
_HEALTH = "/grpc.health.v1.Health"


def abandoned_messages(gateway: Gateway, _: ExitStack) -> None:
    """100 WebSockets send 15 MiB of a message, and close"""
    for _number in range(100):
        with Target(gateway.port, "/target").websocket("/echo") as sock:
            push(sock, frame(BINARY, 16 * MIB) + bytes(15 * MIB), patience=_PATIENCE)


def partial_messages(gateway: Gateway, stack: ExitStack) -> None:
    """60 WebSockets send 15 MiB of a message, and stay"""
    for _ in range(60):
        sock = stack.enter_context(Target(gateway.port, "/target").websocket("/echo"))
        push(sock, frame(BINARY, 16 * MIB) + bytes(15 * MIB), patience=_PATIENCE)


def unread_streams(gateway: Gateway, stack: ExitStack) -> None:
    """150 HTTP streams are never read"""
    for _ in range(150):
        read_head(stack.enter_context(Target(gateway.port, "/target").request("GET", "/flood")))


def quiet_websockets(gateway: Gateway, stack: ExitStack) -> None:
    """900 WebSockets are quiet"""
    for _ in range(900):
        stack.enter_context(Target(gateway.port, "/target").websocket("/echo"))


def unread_answers(gateway: Gateway, stack: ExitStack) -> None:
    """80 gRPC answers of 8 MiB are never read"""
    client = stack.enter_context(RawGrpc(gateway.grpc_port))
    request = framed(Note(count=1, data=bytes(8 * MIB)).SerializeToString())
    for _ in range(80):
        client.send(client.open("ServerStream", PROBE), request, end=True)


def half_sent_calls(gateway: Gateway, stack: ExitStack) -> None:
    """24 gRPC calls send 30 MiB of a message, and stay"""
    for _ in range(24):
        stack.enter_context(half_send(gateway.grpc_port, PROBE, 30 * MIB))


def _bursts(gateway: Gateway, connections: int) -> None:
    large, full = Note(data=bytes(30 * MIB)).SerializeToString(), [("application", "full")]
    options = [("grpc.use_local_subchannel_pool", 1)]
    with ExitStack() as stack:
        channels = [
            stack.enter_context(grpc.insecure_channel(gateway.grpc, options))
            for _ in range(connections)
        ]
        blocker = EchoStub(channels[0]).Unary.future(Note(text="sleep", count=10**6), metadata=full)
        time.sleep(1)
        methods = [channel.unary_unary("/gatewaytest.Echo/Unary") for channel in channels]
        for _ in range(3):
            calls = [methods[n % connections].future(large, metadata=full) for n in range(24)]
            eventually(lambda calls=calls: sum(call.done() for call in calls) >= 22)  # type: ignore[misc]
            time.sleep(1)
            codes = {call.code() for call in calls if not call.cancel()}
            if codes != {grpc.StatusCode.RESOURCE_EXHAUSTED} or blocker.done():
                raise MeasurementError(f"The deployment was not full: calls ended with {codes}.")


def burst_on_one(gateway: Gateway, _: ExitStack) -> None:
    """With a 64 MiB budget, 3 bursts of 24 gRPC calls of 30 MiB, on one connection"""
    _bursts(gateway, 1)


def burst_on_many(gateway: Gateway, _: ExitStack) -> None:
    """With a 64 MiB budget, 3 bursts of 24 gRPC calls of 30 MiB, on 24 connections"""
    _bursts(gateway, 24)


def largest_calls(gateway: Gateway, stack: ExitStack) -> None:
    """4 gRPC calls send 250 MiB each, and never read its echo"""
    request = framed(Note(count=1, data=bytes(250 * MIB)).SerializeToString())
    for _ in range(4):
        client = stack.enter_context(RawGrpc(gateway.grpc_port))
        client.send(stream := client.open("ServerStream", PROBE), request, end=True)
        client.wait_for_answer(stream)


def compressed_checks(gateway: Gateway, stack: ExitStack) -> None:
    """4 health checks inflate to 250 MiB each"""
    request = framed(gzip.compress(bytes(250 * MIB)), compressed=True)
    client = stack.enter_context(RawGrpc(gateway.grpc_port))
    for _ in range(4):
        stream = client.open(f"{_HEALTH}/Check", [("grpc-encoding", "gzip")])
        client.send(stream, request, end=True)


def watchers(gateway: Gateway, stack: ExitStack) -> None:
    """20,000 gRPC calls watch the health service"""
    for _ in range(20):
        client = stack.enter_context(RawGrpc(gateway.grpc_port))
        for _ in range(1000):
            client.send(client.open(f"{_HEALTH}/Watch"), framed(b""), end=True)


def many_calls(gateway: Gateway, stack: ExitStack) -> None:
    """5,000 gRPC calls send 60 KiB of a message, and stay"""
    start = framed(bytes(60 * KIB), declared=MIB)
    for _ in range(50):
        client = stack.enter_context(RawGrpc(gateway.grpc_port))
        for _ in range(100):
            client.send(client.open("Unary", PROBE), start)


def pipelines(gateway: Gateway, stack: ExitStack) -> None:
    """40 connections pipeline 30,000 requests each, and never read"""
    target = Target(gateway.port, "/target")
    requests = target.head("GET", "/flood") * 30_000
    for _ in range(40):
        push(stack.enter_context(target.connect()), requests)


def nested_body(gateway: Gateway, stack: ExitStack) -> None:
    """A model gets 60 MB of empty lists, and has no such model"""
    body = b'{"model": "none", "messages": [%s[]]}' % (b"[]," * 20_000_000)
    head = f"content-length: {len(body)}"
    sock = Target(gateway.port, "/llm").request("POST", "/v1/chat/completions", head)
    read_head(push(stack.enter_context(sock), body, patience=_PATIENCE))


def unfinished_bodies(gateway: Gateway, stack: ExitStack) -> None:
    """12 requests to a model send 60 MiB of a body, and stay"""
    for _ in range(12):
        head = f"content-length: {64 * MIB}"
        sock = Target(gateway.port, "/llm").request("POST", "/v1/completions", head)
        push(stack.enter_context(sock), b" " * MIB, 60, _PATIENCE)


def everything(gateway: Gateway, stack: ExitStack) -> None:
    """The clients that stay, all together"""
    for hoard in (
        *(quiet_websockets, watchers, unread_streams, unread_answers, many_calls),
        *(partial_messages, half_sent_calls, unfinished_bodies, nested_body, largest_calls),
    ):
        hoard(gateway, stack)


_SMALL_BUDGET = {"max_queued_bytes": "64MiB", "max_grpc_message": "32MiB"}
LIMITS = {"burst_on_one": _SMALL_BUDGET, "burst_on_many": _SMALL_BUDGET}  # The rest have defaults.
# With the megabytes that each may add to a worker.
HOARDS = {
    abandoned_messages: 100,
    partial_messages: 400,
    unread_streams: 350,
    quiet_websockets: 20,
    unread_answers: 650,
    half_sent_calls: 500,
    burst_on_one: 268,  # four times the budget
    burst_on_many: 268,
    largest_calls: 1500,
    compressed_checks: 20,
    watchers: 200,
    many_calls: 500,
    pipelines: 300,
    nested_body: 300,
    unfinished_bodies: 400,
    everything: 2000,
}
