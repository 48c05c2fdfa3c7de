import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.apps.api import Models
from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.apps.probe import deployment
from tests.support.peers import to_bridge
from tests.support.process import eventually
from tests.support.watch import status

HEADER = "serve_multiplexed_model_id"


@pytest.fixture(scope="module", autouse=True)
def models(deploy, gateway, http):
    deploy(models=lambda: deployment(Models, num_replicas=3, max_ongoing_requests=2).bind(""))
    seen = set()
    url = f"{gateway.url}/models/replica"
    eventually(lambda: seen.add(http.get(url).text) or len(seen) == 3)


def test_a_model_loads_once_however_its_id_is_sent(gateway, uvloop_gateway, http, tag):
    spellings = [HEADER, HEADER.replace("_", "-"), HEADER.upper(), "Serve-Multiplexed_Model-Id"]
    answers = []
    with grpc.insecure_channel(gateway.grpc) as channel:
        metadata = [("application", "models"), ("multiplexed_model_id", tag)]
        for url in (gateway.url, uvloop_gateway.url) * 2:
            answers += [http.get(f"{url}/models", headers={name: tag}).json() for name in spellings]
            answers.append(json.loads(EchoStub(channel).Unary(Note(), metadata=metadata).text))
    assert len(answers) == 20
    assert {(a["replica"], a["model"], a["loads"]) for a in answers} == {
        (answers[0]["replica"], tag, 1)
    }


def test_a_model_that_serves_proxy_placed_is_found(cluster, bridge, gateway, http, tag):
    async def published():
        peer = await to_bridge(bridge)
        try:
            return repr(await peer.next("table"))
        finally:
            peer.channel.close()

    for model in (f"{tag}-{number}" for number in range(3)):
        theirs = http.get(f"{cluster.proxy_url}/models", headers={HEADER: model}).json()
        # Asking before the table has the news would load it elsewhere.
        eventually(lambda model=model: model in asyncio.run(published()))
        status(gateway)  # The worker answers this after the changes that were sent to it before.
        assert http.get(f"{gateway.url}/models", headers={HEADER: model}).json() == theirs


def test_a_busy_model_spills_to_the_other_replicas(gateway, http, tag):
    def ask(_):
        return http.get(f"{gateway.url}/models?sleep=0.2", headers={HEADER: tag}).json()["replica"]

    assert len({ask(None) for _ in range(3)}) == 1
    with ThreadPoolExecutor(20) as clients:
        replicas = list(clients.map(ask, range(60)))
    assert min(map(replicas.count, set(replicas))) >= 12
    assert len(set(replicas)) == 3
