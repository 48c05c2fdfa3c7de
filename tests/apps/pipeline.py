"""An ingress that calls two deployments in turn. The query says what the second does."""

import asyncio
import time

from tests.apps.probe import deployment


class Features:
    async def __call__(self):
        return [1, 2, 3]


class Ranker:
    async def __call__(self, features, block, sleep):
        time.sleep(block)
        await asyncio.sleep(sleep)
        return sum(features)


class Front:
    def __init__(self, features, ranker):
        self.features, self.ranker = features, ranker

    async def __call__(self, request):
        block, sleep = (float(request.query_params.get(name, 0)) for name in ("block", "sleep"))
        return await self.ranker.remote(self.features.remote(), block, sleep)


def build():
    ranker = deployment(Ranker, max_ongoing_requests=5).bind()
    return deployment(Front).bind(deployment(Features).bind(), ranker)
