"""A sidecar on one node of three, with one replica on each."""

import asyncio
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from ray import serve

from tests.apps.probe import deployment
from tests.support.cluster import Cluster
from tests.support.gateways import Gateway
from tests.support.process import eventually

pytestmark = pytest.mark.slow

NODES = 3


class Server:
    """An ordinary handler and a model. Like a real model server, it never fills."""

    async def __call__(self, _request=None):
        await asyncio.sleep(random.uniform(0.1, 0.3))
        return {"id": serve.get_replica_context().replica_id.unique_id}

    async def chat(self, _body):
        yield await self()


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        for _ in range(NODES - 1):
            cluster.add_node()
        options = {"num_replicas": NODES, "max_replicas_per_node": 1, "max_ongoing_requests": 10**9}
        cluster.start_serve("Disabled").deploy(app=lambda: deployment(Server, **options).bind())
        assert len({replica["node_id"] for replica in cluster.replicas("app")}) == NODES
        yield cluster


@pytest.fixture(scope="module", params=["socketify", "uvloop"])
def gateway(cluster, request):
    config = {"models": [{"id": "m", "app": "app", "server": "Server"}]}
    engine = ("--engine", request.param)
    with Gateway(cluster.home, *engine, cluster=cluster, config=config) as gateway:
        yield gateway.wait_until_ready()


@pytest.mark.parametrize("path", ["/app", "/app/v1/chat/completions"])
def test_no_replica_gets_much_more_than_the_mean(gateway, path):
    # With a limit on idle connections, httpx may close one that another thread has just taken.
    client = httpx.Client(trust_env=False, timeout=60, limits=httpx.Limits())
    with client as http, ThreadPoolExecutor(60) as clients:

        def shares(count):
            answers = clients.map(lambda _: http.post(gateway.url + path, json={}), range(count))
            return Counter(answer.json()["id"] for answer in answers)

        eventually(lambda: len(shares(60)) == NODES)
        assert max(shares(900).values()) <= 1.25 * 900 / NODES
