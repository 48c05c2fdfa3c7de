"""An ordinary Serve application: `gateway run examples.quickstart:app`."""

import asyncio
from collections.abc import AsyncIterator

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from ray import serve

api = FastAPI()


@api.get("/")
async def greet(name: str = "world") -> dict[str, str]:
    return {"hello": name}


@api.get("/count")
async def count(to: int = 5) -> StreamingResponse:
    async def events() -> AsyncIterator[str]:
        for number in range(1, to + 1):
            yield f"data: {number}\n\n"
            await asyncio.sleep(0.2)

    return StreamingResponse(events(), media_type="text/event-stream")


@serve.deployment(ray_actor_options={"num_cpus": 0})
@serve.ingress(api)
class Quickstart:
    pass


app = Quickstart.bind()
