"""A worker's real data plane in the test's own event loop, with no cluster behind it.

A test takes as much of it as it needs:

    Plane           the data plane alone, which `ask` and `Plane.open` hand requests to
    stack           with an HTTP listener, a link and an agent, on real sockets
    echo_gateway    the same for gRPC

For a whole `gateway run`, with its control plane, see `tests.unit.stand_in`.
"""

import asyncio
import contextlib
import functools
import hashlib
import ssl
from types import SimpleNamespace

import grpc
import uvicorn
import uvloop

from gateway.base import addresses
from gateway.base.certificates import server_context
from gateway.base.rates import Buckets
from gateway.base.request import HTTP, Request
from gateway.config.settings import Settings
from gateway.control.messages import ConfigUpdate, Reader, TableUpdate, ToWorker, encode
from gateway.control.records import (
    AppRecord,
    ClusterOptions,
    DeploymentRecord,
    GrpcMethod,
    GrpcServices,
    ReplicaRecord,
    ServeProxy,
    Snapshot,
)
from gateway.transport import engines
from gateway.transport.asgi import AsgiDownstream
from gateway.transport.grpc.aio import AioListener
from gateway.transport.grpc.server import GrpcServer
from gateway.transport.server import HttpServer
from gateway.worker.data_plane import DataPlane
from tests.apps import target
from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.support.cluster import free_port
from tests.support.misbehaviour import Target
from tests.unit.agent.replica import ECHO_METHODS, on_a_loop, replica_of, until

ADMITTED = "admitted"
TRICKLE = 0.001  # too slow to refill during a test
ECHO = GrpcServices({path: GrpcMethod(*shape) for path, shape in ECHO_METHODS.items()})
ENGINES = ["socketify", "uvloop", "tls", "asgi"]

on_uvloop = functools.partial(on_a_loop, run=uvloop.run)  # a worker's kind of loop


class Client:
    """A `Downstream` that keeps what it is given, and allows no call after the end."""

    def __init__(self):
        self.status = self.failure = self.stream = self.request = None
        self.headers, self.body = {}, b""
        self.paused = False
        self.ended = asyncio.Event()

    def on_response_head(self, status, headers, data, end_stream):
        assert self.status is None
        self.status, self.headers = status, dict(headers)
        self.on_response_body(data, end_stream)

    def on_response_body(self, data, end_stream):
        assert self.status and not self.ended.is_set()
        self.body += data
        if end_stream:
            self.ended.set()

    def on_failure(self, failure):
        assert not self.ended.is_set()
        self.failure = failure
        self.ended.set()

    def is_writable(self):
        return True

    def pause_reading(self):
        self.paused = True

    def resume_reading(self):
        self.paused = False


class Plane(DataPlane):
    """Each application is at /NAME, and has one deployment, `Model`, with no replica."""

    def __init__(self, config=None, apps=("app",), send=None, **settings):
        self.reports = []
        super().__init__(Settings(**settings), Buckets(), send or self.reports.append)
        config = config or {}
        places = {key["name"]: n for n, key in enumerate(config.get("keys", ()))}
        table = Snapshot(
            ClusterOptions(),
            deployments={(app, "Model"): DeploymentRecord() for app in apps},
            apps={app: AppRecord(f"/{app}", "Model") for app in apps},
        )
        self.tell(ConfigUpdate(config, places))
        self.change(table.changes_since())
        self.pool = self.table.pool(apps[0], "Model")

    def tell(self, message):
        Reader(ToWorker, self.on_message)(encode(message))

    def change(self, changes):
        self.tell(TableUpdate(changes, True, ["secret"], False, False, True))

    def open(
        self, path="/app", method="GET", headers=(), protocol=HTTP, client=None, address="127.0.0.1"
    ):
        client = client or Client()
        client.request = Request(
            protocol, method, path.encode(), b"", list(headers), "1.1", "http", (address, 1), None
        )
        client.stream = self.handle(client.request, client)
        return client


def key(name, **options):
    """Its secret is its name."""
    return {"name": name, "sha256": hashlib.sha256(name.encode()).hexdigest(), **options}


def ask(plane, headers=None, path="/app", address="127.0.0.1", method="GET", protocol=HTTP):
    """For a `Plane` with no replica, where a request that is admitted waits in the queue."""
    pairs = [(name.encode(), value.encode()) for name, value in (headers or {}).items()]
    return plane.open(path, method, pairs, protocol, address=address)


def verdict(*arguments, **options):
    """Of the guards that can tell at once."""
    client = ask(*arguments, **options)
    client.stream.on_client_gone()
    return client.status or ADMITTED


async def decided(client):
    while not client.status and client.stream.upstream is None:
        await asyncio.sleep(0.005)
    return client.status or ADMITTED


