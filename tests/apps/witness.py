"""A deployment that treats HTTP, WebSocket and gRPC requests alike, and says what it saw.

Headers steer it, and files carry the signals, so that steering needs no slot and no key:

    x-journal: FILE     append what was seen to FILE, as a line of JSON
    x-hold: APP:FILE    in APP, wait until FILE exists
    x-fail: APP         in APP, raise
    x-close: APP        in APP, close a WebSocket after the first answer
"""

import asyncio
import hashlib
import json
import os
from functools import partial

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route, WebSocketRoute

from tests.apps.echo_pb2 import Note


def _is_for(app, headers, name):
    return headers.get(name, "").partition(":")[0] == app


def _write(headers, entry):
    if "x-journal" in headers:
        with open(headers["x-journal"], "a") as journal:
            journal.write(json.dumps(entry) + "\n")


async def _see(app, pairs, read_body, **facts):
    headers = dict(pairs)
    hold = headers["x-hold"].partition(":")[2] if _is_for(app, headers, "x-hold") else None
    if hold:
        _write(headers, {"app": app, "event": "holding"})
        while not os.path.exists(hold):
            await asyncio.sleep(0.02)
    body = await read_body()
    seen = {"app": app, "headers": pairs, "sha256": hashlib.sha256(body).hexdigest(), **facts}
    _write(headers, {**seen, "event": "served"})
    if _is_for(app, headers, "x-fail"):
        raise ValueError("asked to fail")
    return seen


def _facts(connection):
    scope = connection.scope
    return {
        **{name: scope[name] for name in ("path", "root_path", "scheme")},
        "raw_path": scope["raw_path"].decode(),
        "query": scope["query_string"].decode(),
        "client": scope["client"][0],
    }


async def _http(app, request):
    seen = await _see(app, request.headers.items(), request.body, **_facts(request))
    return JSONResponse(seen, headers={"access-control-allow-origin": "https://own.example"})


async def _websocket(app, socket):
    await socket.accept()
    async for body in socket.iter_bytes():
        read = partial(asyncio.sleep, 0, body)
        await socket.send_json(await _see(app, socket.headers.items(), read, **_facts(socket)))
        if _is_for(app, socket.headers, "x-close"):
            await socket.close()
            return


def asgi_app(app):
    methods = ["GET", "POST", "OPTIONS"]
    routes = [
        Route("/{_:path}", partial(_http, app), methods=methods),
        WebSocketRoute("/{_:path}", partial(_websocket, app)),
    ]
    return Starlette(routes=routes)


class Witness:
    def __init__(self, app):
        self._name = app

    async def Unary(self, note, grpc_context):
        pairs = list(grpc_context.invocation_metadata())
        seen = await _see(self._name, pairs, partial(asyncio.sleep, 0, note.data))
        return Note(text=json.dumps(seen))


def witness(app, **options):
    """For `Cluster.deploy`, as the application named `app`."""

    def build():
        # Imported here, because the tests that need no Ray use this module too.
        from ray import serve

        from tests.apps.probe import deployment

        return deployment(serve.ingress(asgi_app(app))(Witness), **options).bind(app)

    return build
