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

from ray import serve
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route, WebSocketRoute

from tests.apps.echo_pb2 import Note
from tests.apps.probe import deployment


def _is_for_us(headers, name):
    return headers.get(name, "").partition(":")[0] == serve.get_replica_context().app_name


def _write(headers, entry):
    if "x-journal" in headers:
        with open(headers["x-journal"], "a") as journal:
            journal.write(json.dumps(entry) + "\n")


async def _see(pairs, read_body, **facts):
    headers = dict(pairs)
    app = serve.get_replica_context().app_name
    hold = headers["x-hold"].partition(":")[2] if _is_for_us(headers, "x-hold") else None
    if hold:
        _write(headers, {"app": app, "event": "holding"})
        while not os.path.exists(hold):
            await asyncio.sleep(0.02)
    body = await read_body()
    seen = {"app": app, "headers": pairs, "sha256": hashlib.sha256(body).hexdigest(), **facts}
    _write(headers, {**seen, "event": "served"})
    if _is_for_us(headers, "x-fail"):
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


async def _http(request):
    seen = await _see(request.headers.items(), request.body, **_facts(request))
    return JSONResponse(seen, headers={"access-control-allow-origin": "https://own.example"})


async def _websocket(socket):
    await socket.accept()
    async for body in socket.iter_bytes():
        read = partial(asyncio.sleep, 0, body)
        await socket.send_json(await _see(socket.headers.items(), read, **_facts(socket)))
        if _is_for_us(socket.headers, "x-close"):
            await socket.close()
            return


class Witness:
    async def Unary(self, note, grpc_context):
        pairs = list(grpc_context.invocation_metadata())
        seen = await _see(pairs, partial(asyncio.sleep, 0, note.data))
        return Note(text=json.dumps(seen))


def witness(**options):
    """For `Cluster.deploy`."""

    def build():
        methods = ["GET", "POST", "OPTIONS"]
        routes = [
            Route("/{_:path}", _http, methods=methods),
            WebSocketRoute("/{_:path}", _websocket),
        ]
        return deployment(serve.ingress(Starlette(routes=routes))(Witness), **options).bind()

    return build
