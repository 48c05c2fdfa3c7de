"""Each kind of server that ray.serve.llm ships or documents, one at a time, with no real engine."""

import contextlib

import pytest

from tests.apps import ray_llm_kinds
from tests.apps.scripted import text_of
from tests.llm.conftest import llm_cluster
from tests.support.gateways import Bridge, Gateway
from tests.support.openai_client import chat, sdk, text
from tests.support.watch import metric, status

pytestmark = [
    pytest.mark.llm,
    pytest.mark.timeout(1200),
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
]


@pytest.fixture(scope="module")
def served():
    with llm_cluster({}) as cluster, Bridge(cluster.start_serve()) as bridge:
        yield cluster, bridge


@contextlib.contextmanager
def deployed(cluster, bridge, kind):
    try:
        cluster.call(_deploy, getattr(ray_llm_kinds, kind), kind, timeout=900)
        with Gateway(cluster.home, bridges=[bridge]) as gateway:
            gateway.wait_until_ready().wait_for_apps([kind])
            yield gateway
    finally:
        cluster.delete(kind)


def _deploy(build, name):
    from ray import serve

    serve.run(build(), name=name, route_prefix=f"/{name}")


def check_chats_are_served_and_metered(gateway, app):
    client = sdk(f"{gateway.url}/{app}")
    stream = chat(client, "m", stream=True, stream_options={"include_usage": True})
    assert text(stream) == text_of(3)
    assert chat(client, "m").choices[0].message.content.strip() == text_of(3).strip()
    output = metric(gateway, "gen_ai_client_token_usage_sum", gen_ai_token_type="output")
    assert output == 6


@pytest.mark.parametrize("kind", ["sglang", "yielding", "data_parallel", "split_data_parallel"])
def test_the_gateway_calls_the_server_itself(served, kind):
    with deployed(*served, kind) as gateway:
        check_chats_are_served_and_metered(gateway, kind)
        client = sdk(f"{gateway.url}/{kind}")
        assert client.completions.create(model="m", prompt="Hi").choices[0].text
        if kind != "split_data_parallel":
            assert client.embeddings.create(model="m", input="Hi").data[0].embedding
        assert "OpenAiIngress" not in {r["deployment"] for r in served[0].replicas(kind, None)}
        assert not [text for text in status(gateway)["warnings"] if "ingress" in text]


def test_an_unknown_server_goes_through_the_ingress_unless_told_otherwise(served):
    cluster, bridge = served
    with deployed(cluster, bridge, "unknown") as gateway:
        check_chats_are_served_and_metered(gateway, "unknown")
        (warning,) = [text for text in status(gateway)["warnings"] if "ingress" in text]
        assert "does not know the class of its server Homemade:m" in warning

        config = {"apps": {"unknown": {"openai": "gateway"}}}
        with Gateway(cluster.home, bridges=[bridge], config=config) as direct:
            check_chats_are_served_and_metered(direct.wait_until_ready(), "unknown")
