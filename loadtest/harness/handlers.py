"""What the benchmarks serve. Free of Ray, so that bare uvicorn runs the very same code."""

import asyncio
import time
from collections.abc import AsyncIterator

from fastapi import FastAPI
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

EVENTS = [f'data: {{"token": {number}}}\n\n' for number in range(200)]
TOKENS = EVENTS[:25]
TOKEN_SECONDS = 0.02
WORK_SECONDS = 0.02
DOWNLOAD_BYTES = 10**9


async def _events() -> AsyncIterator[str]:
    for event in EVENTS:
        yield event


async def _tokens() -> AsyncIterator[str]:
    for token in TOKENS:
        await asyncio.sleep(TOKEN_SECONDS)
        yield token


async def _download() -> AsyncIterator[bytes]:
    for _ in range(DOWNLOAD_BYTES // 100_000):
        # Not zeros, which the kernel need not keep in memory.
        yield b"x" * 100_000


async def _read_slowly(request: Request) -> int:
    await asyncio.sleep(3)
    size = 0
    async for piece in request.stream():
        size += len(piece)
        await asyncio.sleep(len(piece) / 100e6)
    return size


def _compute() -> None:
    # By the thread's CPU clock, so time spent waiting for a core does not count as work.
    done = time.thread_time() + WORK_SECONDS
    while time.thread_time() < done:
        sum(range(2000))


async def handle(request: Request) -> Response:
    match request.scope["path"].rpartition("/")[2]:
        case "noop":
            pass
        case "events":
            return StreamingResponse(_events(), media_type="text/event-stream")
        case "tokens":
            return StreamingResponse(_tokens(), media_type="text/event-stream")
        case "upload":
            return PlainTextResponse(str(len(await request.body())))
        case "slow-upload":
            return PlainTextResponse(str(await _read_slowly(request)))
        case "download":
            return StreamingResponse(_download())
        case "block":
            time.sleep(WORK_SECONDS)
        case _:
            return PlainTextResponse("no such handler", 404)
    return PlainTextResponse("ok")


async def plain(scope: Scope, receive: Receive, send: Send) -> None:
    """`handle` as an ASGI application."""
    response = await handle(Request(scope, receive))
    await response(scope, receive, send)


class Order(BaseModel):
    item: str
    count: int
    price: float


class Invoice(BaseModel):
    item: str
    total: float


api = FastAPI()


@api.post("/invoice")
async def invoice(order: Order) -> Invoice:
    return Invoice(item=order.item, total=order.count * order.price)


@api.get("/compute", response_class=PlainTextResponse)
async def compute() -> str:
    _compute()
    return "ok"
