"""The real SDK against the real ray.serve.llm, through the gateway and through Ray's ingress."""

import re
import time

import httpx
import openai
import pytest

from tests.apps import scripted
from tests.apps.ray_llm import LONG_BATCH_MS
from tests.apps.scripted import read_journal, text_of
from tests.support.conversations import CONVERSATIONS
from tests.support.gateways import Gateway
from tests.support.openai_client import (
    HELLO,
    chat,
    check_disconnect,
    check_timings,
    first_token,
    sdk,
    text,
    wait_for_entry,
)
from tests.support.process import eventually
from tests.support.rich_requests import RICH_CHAT, RICH_MESSAGES, RICH_RESPONSES
from tests.support.watch import metric, status

pytestmark = [
    pytest.mark.llm,
    pytest.mark.timeout(1200),
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
]

PLAIN = "org/plain-0.5b"
MODELS = [
    ("plain", PLAIN),
    ("lora", "org/base"),
    ("lora", "org/base:poet"),
    ("split", "split"),
    ("split", "split:poet"),
]
each_model = pytest.mark.parametrize(("app", "model"), MODELS)


@pytest.fixture
def ours(gateway):
    return lambda app: sdk(f"{gateway.url}/{app}")


@pytest.fixture
def both(cluster, gateway):
    """Posts one body through the gateway, then through Serve's proxy and Ray's ingress."""

    def post(app, route, headers=None, **body):
        headers = {"x-request-id": "mine", **(headers or {})}
        return [
            httpx.post(f"{url}/{app}{route}", json=body, headers=headers, timeout=300)
            for url in (gateway.url, cluster.proxy_url)
        ]

    return post


def deployments(cluster, app):
    return {replica["deployment"] for replica in cluster.replicas(app)}


def test_an_application_at_zero_is_found_and_only_its_model_wakes(cluster, ours):
    client = ours("plain").with_options(timeout=300)
    assert [model.id for model in client.models.list()] == [PLAIN]
    assert not cluster.replicas("plain")
    assert text(chat(client, PLAIN, stream=True)) == text_of(3)
    assert deployments(cluster, "plain") == {"LLMServer:org--plain-0_5b"}


@each_model
def test_the_sdk_gets_the_stock_answers(cluster, gateway, app, model):
    def answers(url):
        client = sdk(f"{url}/{app}").with_options(
            timeout=300, default_headers={"x-request-id": "mine"}
        )
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        rich = [
            {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "Nothing."},
        ]
        results = [
            chat(client, model),
            chat(client, model, messages=rich),
            *chat(client, model, stream=True),
            *chat(client, model, stream=True, stream_options={"include_usage": True}),
            client.completions.create(model=model, prompt="a"),
            *client.completions.create(model=model, prompt="a", stream=True),
            client.embeddings.create(model=model, input="a"),
            *client.models.list(),
            client.models.retrieve(model),
        ]
        return [result.model_dump(exclude={"system_fingerprint"}) for result in results]

    got = answers(gateway.url)
    assert got == answers(cluster.proxy_url)
    assert got[0]["choices"][0]["message"]["content"] == text_of(3)
    assert (got[0]["id"], got[0]["model"]) == ("cmpl-mine", model)


