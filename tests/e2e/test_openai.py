"""The OpenAI API over plain deployments, through the real SDK."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from gateway.supervisor.admin import status_command
from tests.apps import scripted
from tests.apps.models import Front, models
from tests.apps.probe import deployment
from tests.apps.scripted import read_journal, text_of
from tests.support.conversations import CONVERSATIONS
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
from tests.support.watch import metric, status

# The SDK warns of its older calls.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MODELS = [
    {"id": "org/small", "app": "llm", "server": "Chat"},
    {"id": "split", "app": "llm", "prefill": "Chat", "decode": "Chat"},
    {"id": "sleepy", "app": "llm", "server": "Sleepy"},
    {"id": "sync", "app": "llm", "server": "Front"},
    {"id": "misspelt", "app": "llm", "server": "Chta"},
    {"id": "secret", "app": "private", "server": "Front"},
]
LIMITED = ("usage", "no-usage", "aborted", "refused")


def key(name, **fields):
    return {"name": name, "sha256": hashlib.sha256(name.encode()).hexdigest(), **fields}


@pytest.fixture(scope="module")
def apps(deploy):
    deploy(llm=models, private=lambda: deployment(Front).bind())


@pytest.fixture(scope="module")
def front(apps, start_module_gateway):
    config = {
        "models": MODELS,
        "apps": {"llm": {"auth": "none", "balance": "prefix"}},
        "keys": [
            key("outsider", apps=["llm"]),
            key("insider"),
            *(key(name, tokens_per_minute=60) for name in LIMITED),
        ],
    }
    gateway = start_module_gateway("--access-log", "json", config=config)
    yield gateway
    assert "Traceback" not in gateway.log


@pytest.fixture(scope="module")
def client(front):
    with sdk(f"{front.url}/llm") as client:
        replicas = set()

        def both_replicas_answer():
            messages = [{"role": "user", "content": str(next(numbers))}]
            replicas.add(chat(client, "org/small", messages=messages).system_fingerprint)
            return len(replicas) == 2

        numbers = iter(range(10_000))
        eventually(both_replicas_answer)
        yield client


@pytest.fixture
def post(front, http):
    def post(model="org/small", headers=None, **body):
        body = {"model": model, "messages": HELLO, **body}
        return http.post(f"{front.url}/llm/v1/chat/completions", json=body, headers=headers)

    return post


@pytest.mark.smoke
@pytest.mark.parametrize("model", ["org/small", "split"])
def test_every_operation_answers(client, model):
    assert chat(client, model).choices[0].message.content == text_of(3)
    assert text(chat(client, model, {"tokens": 200}, stream=True)) == text_of(200)
    assert client.completions.create(model=model, prompt="a").choices[0].text == text_of(3)
    chunks = client.completions.create(model=model, prompt="a", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text_of(3)
    assert client.embeddings.create(model=model, input="a").data[0].embedding == [0.5, -1.0]


@pytest.mark.parametrize("model", ["org/small", "split"])
@pytest.mark.parametrize("converse", CONVERSATIONS)
def test_the_sdks_call_tools_through_the_root(client, front, converse, model):
    converse(front.url, model)


def test_a_generator_need_not_be_async(client):
    assert client.completions.create(model="sync", prompt="a b").choices[0].text == "A B"
    chunks = client.completions.create(model="sync", prompt="a b", stream=True)
    assert [chunk.choices[0].text for chunk in chunks] == ["A", "B"]


def test_models_are_listed_and_shown(client, front, http):
    listed = {model.id for model in client.models.list()}
    assert listed >= {"org/small", "split"} and "secret" not in listed
    for spelling in ("org/small", "org--small", "org%2Fsmall"):
        assert http.get(f"{front.url}/llm/v1/models/{spelling}").json()["id"] == "org/small"
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        client.models.retrieve("org/large")


def test_other_routes_go_to_the_ingress(front, http):
    for path in ("/llm", "/llm/v1/score", "/llm/v1/embeddings"):
        assert http.get(front.url + path).json() == {"answered_by": "the ingress"}


def test_a_stream_ends_with_one_done_and_has_usage_only_on_request(client, post):
    response = post(stream=True)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.text.endswith("}\n\ndata: [DONE]\n\n") and response.text.count("[DONE]") == 1
    assert "usage" not in response.text
    *_, last = chat(client, "org/small", stream=True, stream_options={"include_usage": True})
    assert last.usage.completion_tokens == 3


def test_a_large_prompt_and_a_long_answer_arrive_whole(client, journal):
    messages = [{"role": "user", "content": "é" * 2_000_000}]
    script = {"journal": journal, "tokens": 8000}
    assert text(chat(client, "split", script, messages, stream=True)) == text_of(8000)
    assert wait_for_entry(journal, "started")["body"]["messages"] == messages


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"", 400),
        (b"{", 400),
        (b"[]", 400),
        (b"{}", 400),
        (b'{"model": 5}', 400),
        (b'{"model": "org/small", "stream": "yes"}', 400),
        (b'{"model": "sync"}', 400),
        (b'{"model": "nobody"}', 404),
        (b'{"model": "org/small:"}', 404),
        (b'{"model": "org/small:missing"}', 404),
        (b'{"model": "sync:adapter"}', 404),
        (b'{"model": "secret"}', 404),
        (b'{"model": "misspelt"}', 503),
    ],
)
def test_a_bad_request_gets_an_envelope(client, front, http, body, code):
    response = http.post(f"{front.url}/llm/v1/chat/completions", content=body)
    assert response.status_code == code
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


def test_the_replica_validates(client):
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="sync", prompt=[1, 2])
    assert caught.value.param == "prompt"


def test_a_missing_deployment_is_reported(front):
    assert any("needs Chta" in warning for warning in status(front)["warnings"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("leg", ["prefill", "decode"])
def test_the_first_item_decides_the_status(client, post, stream, leg):
    refused = post("split", stream=stream, script={"fail": "refuse", "leg": leg})
    assert refused.status_code == 422
    assert refused.json()["error"] == {**scripted.REFUSAL, "param": None}
    failed = post("split", stream=stream, script={"fail": "raise", "leg": leg})
    assert failed.status_code == 500
    assert "secret" not in failed.json()["error"]["message"]


@pytest.mark.parametrize(("fault", "message"), [("raise", "Internal"), ("refuse", "too long")])
def test_a_failure_mid_stream_makes_the_sdk_raise(client, post, fault, message):
    script = {"fail": fault, "after": 1}
    stream = chat(client, "org/small", script, stream=True)
    assert first_token(stream) == "w0 "
    with pytest.raises(openai.APIError, match=message):
        text(stream)
    assert "[DONE]" not in post(stream=True, script=script).text


def test_a_timeout_mid_stream_makes_the_sdk_raise(client, gate, journal):
    script, limit = {"gate": gate, "journal": journal}, {"x-request-timeout-seconds": "1.5"}
    with pytest.raises(openai.APIError, match=r"timed out after 1\.5"):
        text(chat(client, "org/small", script, stream=True, extra_headers=limit))
    wait_for_entry(journal, "cancelled")


def test_request_ids_and_cors(client, front, http, post):
    origin = {"origin": "https://app.example.com"}
    response = post(headers={"x-request-id": "mine", **origin})
    assert response.headers["x-request-id"] == "mine"
    assert response.headers["access-control-allow-origin"] == origin["origin"]
    asking = {**origin, "access-control-request-method": "POST"}
    preflight = http.options(f"{front.url}/private/v1/chat/completions", headers=asking)
    assert preflight.headers["access-control-allow-methods"] == "POST"


def test_the_first_token_comes_alone_and_a_disconnect_stops_the_rest(client, gate, journal):
    with chat(client, "org/small", {"gate": gate, "journal": journal}, stream=True) as stream:
        assert first_token(stream) == "w0 "
    wait_for_entry(journal, "cancelled")


@pytest.mark.parametrize("leg", ["prefill", "decode"])
def test_a_disconnect_reaches_the_leg_that_is_running(client, front, gate, journal, leg):
    check_disconnect(front, "llm", "split", leg, gate, journal)


def test_both_legs_get_what_they_need(client, post, journal):
    script = {"journal": str(journal)}
    options = {"max_completion_tokens": 9, "min_tokens": 2, "stream": True, "stream_options": {}}
    forged = {"kv_transfer_params": {"remote_host": "somewhere else"}}
    assert post("split", {"x-request-id": "one"}, script=script, **options, **forged).is_success

    prefill = wait_for_entry(journal, "started", "prefill")["body"]
    decode = wait_for_entry(journal, "started", "decode")["body"]
    both = {"model": "split", "messages": HELLO, "script": script, "request_id": "one"}
    assert prefill.pop("kv_transfer_params")["remote_host"] is None
    assert prefill == {**both, "stream": False, "max_tokens": 1, "max_completion_tokens": 1}
    options["stream_options"] = {"include_usage": True}
    assert decode == {**both, **options, "kv_transfer_params": scripted.HANDOFF}


def test_timings_match_the_scripted_delays(client, front):
    seen = check_timings(front, client, "split")

    def logged():
        lines = [json.loads(line) for line in front.log.splitlines() if '"split"' in line]
        return [line for line in lines if line.get("prefill_duration_ms", 0) > 1150]

    line = eventually(logged)[-1]
    assert line["decode_start_to_first_token_ms"] == pytest.approx(
        1000 * seen["from decode"], abs=1
    )
    assert (line["input_tokens"], line["output_tokens"]) == (scripted.PROMPT_TOKENS, 3)


def test_tokens_are_counted_with_and_without_usage(client, front):
    def counted():
        name, model = "gen_ai_client_token_usage_sum", {"gen_ai_request_model": "org/small"}
        return [metric(front, name, gen_ai_token_type=t, **model) for t in ("input", "output")]

    read, written = counted()
    chat(client, "org/small", {"tokens": 5})
    text(chat(client, "org/small", {"tokens": 20}, stream=True))
    text(chat(client, "org/small", {"tokens": 100, "usage": False}, stream=True))
    estimate = 2  # of "Hello", for the stream that reports no usage
    assert counted() == [read + 2 * scripted.PROMPT_TOKENS + estimate, written + 125]


def test_the_status_shows_models_and_callers(client, front):
    with sdk(f"{front.url}/llm", "insider") as own:
        list(chat(own, "org/small", stream=True))
    document = status(front)
    [model] = [model for model in document["models"] if model["name"] == "org/small"]
    assert model["output_tokens_per_second"] > 0 and model["first_token_p50_ms"] > 0
    assert "insider" in [caller["name"] for caller in document["top_callers"]]
    assert re.search(r"llm +org/small .*TOP CALLER.*insider", status_command.render(document), re.S)


def test_an_adapter_stays_on_its_replica_until_that_is_busy(client, gate, journal):
    def ask(number):
        messages = [{"role": "user", "content": str(number)}]
        return chat(client, "org/small:poet", {"journal": journal}, messages).system_fingerprint

    assert len({ask(number) for number in range(12)}) == 1
    assert read_journal(journal)[0]["adapter"] == "org/small:poet"
    eventually(lambda: "org/small:poet" in {model.id for model in client.models.list()})
    assert client.models.retrieve("org/small:poet").id == "org/small:poet"

    streams = [chat(client, "org/small:poet", {"gate": gate}, stream=True) for _ in range(24)]
    gate.touch()
    assert len({list(stream)[-1].system_fingerprint for stream in streams}) == 2


def test_a_header_cannot_choose_an_adapter(client, post, journal):
    post(headers={"serve_multiplexed_model_id": "org/small:poet"}, script={"journal": str(journal)})
    assert read_journal(journal)[0]["adapter"] == ""


def test_separate_gateways_keep_a_conversation_on_one_replica(client, start_gateway):
    config = {"models": MODELS[:1], "apps": {"llm": {"balance": "prefix"}}}
    other = sdk(f"{start_gateway(config=config).url}/llm")

    def homes(topic):
        messages, seen = [{"role": "user", "content": f"Tell me about {topic}."}], set()
        for through in (client, other, client, other):
            seen.add(chat(through, "org/small", messages=messages).system_fingerprint)
            messages += [{"role": "assistant", "content": "Well."}, *HELLO]
        return seen

    eventually(lambda: all(len(homes(topic)) == 1 for topic in range(16)), timeout=10)
    assert len(set().union(*map(homes, range(16)))) == 2
    assert other.chat.completions.create(model=None, messages=HELLO).model == "org/small"


def test_keys_guard_models_and_listings(client, front, journal):
    url = f"{front.url}/private"
    for secret, error in [
        ("wrong", openai.AuthenticationError),
        ("outsider", openai.PermissionDeniedError),
    ]:
        stranger = sdk(url, secret)
        for attempt, arguments in [
            (stranger.models.list, {}),
            (stranger.models.retrieve, {"model": "secret"}),
            (stranger.completions.create, {"model": "secret", "prompt": "a"}),
        ]:
            with pytest.raises(error) as caught:
                attempt(**arguments)
            assert caught.value.body["code"] == caught.value.status_code
    assert [model.id for model in sdk(url, "insider").models.list()] == ["secret"]

    chat(sdk(f"{front.url}/llm", "insider"), "org/small", {"journal": journal})
    headers = read_journal(journal)[0]["headers"]
    assert headers["x-gateway-key-name"] == "insider" and "authorization" not in headers


def debt_of(client):
    """How far the key is over its 60 tokens; it pays one back each second."""
    with pytest.raises(openai.RateLimitError, match="tokens per minute") as caught:
        chat(client, "org/small")
    return int(caught.value.response.headers["retry-after"])


@pytest.mark.parametrize("name", ["usage", "no-usage"])
def test_a_stream_is_charged_to_its_key(client, front, name):
    limited = sdk(f"{front.url}/llm", name)
    text(chat(limited, "org/small", {"tokens": 500, "usage": name == "usage"}, stream=True))
    assert 420 < debt_of(limited) <= 450
    assert list(limited.models.list())


def test_an_abandoned_stream_is_charged_for_its_prompt(client, front, gate, journal):
    limited = sdk(f"{front.url}/llm", "aborted")
    script, messages = {"gate": gate, "journal": journal}, [{"role": "user", "content": "a" * 2000}]
    with chat(limited, "org/small", script, messages, stream=True) as stream:
        first_token(stream)
    wait_for_entry(journal, "cancelled")
    assert 420 < debt_of(limited) <= 450


def test_a_refused_request_is_free(client, front):
    limited = sdk(f"{front.url}/llm", "refused")
    with pytest.raises(openai.UnprocessableEntityError):
        chat(limited, "org/small", {"fail": "refuse"}, [{"role": "user", "content": "a" * 2000}])
    assert chat(limited, "org/small").choices


def test_answers_from_an_ingress_or_the_proxy_are_charged_too(apps, start_gateway):
    config = {
        # Not the other gateway's keys, or the two would share each limit.
        "keys": [key(name, tokens_per_minute=60) for name in ("ingress", "proxy")],
        "apps": {"llm": {"openai": "ingress"}, "private": {"openai": "ingress", "via": "proxy"}},
    }
    gateway = start_gateway(config=config)
    for app, name, stream in [("llm", "ingress", True), ("private", "proxy", False)]:
        limited = sdk(f"{gateway.url}/{app}", name)
        answer = chat(limited, "any", {"tokens": 500}, stream=stream)
        assert (list(answer)[-1] if stream else answer).system_fingerprint == "the ingress"
        assert 420 < debt_of(limited) <= 450


def test_a_model_wakes_from_zero_and_its_streams_make_it_grow(cluster, client, gate):
    def count():
        return sum(replica["deployment"] == "Sleepy" for replica in cluster.replicas("llm"))

    assert count() == 0
    streams = [chat(client, "sleepy", {"gate": gate}, stream=True) for _ in range(4)]
    eventually(lambda: count() == 2, interval=0.5)
    gate.touch()
    assert [text(stream) for stream in streams] == [text_of(3)] * 4


def test_a_replicas_death_mid_stream_makes_the_sdk_raise(client, gate):
    stream = chat(client, "sleepy", {"fail": "exit", "after": 1, "gate": gate}, stream=True)
    assert first_token(stream) == "w0 "
    gate.touch()
    with pytest.raises(openai.APIError, match="Internal Server Error"):
        text(stream)


def test_a_stopping_replica_finishes_its_streams(cluster, client, gate):
    stream = chat(client, "org/small", {"gate": gate}, stream=True)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(cluster.delete, "llm")
        replica = next(stream).system_fingerprint
        logs = cluster.home.glob(f"ray/session_latest/logs/serve/replica_*{replica}.log")
        log = next(logs)
        eventually(lambda: "1 ongoing requests" in log.read_text())
        gate.touch()
        assert text(stream) == text_of(3)
