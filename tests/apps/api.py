"""A FastAPI ingress with a second deployment behind it."""

import asyncio
from collections import Counter

from fastapi import BackgroundTasks, FastAPI, HTTPException, Request, WebSocket
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel
from ray import serve
from starlette.websockets import WebSocketDisconnect

from tests.apps.probe import Probe, deployment

api = FastAPI()


class Item(BaseModel):
    name: str
    price: float


class Child:
    def __init__(self):
        self.counts = Counter()

    async def work(self, seconds):
        self.counts["running"] += 1
        self.counts["started"] += 1
        try:
            await asyncio.sleep(seconds)
            self.counts["finished"] += 1
        finally:
            self.counts["running"] -= 1
        return serve.context._get_serve_request_context().request_id

    def get_counts(self):
        return self.counts


@serve.ingress(api)
class Api:
    def __init__(self, child):
        self.child = child
        self.counts = Counter()
        self.closes = {}
        self.background_may_end = asyncio.Event()

    @api.get("/counts")
    async def get_counts(self):
        child = await self.child.get_counts.remote()
        return {**self.counts, "child": child, "closes": self.closes}

    @api.get("/items/{number}")
    def read_item(self, number: int, q: str = ""):
        return {"number": number, "q": q}

    @api.post("/items/", status_code=201)
    async def add_item(self, item: Item):
        return item

    @api.get("/teapot")
    async def teapot(self):
        raise HTTPException(418, "short and stout", {"x-why": "tea"})

    @api.get("/fail")
    async def fail(self):
        raise ValueError("asked to fail")

    @api.get("/where")
    async def where(self, request: Request):
        return {"url": request.url.path, "item": request.url_for("read_item", number=1).path}

    @api.get("/cookies")
    async def cookies(self):
        response = JSONResponse({})
        response.set_cookie("a", "1")
        response.set_cookie("b", "2")
        return response

    @api.get("/lines")
    def lines(self):
        return StreamingResponse(f"{number}\n" for number in range(3))

    @api.get("/child")
    async def call_child(self, seconds: float = 0):
        return await self.child.work.remote(seconds)

    @api.get("/background")
    async def background(self, tasks: BackgroundTasks, end: bool = False):
        async def task():
            await self.background_may_end.wait()
            self.counts["background finished"] += 1

        if end:
            self.background_may_end.set()
        else:
            tasks.add_task(task)

    @api.post("/batch")
    async def batch(self, request: Request):
        self.counts["batch entered"] += 1
        return await self.read_bodies(request)

    @serve.batch(max_batch_size=3, batch_wait_timeout_s=60)
    async def read_bodies(self, requests):
        self.counts["batch started"] += 1
        await asyncio.sleep(1)
        return [{"body": (await r.body()).decode(), "batch": len(requests)} for r in requests]

    @api.websocket("/ws")
    async def socket(self, socket: WebSocket, tag: str = "", refuse: str = ""):
        if refuse == "plain":
            return await socket.close()
        if refuse == "fail":
            raise ValueError("asked to fail")
        offered = socket.scope["subprotocols"]
        await socket.accept(offered[-1] if offered else None, [(b"x-greeting", b"hello")])
        try:
            while True:
                message = await socket.receive()
                if message["type"] == "websocket.disconnect":
                    raise WebSocketDisconnect(message["code"], message.get("reason"))
                if message.get("bytes") is not None:
                    await socket.send_bytes(message["bytes"])
                elif await self._obey(socket, tag, *message["text"].split(" ", 2)):
                    return
        except WebSocketDisconnect as left:
            self.closes[tag] = [left.code, left.reason]
            self.counts[f"{tag} left"] += 1

    async def _obey(self, socket, tag, command, *arguments):
        if command == "close":
            await socket.close(int(arguments[0]), arguments[1])
            return True
        if command == "fail":
            raise ValueError("asked to fail")
        if command == "deaf":
            await asyncio.sleep(float(arguments[0]))
        elif command == "flood":
            for _ in range(int(arguments[0])):
                await socket.send_bytes(bytes(int(arguments[1])))
                self.counts[f"{tag} sent"] += 1
                await asyncio.sleep(0.002)
        else:
            await socket.send_text(" ".join([command, *arguments]))
        return False


def build():
    return deployment(Api).bind(deployment(Child).bind())


class Models(Probe):
    """Multiplexed. Every answer says how often its replica has loaded the model."""

    @serve.multiplexed(max_num_models_per_replica=8)
    async def load(self, model):
        self.counts[f"{model} loaded"] += 1
        return object()

    async def describe(self, request):
        return await self._use_model()

    async def do_replica(self, _request):
        return self.identity()["replica"]

    async def Unary(self, note):
        note.text = JSONResponse(await self._use_model()).body
        return note

    async def _use_model(self):
        model = serve.get_multiplexed_model_id()
        await self.load(model)
        return {**self.identity(), "model": model, "loads": self.counts[f"{model} loaded"]}