@pytest.mark.parametrize("streams", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("model", [PLAIN, "org/base:poet", "split"])
@pytest.mark.parametrize("converse", CONVERSATIONS)
def test_the_sdks_call_tools_through_the_root(gateway, converse, model, streams):
    converse(gateway.url, model, streams)


@pytest.mark.parametrize("thinking", [{"type": "disabled"}, {"type": "adaptive"}])
def test_vllm_accepts_a_translated_request_with_every_feature(gateway, thinking):
    for api, request in [
        ("messages", RICH_MESSAGES | {"thinking": thinking}),
        ("responses", RICH_RESPONSES),
    ]:
        response = httpx.post(
            f"{gateway.url}/v1/{api}", json=request | {"model": "org/base"}, timeout=300
        )
        assert response.status_code == 200, response.text


def test_the_engine_counts_the_tokens_of_a_translated_request(gateway):
    request = RICH_MESSAGES | {"model": "org/base"}
    response = httpx.post(f"{gateway.url}/v1/messages/count_tokens", json=request, timeout=300)
    assert response.json() == {"input_tokens": len(RICH_CHAT["messages"] + RICH_CHAT["tools"])}


def test_a_customised_ingress_keeps_its_checks_at_the_root(gateway):
    body = {"model": "guarded", "messages": HELLO, "max_tokens": 9}
    url = f"{gateway.url}/v1/messages"
    refused = httpx.post(url, json=body, timeout=300)
    assert (refused.status_code, refused.json()["error"]["message"]) == (403, "Members only.")
    answer = httpx.post(url, json=body, headers={"x-member": "yes"}, timeout=300).json()
    assert answer["content"][0]["text"] == text_of(3)


def test_a_route_that_rays_ingress_lacks_gets_an_envelope(both):
    got, stock = both("lora", "/v1/files")
    assert got.status_code == got.json()["error"]["code"] == stock.status_code == 404


@pytest.mark.parametrize("flag", [1, "true"])
def test_a_stream_flag_is_converted_as_in_rays_ingress(both, flag):
    for response in both("lora", "/v1/chat/completions", messages=HELLO, stream=flag):
        assert response.text.endswith("[DONE]\n\n")


@each_model
def test_a_stream_has_the_stock_bytes_and_headers(both, app, model):
    origin = {"origin": "https://app.example.com"}
    responses = both(app, "/v1/chat/completions", origin, model=model, messages=HELLO, stream=True)
    got, stock = (re.sub(r'"system_fingerprint": "\w+"', "", r.text) for r in responses)
    assert got == stock and got.count("[DONE]") == 1
    for name in ("content-type", "x-request-id", "access-control-allow-credentials"):
        assert responses[0].headers[name] == responses[1].headers[name]
    assert responses[0].headers["access-control-allow-origin"] == origin["origin"]
    assert not [name for name in responses[0].headers if name.startswith("x-gateway")]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("app", "body", "code"),
    [
        ("lora", {"model": "nobody"}, 404),
        ("lora", {"model": "org/base:nobody"}, 404),
        ("lora", {"max_tokens": "many"}, 400),
        ("lora", {"temperature": "hot"}, 400),
        ("lora", {"top_logprobs": 3, "logprobs": False}, 400),
        ("lora", {"script": {"fail": "refuse"}}, 422),
        ("lora", {"script": {"fail": "raise"}}, 500),
        ("split", {"script": {"fail": "refuse", "leg": "prefill"}}, 422),
        ("split", {"script": {"fail": "raise", "leg": "prefill"}}, 500),
    ],
)
def test_errors_have_the_stock_status_and_an_envelope(both, app, body, code, stream):
    got, stock = both(app, "/v1/chat/completions", **{"messages": HELLO, "stream": stream, **body})
    assert (got.status_code, stock.status_code) == (code, code)
    assert got.json()["error"].keys() == {"message", "type", "param", "code"}
    assert "secret" not in got.text


def test_a_body_that_trips_vllms_validators_is_a_bad_request(ours):
    with pytest.raises(openai.BadRequestError):
        chat(ours("lora"), "org/base", messages=5)


def test_a_model_without_adapters_has_none(ours):
    with pytest.raises(openai.NotFoundError):
        chat(ours("plain"), f"{PLAIN}:poet")


@pytest.mark.parametrize("fault", ["raise", "refuse"])
@pytest.mark.parametrize(("app", "model"), [("lora", "org/base"), ("split", "split")])
def test_a_failure_mid_stream_makes_the_sdk_raise(ours, app, model, fault):
    stream = chat(ours(app), model, {"fail": fault, "after": 2}, stream=True)
    assert first_token(stream) == "w0 "
    with pytest.raises(openai.APIError, match=r"Internal Server Error|too long"):
        text(stream)


def test_only_rays_ingress_waits_for_the_batching_timer(cluster, gateway, gate):
    def seconds_to_first_token(url):
        start = time.monotonic()
        with chat(sdk(f"{url}/plain"), PLAIN, {"gate": gate}, stream=True) as stream:
            first_token(stream)
            return time.monotonic() - start

    ours, stock = map(seconds_to_first_token, (gateway.url, cluster.proxy_url))
    assert ours < LONG_BATCH_MS / 1000 <= stock


