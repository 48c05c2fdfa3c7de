"""An ingress that calls another deployment from a batch, and names its own route."""

import asyncio
from collections import Counter

from fastapi import FastAPI
from ray import serve

from tests.apps.probe import deployment


class Child:
    def __init__(self):
        self.counts, self.gate = Counter(), asyncio.Event()

    async def double(self, numbers):
        self.counts["started"] += 1
        await self.gate.wait()
        return [2 * number for number in numbers]

    async def open(self):
        self.gate.set()

    async def started(self):
        return self.counts["started"]


def build():
    api = FastAPI()

    @serve.ingress(api)
    class Parent:
        def __init__(self, child):
            self.child, self.counts = child, Counter()

        @serve.batch(max_batch_size=2, batch_wait_timeout_s=600)
        async def together(self, numbers):
            return await self.child.double.remote(numbers)

        @api.get("/double/{number}")
        async def double(self, number: int):
            self.counts["arrived"] += 1
            try:
                return await self.together(number)
            except asyncio.CancelledError:
                self.counts["cancelled"] += 1
                raise

        @api.get("/counts")
        async def get_counts(self):
            return {**self.counts, "batches": await self.child.started.remote()}

        @api.get("/open")
        async def open(self):
            await self.child.open.remote()

        @api.get("/route/{name}")
        async def route(self, name: str):
            return serve.context._get_serve_request_context().route

    return deployment(Parent).bind(deployment(Child).bind())
