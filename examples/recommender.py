"""A recommender: `gateway run examples.recommender:app`.

    curl 'localhost:8000/recommend?user=7'

The ingress fetches a user's features and candidates from one deployment, and has a batched model
in another rank them. It needs NumPy. The data and the weights are random, from a fixed seed.
"""

from typing import Any, NamedTuple

import numpy as np
from fastapi import FastAPI, HTTPException, Query
from ray import serve
from ray.serve.handle import DeploymentHandle

USERS, ITEMS, CANDIDATES, WIDTH, HIDDEN = 10_000, 50_000, 100, 32, 64

api = FastAPI()


class Candidates(NamedTuple):
    items: Any  # their ids
    features: Any  # a row for each: the user's features, then the item's


@serve.deployment(ray_actor_options={"num_cpus": 0})
class FeatureStore:
    def __init__(self) -> None:
        random = np.random.default_rng(0)
        self._users = random.standard_normal((USERS, WIDTH), dtype=np.float32)
        self._items = random.standard_normal((ITEMS, WIDTH), dtype=np.float32)
        self._candidates = random.integers(ITEMS, size=(USERS, CANDIDATES), dtype=np.int32)

    async def candidates(self, user: int) -> Candidates:
        if not 0 <= user < USERS:
            raise KeyError(user)
        items = self._candidates[user]
        own = np.broadcast_to(self._users[user], (CANDIDATES, WIDTH))
        return Candidates(items, np.hstack([own, self._items[items]]))


# A batch fills only if the replica admits that many calls.
@serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=32)
class Ranker:
    def __init__(self) -> None:
        random = np.random.default_rng(1)
        self._hidden = random.standard_normal((2 * WIDTH, HIDDEN), dtype=np.float32)
        self._output = random.standard_normal(HIDDEN, dtype=np.float32)

    @serve.batch(max_batch_size=16, batch_wait_timeout_s=0.001)
    async def score(self, features: list[Any]) -> list[Any]:
        return list(np.maximum(np.stack(features) @ self._hidden, 0) @ self._output)


@serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=32)
@serve.ingress(api)
class Recommender:
    def __init__(self, store: DeploymentHandle[Any], ranker: DeploymentHandle[Any]) -> None:
        self._store = store
        self._ranker = ranker

    @api.get("/recommend")
    async def recommend(self, user: int, count: int = Query(5, ge=1)) -> dict[str, list[int]]:
        try:
            candidates = await self._store.candidates.remote(user)
        except KeyError:
            raise HTTPException(404, "No such user.") from None
        scores = await self._ranker.score.remote(candidates.features)
        return {"items": candidates.items[np.argsort(-scores)[:count]].tolist()}


app = Recommender.bind(FeatureStore.bind(), Ranker.bind())