@contextlib.asynccontextmanager
async def listening(plane, engine, certificate=None):
    """Yields a `Target`, and the set of open connections."""
    sock = addresses.listen("127.0.0.1", 0, "--port")
    port, client_tls = sock.getsockname()[1], None
    if engine == "asgi":

        async def app(scope, receive, send):
            await AsgiDownstream(plane.buffers, scope, receive, send).run(plane.handle)

        async with uvicorn_serving(app, sock):
            yield Target(port), ()
        return
    chosen, _ = engines.create("uvloop" if engine == "tls" else engine, engine == "tls")
    recorder = plane.recorder
    server = HttpServer(
        sock, chosen, plane.handle, plane.buffers, recorder.refused, recorder.open_requests
    )
    server.keep_alive = plane.config.limits.keep_alive or server.keep_alive
    if engine == "tls":
        server.use_tls(server_context(*certificate, None))
        client_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        client_tls.check_hostname, client_tls.verify_mode = False, ssl.CERT_NONE
    server.start()
    try:
        yield Target(port, tls=client_tls), server.connections
    finally:
        await server.stop(0)


@contextlib.asynccontextmanager
async def uvicorn_serving(app, sock, **options):
    options |= {"interface": "asgi3", "lifespan": "off", "ws": "websockets-sansio"}
    config = uvicorn.Config(app, log_config=None, **options)
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup([sock])
    try:
        yield
    finally:
        server.servers[0].close()
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await until(lambda: not server.server_state.tasks)


def add_replica(plane, replica, app="app"):
    record = ReplicaRecord((app, "Model"), "127.0.0.1", replica.agent.port, replica.slots.capacity)
    plane.change(Snapshot(None, replicas={replica.name: record}).changes_since())


def use_proxy(plane, port, tls_files=None):
    proxy = ServeProxy(("127.0.0.1",), http_port=port)
    plane.change(Snapshot(ClusterOptions(proxy=proxy, tls_files=tls_files)).changes_since())


@contextlib.asynccontextmanager
async def stack(
    engine="uvloop", config=None, via="link", app=target.app, certificate=None, slots=16
):
    """With `via="proxy"`, a second listener stands where Serve's proxy would."""
    config = config or {}
    policy = {"via": "proxy"} if via == "proxy" else {}
    plane = Plane({**config, "apps": {"app": config.get("apps", {}).get("app", {}) | policy}})
    async with contextlib.AsyncExitStack() as cleanup:
        replica = await cleanup.enter_async_context(replica_of(app, slots, instance=target.Model()))
        cleanup.push_async_callback(plane.close)
        if via == "proxy":
            add_replica(proxy := Plane(), replica)
            cleanup.push_async_callback(proxy.close)
            behind, _ = await cleanup.enter_async_context(listening(proxy, "uvloop"))
            use_proxy(plane, behind.port)
        else:
            add_replica(plane, replica)
        front, connections = await cleanup.enter_async_context(
            listening(plane, engine, certificate)
        )
        yield SimpleNamespace(plane=plane, replica=replica, target=front, connections=connections)


def held(served):
    """Whatever the gateway and the replica have not let go of."""
    plane = served.plane
    counts = {
        "slots": served.replica.slots.load,
        "slots in the pool": sum(link.replica.inflight for link in plane.links.by_replica.values()),
        "requests": plane.recorder.open_requests(),
        "request bytes": plane.buffers.request_bytes,
        "response bytes": plane.buffers.response_bytes,
        "connections": len(served.connections),
    }
    return {name: count for name, count in counts.items() if count}


async def all_is_released(served, seconds=20):
    with contextlib.suppress(AssertionError):
        await until(lambda: not held(served), seconds)
    assert held(served) == {}


class Echo:
    async def Unary(self, note):
        if note.text == "wait":
            await asyncio.Event().wait()
        return Note(data=bytes(note.count)) if note.count else note

    async def ServerStream(self, note):
        for _ in range(note.count):
            yield Note(data=note.data)

    async def ClientStream(self, notes):
        return Note(count=sum([1 async for _ in notes]))

    async def Bidi(self, notes):
        async for note in notes:
            yield note


async def _make_aio_listener(find, options):
    return AioListener(find, options)


@contextlib.asynccontextmanager
async def grpc_listening(plane, listener="core", services=ECHO):
    """A `GrpcServer` for the plane. Its port is `clients.port`."""
    grpc_server = GrpcServer(plane.handle, plane.directory, plane.buffers)
    grpc_server.set_services(services, True)
    if listener == "aio":
        grpc_server._make_listener = _make_aio_listener
    await grpc_server.start(f"127.0.0.1:{free_port()}")
    try:
        yield grpc_server
    finally:
        await grpc_server.stop(0)


@contextlib.asynccontextmanager
async def echo_gateway(listener="core", slots=100, services=ECHO, **limits):
    plane = Plane({"limits": limits})
    async with (
        replica_of(None, slots, instance=Echo()) as replica,
        grpc_listening(plane, listener, services) as ours,
    ):
        add_replica(plane, replica)
        port, clients, buffers = ours.clients.port, ours.clients, plane.buffers

        def is_idle():
            held = buffers.request_bytes + buffers.response_bytes
            return not (held or replica.slots.load or clients.relayed or clients.builtin)

        options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) as channel:
            yield SimpleNamespace(
                port=port,
                server=ours,
                clients=clients,
                buffers=buffers,
                slots=replica.slots,
                channel=channel,
                stub=EchoStub(channel),
                is_idle=is_idle,
            )
    await plane.close()
