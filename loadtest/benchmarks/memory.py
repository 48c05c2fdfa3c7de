"""Measures the memory of a worker and a replica under strain, and the CPU of an idle gateway."""

import gzip
import http.client
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import click
import grpc
import psutil

from loadtest.harness import apps, clients, handlers, mix, report, usage
from loadtest.harness.clients import Address, Http, MeasurementError
from loadtest.harness.contenders import Arena
from loadtest.harness.mix import PROBE
from loadtest.harness.report import Figure
from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.apps.probe import probe
from tests.support.gateways import Bridge, Gateway
from tests.support.grpc_misbehaviour import RawGrpc, framed, half_send
from tests.support.misbehaviour import BINARY, KIB, MIB, Target, frame, push, read_head
from tests.support.process import eventually

# Clients that try to fill a worker's memory. Each leaves its connections open on the stack.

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
    for crowd in (
        *(quiet_websockets, watchers, unread_streams, unread_answers, many_calls),
        *(partial_messages, half_sent_calls, unfinished_bodies, nested_body, largest_calls),
    ):
        crowd(gateway, stack)


_SMALL_BUDGET = {"max_queued_bytes": "64MiB", "max_grpc_message": "32MiB"}
LIMITS = {"burst_on_one": _SMALL_BUDGET, "burst_on_many": _SMALL_BUDGET}  # The rest have defaults.
# With the megabytes that each may add to a worker.
CROWDS = {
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


MB, GB = 10**6, 10**9
_IDLE_SECONDS, _STALL_SECONDS = 15, 5
# What counts as flat. A leak of 25 bytes a request, or 1 KB a stream, would exceed it.
_FLAT_MB = 5
_CROWDED_APPS = {app: mix.BUILDERS[app] for app in ("target", "probe", "llm")}
_CROWDED_APPS["full"] = probe(max_ongoing_requests=1)


class Subject:
    """A new gateway that has served one request, and the replica behind it."""

    def __init__(self, gateway: Gateway, bridge: Bridge, replica: psutil.Process) -> None:
        self.gateway, self.bridge = gateway, bridge
        self.processes = {"worker": gateway.workers()[0], "replica": replica}
        self.ask_once().close()

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(self.gateway.host, self.gateway.port, timeout=60)

    def ask_once(self) -> http.client.HTTPConnection:
        connection = self.connect()
        connection.request("GET", "/plain/noop")
        _expect(connection.getresponse().read(), b"ok")
        return connection

    def megabytes(self) -> dict[str, float]:
        return {name: process.memory_info().rss / MB for name, process in self.processes.items()}

    def growth(self, what: str, work: Callable[[], object], under: float) -> list[Figure]:
        """The most that each process holds during `work`, beyond what it held before."""
        before = self.megabytes()
        peak, done = dict(before), threading.Event()
        with ThreadPoolExecutor(1) as threads:
            job = threads.submit(work)
            job.add_done_callback(lambda _: done.set())
            while not done.wait(0.02):
                peak = {name: max(peak[name], now) for name, now in self.megabytes().items()}
            job.result()
        return [
            Figure(f"{what}: {name}", peak[name] - before[name], "MB more", under) for name in peak
        ]


def _expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise MeasurementError(f"Expected {wanted!r}, but got {got!r}.")


def idle(subject: Subject) -> Iterator[Figure]:
    time.sleep(2)
    parts = {"gateway": usage.tree(subject.gateway.pid), "bridge": usage.tree(subject.bridge.pid)}
    meters = {name: usage.CpuMeter(processes) for name, processes in parts.items()}
    time.sleep(_IDLE_SECONDS)
    percent = {name: 100 * sum(meter.cores().values()) for name, meter in meters.items()}
    held = {name: sum(p.memory_info().rss for p in parts[name]) / MB for name in parts}
    yield Figure("Idle worker", subject.megabytes()["worker"], "MB", 100)
    yield Figure("Idle gateway (supervisor and worker)", held["gateway"], "MB")
    yield Figure("Idle gateway (supervisor and worker)", percent["gateway"], "% of a core", 1)
    yield Figure("Idle bridge", held["bridge"], "MB")
    yield Figure("Idle bridge", percent["bridge"], "% of a core")


def connections(subject: Subject) -> Iterator[Figure]:
    before = subject.megabytes()["worker"]
    with ExitStack() as stack, ThreadPoolExecutor(16) as threads:
        for connection in threads.map(lambda _: subject.ask_once(), range(10_000)):
            stack.callback(connection.close)
        grown = subject.megabytes()["worker"] - before
        if subject.processes["worker"].num_fds() < 10_000:
            raise MeasurementError("The worker did not keep all the connections open.")
    yield Figure("10,000 idle connections: worker", grown, "MB more", 100)


def upload(subject: Subject) -> list[Figure]:
    def send() -> None:
        pieces = (b"x" * MB for _ in range(GB // MB))
        with closing(subject.connect()) as connection:
            connection.request("POST", "/plain/slow-upload", pieces, {"content-length": str(GB)})
            _expect(connection.getresponse().read(), b"%d" % GB)

    return subject.growth("1 GB upload to a slow handler", send, 32)


def download(subject: Subject) -> list[Figure]:
    def stall_then_read() -> None:
        with closing(subject.connect()) as connection:
            connection.request("GET", "/plain/download")
            response = connection.getresponse()
            time.sleep(_STALL_SECONDS)
            _expect(sum(map(len, iter(lambda: response.read(MB), b""))), handlers.DOWNLOAD_BYTES)

    return subject.growth("1 GB stream to a stalled reader", stall_then_read, 32)


def requests(subject: Subject) -> list[Figure]:
    def send(count: int) -> None:
        address = Address({"plain": f"{subject.gateway.url}/plain"})
        while count > 0:
            sample = Http("plain", "/noop", 64, b"ok").run(address, 3)
            _expect(sample.failed, 0)
            count -= sample.answers

    send(20_000)
    return subject.growth("200,000 requests", lambda: send(200_000), _FLAT_MB)


def aborts(subject: Subject) -> list[Figure]:
    def abort_one(_: int) -> None:
        with socket.create_connection((subject.gateway.host, subject.gateway.port), 60) as sock:
            sock.sendall(b"GET /plain/tokens HTTP/1.1\r\nhost: loadtest\r\n\r\n")
            seen = b""
            while b"data:" not in seen and (piece := sock.recv(4096)):
                seen += piece
            _expect(seen[:12], b"HTTP/1.1 200")

    def abort(count: int) -> None:
        with ThreadPoolExecutor(32) as threads:
            list(threads.map(abort_one, range(count)))

    abort(1000)
    return subject.growth("5,000 aborted streams", lambda: abort(5000), _FLAT_MB)


def _growth_under(crowd: Callable[[Gateway, ExitStack], None], subject: Subject) -> list[Figure]:
    def hold_and_serve() -> None:
        with ExitStack() as stack:
            crowd(subject.gateway, stack)
            time.sleep(_STALL_SECONDS)
            subject.ask_once().close()

    del subject.processes["replica"]  # Other applications' replicas serve these.
    return subject.growth(str(crowd.__doc__), hold_and_serve, CROWDS[crowd])


_PLAIN = {case.__name__: case for case in (idle, connections, upload, download, requests, aborts)}
_CASES = _PLAIN | {crowd.__name__: partial(_growth_under, crowd) for crowd in CROWDS}


@click.command(help=__doc__)
@click.option("--engine", default="auto")
@click.option(
    "--case", "cases", type=click.Choice(list(_CASES)), multiple=True, default=list(_CASES)
)
def main(engine: str, cases: tuple[str, ...]) -> None:
    clients.require("wrk")
    usage.allow_many_connections()
    figures: list[Figure] = []
    with ExitStack() as stack:
        arena = Arena(stack, {"plain": apps.plain}, stock_proxy=False)
        replica = psutil.Process(arena.cluster.replicas("plain")[0]["pid"])
        config = None
        for name in sorted(cases, key=lambda name: name not in _PLAIN):
            if name not in _PLAIN:
                if config is None:
                    arena.cluster.deploy(**_CROWDED_APPS)
                # No stall ends early, or a slow machine would measure less than a fast one.
                limits = {"stall_timeout": "10m", **LIMITS.get(name, {})}
                config = {"models": mix.MODELS, "limits": limits}
            # A new worker each time, or memory that one case freed would hide what the next takes.
            home, bridges = arena.cluster.home, [arena.bridge]
            with Gateway(home, "--engine", engine, bridges=bridges, config=config) as gateway:
                gateway.wait_until_ready().wait_for_apps(_CROWDED_APPS if config else ())
                subject = Subject(gateway, arena.bridge, replica)
                figures += [figure.shown() for figure in _CASES[name](subject)]
    report.publish_figures(f"memory-{engine}", figures, f"Engine: {engine}.")
