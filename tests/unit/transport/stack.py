"""A real listener, data plane, link and agent in one loop, with no cluster behind them."""

import asyncio
import contextlib
import functools
import ssl
from types import SimpleNamespace

import uvicorn
import uvloop

from gateway.base import addresses
from gateway.base.certificates import server_context
from gateway.control.records import ClusterOptions, ReplicaRecord, ServeProxy
from gateway.control.snapshot import Snapshot
from gateway.transport.downstream import engines
from gateway.transport.downstream.asgi import AsgiDownstream
from gateway.transport.downstream.http1.server import HttpServer
from tests.apps import target
from tests.support.misbehaviour import Target
from tests.unit.agent.replica import replica_of, until
from tests.unit.plane import Plane

ENGINES = ["socketify", "uvloop", "tls", "asgi"]


def on_uvloop(test):
    """Runs an async test on a worker's kind of loop, and fails it if a callback raised."""

    async def checked(*arguments, **keywords):
        errors = []
        asyncio.get_running_loop().set_exception_handler(lambda _, error: errors.append(error))
        await asyncio.wait_for(test(*arguments, **keywords), 60)
        assert errors == []

    @functools.wraps(test)
    def run(*arguments, **keywords):
        uvloop.run(checked(*arguments, **keywords))

    return run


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
async def uvicorn_serving(app, sock):
    options = {"interface": "asgi3", "lifespan": "off", "ws": "websockets-sansio"}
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


def use_proxy(plane, port):
    proxy = ServeProxy(("127.0.0.1",), http_port=port)
    plane.change(Snapshot(ClusterOptions(proxy=proxy)).changes_since())


@contextlib.asynccontextmanager
async def stack(engine="uvloop", config=None, via="link", app=target.app, certificate=None):
    """With `via="proxy"`, a second listener stands where Serve's proxy would."""
    config = config or {}
    policy = {"via": "proxy"} if via == "proxy" else {}
    plane = Plane({**config, "apps": {"app": config.get("apps", {}).get("app", {}) | policy}})
    async with contextlib.AsyncExitStack() as cleanup:
        replica = await cleanup.enter_async_context(replica_of(app, 16, instance=target.Model()))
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
