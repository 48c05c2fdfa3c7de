"""Ray's high-throughput set-ups on the link, compared with HAProxy. Ray's routers are real."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import openai
import pytest

from tests.apps import ray_llm_kinds
from tests.apps.scripted import text_of
from tests.llm.bucket import bucket
from tests.llm.conftest import llm_cluster
from tests.support.conversations import anthropic_sdk
from tests.support.gateways import Bridge, Gateway
from tests.support.haproxy import HaproxyMode
from tests.support.openai_client import HELLO, chat, sdk, text
from tests.support.process import eventually
from tests.support.watch import metric, status

pytestmark = [
    pytest.mark.llm,
    pytest.mark.needs("haproxy"),
    pytest.mark.timeout(1200),
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
]

APPS = ("direct_streaming", "kv_aware", "router_application")
MODE = {
    "RAY_SERVE_LLM_ENABLE_DIRECT_STREAMING": "1",
    "RAY_SERVE_INGRESS_REQUEST_ROUTER_FORWARD_BODY": "1",
}


def _deploy(builders):
    from ray import serve

    serve.run_many([serve.RunTarget(build(), name, f"/{name}") for name, build in builders.items()])


@pytest.fixture(scope="module")
def served():
    with ExitStack() as stack:
        haproxy = HaproxyMode(stack)
        env = haproxy.env | MODE | stack.enter_context(bucket())
        cluster = stack.enter_context(llm_cluster(env)).start_serve(servicers=())
        cluster.call(_deploy, {name: getattr(ray_llm_kinds, name) for name in APPS}, timeout=900)
        bridge = stack.enter_context(Bridge(cluster))
        yield SimpleNamespace(cluster=cluster, bridge=bridge, haproxy=haproxy)
        assert "Traceback" not in bridge.log


@contextmanager
def gateway_for(served, config=None):
    """Nothing that it serves may pass HAProxy, and no router may fail."""
    with Gateway(served.cluster.home, bridges=[served.bridge], config=config) as gateway:
        gateway.wait_until_ready().wait_for_apps(APPS)
        before = served.haproxy.sessions()
        yield gateway
        assert served.haproxy.sessions() == before
        assert "Traceback" not in gateway.log
        assert "The router of" not in gateway.log


def replicas(client, model, prompts):
    messages = ([{"role": "user", "content": str(prompt)}] for prompt in prompts)
    return [chat(client, model, messages=each).system_fingerprint for each in messages]


@pytest.mark.parametrize("mode", ["auto", "gateway"])
def test_direct_streaming_is_routed_and_metered(served, mode):
    with gateway_for(served, {"apps": {"direct_streaming": {"openai": mode}}}) as gateway:
        client = sdk(f"{gateway.url}/direct_streaming")
        for model in ("org/base", "org/base:poet"):
            stream = chat(client, model, stream=True, stream_options={"include_usage": True})
            assert text(stream) == text_of(3)
        tokens = {"gen_ai_token_type": "output"}
        eventually(lambda: metric(gateway, "gen_ai_client_token_usage_sum", **tokens) == 6)
        # Ray's default router for this mode takes the replicas in turn.
        turns = replicas(client, "org/base", range(4))
        assert turns[0] == turns[2] != turns[1] == turns[3]
        translated = anthropic_sdk(f"{gateway.url}/direct_streaming").messages
        answer = translated.create(model="org/base", messages=HELLO, max_tokens=9)
        assert answer.content[0].text.strip() == text_of(3).strip()
        assert not [warning for warning in status(gateway)["warnings"] if "through" in warning]


@pytest.mark.parametrize("mode", ["auto", "gateway"])
def test_the_kv_aware_router_chooses_by_the_prompt_as_it_does_for_haproxy(served, mode):
    prompts = [0, 0, 0, 1, 1, 0, 1, 1, 1, 0, 0, 1]
    stock = replicas(sdk(f"{served.cluster.proxy_url}/kv_aware"), "kv", prompts)
    assert len(set(stock)) == len(set(zip(prompts, stock, strict=True))) == 2
    with gateway_for(served, {"apps": {"kv_aware": {"openai": mode}}}) as gateway:
        client = sdk(f"{gateway.url}/kv_aware")
        assert replicas(client, "kv", prompts) == stock


@pytest.mark.parametrize("mode", ["auto", "gateway"])
def test_a_router_application_serves_the_models_of_others(served, mode):
    def answers(url):
        client = sdk(url)
        with pytest.raises(openai.NotFoundError):
            chat(client, "absent")
        streams = [text(chat(client, model, stream=True)) for model in ("org/base", "kv")]
        return streams, sorted({model.id for model in client.models.list()} - {"short"})

    stock = answers(f"{served.cluster.proxy_url}/router_application")
    assert stock == ([text_of(3)] * 2, ["kv", "org/base"])
    aliases = {"short": ["org/base"]}
    config = {"apps": {"router_application": {"openai": mode}}, "llm": {"aliases": aliases}}
    with gateway_for(served, config) as gateway:
        assert answers(f"{gateway.url}/router_application") == stock
        assert chat(sdk(f"{gateway.url}/router_application"), "short").model == "org/base"
        # At the root, a model's own application is asked, because its router knows most.
        assert len(set(replicas(sdk(gateway.url), "kv", [1] * 8))) == 1
