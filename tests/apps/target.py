"""An ASGI application for clients to misbehave at. Each path serves HTTP and WebSockets.

/echo    answers with what it was sent
/deaf    reads nothing; on a WebSocket it says a word now and then
/tokens  sends small pieces, slowly and without end
/flood   sends large pieces, as fast as it may and without end
"""

import asyncio

_PIECES = {"tokens": (b"data: token\n\n", 0.005), "flood": (bytes(256 * 1024), 0)}


async def app(scope, receive, send):
    if scope["type"] == "lifespan":
        for stage in ("startup", "shutdown"):
            await receive()
            await send({"type": f"lifespan.{stage}.complete"})
        return
    serve = _http if scope["type"] == "http" else _websocket
    await serve(scope["path"].rpartition("/")[2], receive, send)


class Model:
    """Its prompt names the path whose pace it keeps. Any other prompt is echoed."""

    async def completions(self, body):
        piece, pause = _PIECES.get(body["prompt"], (b"", 0))
        while True:
            choice = {"index": 0, "text": "x" * len(piece) or body["prompt"]}
            yield {"object": "text_completion", "choices": [choice]}
            if not piece:
                return
            await asyncio.sleep(pause)


async def _http(name, receive, send):
    if name == "deaf":
        await asyncio.Event().wait()
    body, more = bytearray(), True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            return
        body += message["body"]
        more = message["more_body"]
    # ASGI lets an answer omit its headers, but Serve's proxy then fails.
    await send({"type": "http.response.start", "status": 200, "headers": []})
    while name in _PIECES:
        piece, pause = _PIECES[name]
        await send({"type": "http.response.body", "body": piece, "more_body": True})
        await asyncio.sleep(pause)
    await send({"type": "http.response.body", "body": bytes(body)})


async def _websocket(name, receive, send):
    await receive()
    await send({"type": "websocket.accept"})
    while name != "echo":
        piece, pause = _PIECES.get(name, (b"still here", 0.2))
        await send({"type": "websocket.send", "bytes": piece})
        await asyncio.sleep(pause)
    while (message := await receive())["type"] == "websocket.receive":
        await send({**message, "type": "websocket.send"})
