"""An ingress with two trivial steps, and an image pipeline, all with Serve's defaults."""

from collections.abc import AsyncIterator
from typing import Any

import numpy as np
from fastapi import FastAPI, Request
from fastapi.responses import PlainTextResponse, StreamingResponse
from ray import serve

ITEMS = [f"item {number}\n" for number in range(200)]

api, images_api = FastAPI(), FastAPI()


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Step:
    async def __call__(self, number: int) -> int:
        return number + 1

    async def echo(self, array: Any) -> Any:
        return array

    async def items(self) -> AsyncIterator[str]:
        for item in ITEMS:
            yield item


@serve.deployment(ray_actor_options={"num_cpus": 0})
@serve.ingress(api)
class Ingress:
    def __init__(self, first: Any, second: Any) -> None:
        self._first, self._second = first, second
        self._arrays: dict[int, Any] = {}

    @api.get("/steps")
    async def steps(self) -> PlainTextResponse:
        return PlainTextResponse(str(await self._second.remote(await self._first.remote(0))))

    @api.get("/items")
    async def items(self) -> StreamingResponse:
        return StreamingResponse(self._first.options(stream=True).items.remote())

    @api.get("/array/{size}")
    async def array(self, size: int) -> PlainTextResponse:
        if size not in self._arrays:
            self._arrays[size] = np.arange(size // 8)
        array = await self._first.echo.remote(self._arrays[size])
        return PlainTextResponse(str(8 * (array[-1] + 1)))


app = Ingress.bind(Step.options(name="First").bind(), Step.options(name="Second").bind())


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Stage:
    """Each method does next to no work, and returns a value of the size that a real one would."""

    async def decode(self, upload: bytes) -> Any:
        pixels = np.frombuffer(upload, np.uint8)[-224 * 224 * 3 :]
        return pixels.astype(np.float32).reshape(224, 224, 3)

    async def embed(self, image: Any) -> Any:
        return image.ravel()[-1000:].copy()

    async def classify(self, features: Any) -> str:
        return f"class {features.argmax()}"


@serve.deployment(ray_actor_options={"num_cpus": 0})
@serve.ingress(images_api)
class Pipeline:
    def __init__(self, decoder: Any, embedder: Any, classifier: Any) -> None:
        self._decoder, self._embedder, self._classifier = decoder, embedder, classifier

    @images_api.post("/classify")
    async def classify(self, request: Request) -> PlainTextResponse:
        image = self._decoder.decode.remote(await request.body())
        features = self._embedder.embed.remote(image)
        return PlainTextResponse(await self._classifier.classify.remote(features))


images = Pipeline.bind(*(Stage.options(name=n).bind() for n in ("Decode", "Embed", "Classify")))
