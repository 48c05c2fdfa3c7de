"""What a real `gateway run` needs of a cluster, with no Ray: a bridge, replicas and Serve's proxy.

The agents are real. The bridge only publishes a fixed table, and the proxy only routes.
"""

import asyncio
import contextlib
import socket
import threading
from typing import NamedTuple

import grpc
import uvloop

from gateway.base.certificates import new_identity
from gateway.control.messages import FullTable, Heartbeat, Hello, encode
from gateway.control.records import (
    AppRecord,
    ClusterOptions,
    DeploymentRecord,
    ReplicaRecord,
    ServeProxy,
    Snapshot,
)
from gateway.wire.channel import MAX_CONTROL_BLOCK
from gateway.wire.handshake import Listener, bridge_key
from tests.apps.echo_pb2 import Note
from tests.support.gateways import TOKEN
from tests.unit.agent.replica import replica_of
from tests.unit.rig import ECHO, uvicorn_serving


class App(NamedTuple):
    """An application with one replica."""

    name: str
    route: str
    asgi: object
    instance: object = None  # takes its gRPC calls
    slots: int = 1000


class StandInCluster:
    """Runs on a thread of its own. Give it to `Gateway` as a bridge."""

    def __init__(self, apps, encrypt=False, session=""):
        self.contact_age = 0  # what the bridge says of its controller
        self._session = session
        self._apps, self._identity = apps, new_identity() if encrypt else None
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._cleanup = contextlib.AsyncExitStack()
        self._gateways = set()

    def __enter__(self):
        self._thread.start()
        self._run(self._start())
        return self

    def __exit__(self, *_):
        if self._loop.is_closed():
            return
        self._run(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def stop_bridge(self):
        self._loop.call_soon_threadsafe(self._listener.close)
        self.drop_gateways()

    def drop_gateways(self):
        """As when the bridge restarts."""
        for channel in list(self._gateways):
            self._loop.call_soon_threadsafe(channel.abort)

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    async def _start(self):
        encrypt, proxy = self._identity is not None, await self._start_proxy()
        self._table = Snapshot(
            ClusterOptions(self._session, encrypt=encrypt, proxy=proxy, grpc=ECHO)
        )
        for app in self._apps:
            options = {"instance": app.instance, "name": app.name, "identity": self._identity}
            replica = await self._cleanup.enter_async_context(
                replica_of(app.asgi, app.slots, **options)
            )
            replica.renew(TOKEN, lease=86400)
            deployment, port = (app.name, "Model"), replica.agent.port
            self._table.deployments[deployment] = DeploymentRecord()
            self._table.replicas[app.name] = ReplicaRecord(deployment, "127.0.0.1", port, app.slots)
            self._table.apps[app.name] = AppRecord(app.route, "Model")
        sock, keys = socket.create_server(("127.0.0.1", 0)), [bridge_key(TOKEN)]
        self.address = f"127.0.0.1:{sock.getsockname()[1]}"
        listener = Listener(sock, lambda: keys, self._accept, MAX_CONTROL_BLOCK, self._identity)
        self._listener = listener
        self._cleanup.callback(listener.close)
        self._beating = asyncio.create_task(self._send_heartbeats())

    async def _stop(self):
        await self._cleanup.aclose()
        for channel in list(self._gateways):
            channel.abort()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def _accept(self, channel):
        self._gateways.add(channel)
        channel.start(lambda _: None, lambda: self._gateways.discard(channel))
        channel.send(encode(Hello(None)))
        channel.send(encode(FullTable(self._table.changes_since(), 0)))

    async def _send_heartbeats(self):
        while True:
            await asyncio.sleep(0.5)
            for channel in list(self._gateways):
                channel.send(encode(Heartbeat(self.contact_age, {})))

    async def _start_proxy(self):
        """Like Serve's, it is uvicorn and `grpc.aio`. Its requests take no slot."""
        sock = socket.create_server(("127.0.0.1", 0))
        await self._cleanup.enter_async_context(uvicorn_serving(self._proxy_http, sock))
        unary = grpc.unary_unary_rpc_method_handler(
            self._proxy_grpc, Note.FromString, Note.SerializeToString
        )
        echo = grpc.method_handlers_generic_handler("gatewaytest.Echo", {"Unary": unary})
        server = grpc.aio.server(handlers=[echo])
        grpc_port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        self._cleanup.push_async_callback(server.stop, None)
        return ServeProxy(("127.0.0.1",), http_port=sock.getsockname()[1], grpc_port=grpc_port)

    async def _proxy_http(self, scope, receive, send):
        by_prefix = {app.route.rstrip("/"): app for app in self._apps}
        prefix = max((p for p in by_prefix if f"{scope['path']}/".startswith(f"{p}/")), key=len)
        await by_prefix[prefix].asgi({**scope, "root_path": prefix}, receive, send)

    async def _proxy_grpc(self, note, context):
        name = dict(context.invocation_metadata())["application"]
        (app,) = (app for app in self._apps if app.name == name)
        return await app.instance.Unary(note, context)