def test_later_tokens_come_while_the_stream_runs(ours, journal):
    script = {"tokens": 1000, "gap": 0.02, "journal": journal}
    with chat(ours("lora"), "org/base", script, stream=True) as stream:
        assert [first_token(stream) for _ in range(20)] == [f"w{n} " for n in range(20)]
    wait_for_entry(journal, "cancelled")


@pytest.mark.parametrize("leg", ["prefill", "decode"])
def test_a_disconnect_reaches_the_leg_that_is_running(gateway, gate, journal, leg):
    check_disconnect(gateway, "split", "split", leg, gate, journal)


def test_adapters_are_listed_and_stay_put_while_the_base_spreads(ours):
    client = ours("lora")
    assert {m.id for m in client.models.list()} == {"org/base", "org/base:poet", "org/base:clerk"}
    assert len({chat(client, "org/base:clerk").system_fingerprint for _ in range(20)}) == 1
    assert len({chat(client, "org/base").system_fingerprint for _ in range(40)}) == 2


def check_legs(client, model, journal):
    forged = {"kv_transfer_params": {"remote_host": "somewhere else"}}
    stream = chat(client, model, {"journal": journal}, extra=forged, stream=True)
    assert text(stream) == text_of(3)
    prefill, decode = (e["body"] for e in read_journal(journal) if e["event"] == "started")
    assert (prefill["max_tokens"], prefill["stream"]) == (1, False)
    assert prefill["request_id"] == decode["request_id"] == stream.response.headers["x-request-id"]
    assert decode["kv_transfer_params"] == scripted.HANDOFF


def test_rays_decode_server_calls_prefill_once_and_is_timed(gateway, ours, journal):
    check_legs(ours("split"), "split", journal)
    check_timings(gateway, ours("split"), "split")


def test_a_stream_is_counted_exactly_though_it_asks_for_no_usage(gateway, ours):
    def counted():
        name = "gen_ai_client_token_usage_sum"
        return metric(gateway, name, application="lora", gen_ai_token_type="input")

    before = counted()
    assert all(chunk.choices for chunk in chat(ours("lora"), "org/base", stream=True))
    assert counted() == before + scripted.PROMPT_TOKENS


def test_other_routes_reach_rays_ingress(both):
    got, stock = both("lora", "/v1/score", model="org/base")
    assert (got.status_code, got.json()) == (400, stock.json())


def test_a_customised_ingress_keeps_its_checks(gateway, ours):
    with pytest.raises(openai.PermissionDeniedError) as caught:
        chat(ours("guarded"), "guarded")
    assert caught.value.body == {"detail": "Members only."}
    assert chat(ours("guarded"), "guarded", extra_headers={"x-member": "yes"}).choices
    (warning,) = status(gateway)["warnings"]
    assert warning.startswith("guarded has a customised OpenAI ingress")


def test_the_configuration_adds_to_what_is_found(cluster, bridge, gateway, journal):
    legs = {"prefill": "Prefill:split", "decode": "Decode:split"}
    config = {
        "apps": {"guarded": {"openai": "gateway"}},
        "models": [
            {"id": "driven", "app": "split", **legs},
            {"id": "extra", "app": "lora", "server": "LLMServer:org--base"},
            {"id": PLAIN, "app": "plain", "server": "LLMServer:org--plain-0_5b"},
        ],
    }
    with Gateway(cluster.home, bridges=[bridge], config=config) as other:
        other.wait_until_ready()
        assert chat(sdk(f"{other.url}/guarded"), "guarded").choices

        check_legs(sdk(f"{other.url}/split"), "driven", journal)
        check_timings(other, sdk(f"{other.url}/split"), "driven")

        listed = {model.id for model in sdk(f"{other.url}/lora").models.list()}
        assert listed == {"org/base", "org/base:poet", "org/base:clerk", "extra"}

        with pytest.raises(openai.InternalServerError, match="Two models"):
            chat(sdk(f"{other.url}/plain"), PLAIN)
        eventually(lambda: any("Two models" in line for line in status(other)["warnings"]))


def test_workers_load_neither_torch_nor_ray(gateway):
    (worker,) = gateway.workers()
    libraries = {library.path for library in worker.memory_maps()}
    assert any("/orjson/" in path for path in libraries)
    assert not [path for path in libraries if re.search("/(torch|vllm|ray)/", path)]
