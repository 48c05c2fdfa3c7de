"""One way to call `tests.apps.witness` over HTTP, a WebSocket or gRPC, with real clients."""

import asyncio
import contextlib
import hashlib
import http.client
import json
from typing import NamedTuple

import grpc
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub

PROTOCOLS = ["http", "websocket", "grpc"]
ROUTES = {"outer": "/outer", "inner": "/outer/inner", "narrow": "/"}
_STATUSES = {
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "DEADLINE_EXCEEDED": 408,
    "RESOURCE_EXHAUSTED": 429,
}
_TIMEOUT = 60


def secret(name):
    return f"sk-{name}-8d1f0c"


def key(name, **options):
    """For the configuration's `keys`. Its secret follows from its name."""
    return {"name": name, "sha256": hashlib.sha256(secret(name).encode()).hexdigest(), **options}


def bearer(name):
    return {"authorization": f"Bearer {secret(name)}"}


class Answer(NamedTuple):
    status: int  # 200 for any success; for gRPC, the status that matches the code
    seen: dict | None  # what the application saw
    headers: dict  # the response's, or its trailers

    def received(self, name):
        """The values of one request header, as the application saw them."""
        return [value for header, value in self.seen["headers"] if header == name]


class Caller:
    """A connection that opens on first use. With `authority`, it uses TLS."""

    def __init__(self, gateway, protocol, authority=None, identity=None):
        self._gateway = gateway
        self._send = getattr(self, f"_{protocol}")
        self._context = authority and authority.client_context(identity)
        self._credentials = authority and authority.channel_credentials(identity)
        self._connection = self._loop = None
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def call(self, app, headers=None, body=b"hello", path=None):
        """`path`, sent exactly as given, replaces the application's own. gRPC has none."""
        path = path or ROUTES.get(app, f"/{app}").rstrip("/") + "/page"
        return self._send(app, path, headers or {}, body)

    def _http(self, _app, path, headers, body):
        if self._connection is None:
            address = (self._gateway.host, self._gateway.port)
            connection = (
                http.client.HTTPSConnection(*address, timeout=_TIMEOUT, context=self._context)
                if self._context
                else http.client.HTTPConnection(*address, timeout=_TIMEOUT)
            )
            self._connection = self._stack.enter_context(contextlib.closing(connection))
            connection.connect()
            connection.auto_open = False  # A connection that was dropped must show.
        self._connection.request("POST", path, body, headers)
        response = self._connection.getresponse()
        text = response.read()
        seen = json.loads(text) if response.status == 200 else None
        return Answer(response.status, seen, {k.lower(): v for k, v in response.getheaders()})

    def _websocket(self, _app, path, headers, body):
        # The library's threaded client reads and writes one TLS socket from two threads, and
        # loses about one handshake in a hundred on a busy machine.
        if self._loop is None:
            self._loop = self._stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
        return self._loop.run_until_complete(self._converse(path, headers, body))

    async def _converse(self, path, headers, body):
        if self._connection is None:
            scheme = "wss" if self._context else "ws"
            try:
                socket = self._connection = await connect(
                    f"{scheme}://{self._gateway.host}:{self._gateway.port}{path}",
                    ssl=self._context,
                    additional_headers=headers,
                    open_timeout=_TIMEOUT,
                    ping_interval=None,
                    proxy=None,
                )
            except InvalidStatus as refusal:
                return Answer(refusal.response.status_code, None, dict(refusal.response.headers))
            self._stack.callback(lambda: self._loop.run_until_complete(socket.close()))
        await self._connection.send(body)
        reply = await asyncio.wait_for(self._connection.recv(), _TIMEOUT)
        return Answer(200, json.loads(reply), {})

    def _grpc(self, app, _path, headers, body):
        if self._connection is None:
            # Otherwise channels to one address share a connection.
            address, options = self._gateway.grpc, [("grpc.use_local_subchannel_pool", 1)]
            self._connection = self._stack.enter_context(
                grpc.secure_channel(address, self._credentials, options)
                if self._credentials
                else grpc.insecure_channel(address, options)
            )
        metadata = [("application", app), *headers.items()]
        try:
            note = EchoStub(self._connection).Unary(Note(data=body), _TIMEOUT, metadata)
        except grpc.RpcError as error:
            if error.code().name not in _STATUSES:
                raise
            return Answer(_STATUSES[error.code().name], None, dict(error.trailing_metadata()))
        return Answer(200, json.loads(note.text), {})


def call(gateway, protocol, app, headers=None, **options):
    """One request, on a connection of its own."""
    with Caller(gateway, protocol) as caller:
        return caller.call(app, headers, **options)


class Journal:
    """What witnesses have written down, and a gate that holds them."""

    def __init__(self, folder):
        self._file, self._gate = folder / "journal", folder / "gate"
        self._file.touch()
        self.headers = {"x-journal": str(self._file)}

    def holding_in(self, app):
        return {**self.headers, "x-hold": f"{app}:{self._gate}"}

    def release(self):
        self._gate.touch()

    def entries(self, app, event="served"):
        entries = map(json.loads, self._file.read_text().split("\n")[:-1])
        return [entry for entry in entries if (entry["app"], entry["event"]) == (app, event)]
