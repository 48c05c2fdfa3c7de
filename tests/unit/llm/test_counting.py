"""Every request that spends a model's time is limited and counted once, by one figure."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.requests import Request

from gateway.llm import body as bodies
from gateway.llm.usage import UsageHider
from gateway.telemetry import metrics
from gateway.wire.model_stream import token_counts
from tests.apps import scripted
from tests.unit.agent.replica import until
from tests.unit.chunks import USAGE, event, token
from tests.unit.llm.rig import CHAT, HELLO, Server, key, request_for, serving
from tests.unit.llm.steps import finish
from tests.unit.llm.test_root import found
from tests.unit.rig import Plane, add_replica, listening, on_uvloop, use_proxy

KEYS = [key("k", tokens_per_minute=600)]
KEY = {"x-api-key": "k"}
WAYS = ["link", "ingress", "fallback"]
TRANSCRIPTIONS = "/v1/audio/transcriptions"


@pytest.fixture(autouse=True)
def ingress_speaks_http(monkeypatch):
    monkeypatch.setattr(Server, "__call__", Server.ingress, raising=False)


@contextlib.asynccontextmanager
async def metered(way):
    """`rig.charges` gets what each request finally costs the key's limit."""
    policy = {"ingress": {"openai": "ingress"}, "fallback": {"via": "proxy"}}.get(way, {})
    async with contextlib.AsyncExitStack() as stack:
        rig = await stack.enter_async_context(serving(keys=KEYS, apps={"one": policy}))
        if way == "fallback":
            add_replica(proxy := Plane(apps=("one",)), rig.replicas["one"], "one")
            stack.push_async_callback(proxy.close)
            behind, _ = await stack.enter_async_context(listening(proxy, "uvloop"))
            use_proxy(rig.plane, behind.port)
        limit, rig.charges = type(rig.plane.policies._keyring.limits["tokens k"]), []
        settle = limit.settle
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(limit, "settle", lambda *a: (rig.charges.append(a[2]), settle(*a))[1])
        yield rig


def tokens(rig, metric=metrics.CALLER_TOKENS):
    return {labels[-1]: count for labels, count in rig.counted(metric).items()}


def only_when_asked(body):
    asks = (body.get("stream_options") or {}).get("include_usage", False)
    return scripted.generate("chat", {**body, "script": {"usage": asks}})


@pytest.mark.parametrize("options", [None, {"include_usage": False}, {"include_usage": True}])
@pytest.mark.parametrize("way", WAYS)
@on_uvloop
async def test_usage_is_always_asked_for_and_shown_only_to_a_client_that_asked(way, options):
    async with metered(way) as rig:
        rig.scripts["small"] = only_when_asked
        text = (await rig.ask("small", key="k", stream=True, stream_options=options)).text
        assert ("prompt_tokens" in text) == bool(options and options["include_usage"])
        assert "w2 " in text and text.endswith("data: [DONE]\n\n")
        assert (tokens(rig), rig.charges) == ({"input": 7, "output": 3}, [10])
        assert not tokens(rig, metrics.ESTIMATED_TOKENS)


@given(st.integers(1, 300), st.sampled_from([b"\n", b"\r\n"]))
def test_only_the_chunk_of_usage_is_hidden_however_the_stream_is_cut(size, newline):
    kept = [event(token('"usage": {"prompt_tokens": 1}')), event(USAGE | token("a")), ": hi\n\n"]
    data = "".join([*kept, event(USAGE), "data: [DONE]"]).encode().replace(b"\n", newline)
    hider = UsageHider()
    pieces = [hider.feed(data[at : at + size], False) for at in range(0, len(data), size)]
    passed = b"".join([*pieces, hider.feed(b"", True)])
    assert passed.decode().replace("\r", "") == "".join([*kept, "data: [DONE]"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("way", WAYS)
@on_uvloop
async def test_an_answer_with_no_usage_has_one_estimate_that_is_marked(way, stream):
    async with metered(way) as rig:
        response = await rig.ask("small", key="k", stream=stream, script={"usage": False})
        expected = {"input": 2, "output": 3 if stream else len(response.content) // 4}
        assert tokens(rig) == tokens(rig, metrics.ESTIMATED_TOKENS) == expected
        assert rig.charges == [sum(expected.values())]


@pytest.mark.parametrize("way", WAYS)
@on_uvloop
async def test_an_abandoned_request_is_counted_as_it_is_charged(way):
    async with metered(way) as rig:
        client = rig.plane.open(CHAT, "POST", [(b"x-api-key", b"k")])
        sent = request_for(CHAT, "small", messages=[{"content": "x" * 400}], script={"first": 40})
        client.stream.on_request_body(json.dumps(sent).encode(), True)
        client.stream.start()
        await until(lambda: rig.calls)
        client.stream.on_client_gone()
        assert tokens(rig) == tokens(rig, metrics.ESTIMATED_TOKENS) == {"input": 100}
        assert rig.charges == [100]


@on_uvloop
async def test_a_refused_request_costs_nothing():
    async with metered("link") as rig:
        assert (await rig.ask("small", key="k", script={"fail": "refuse"})).status_code == 422
        assert (tokens(rig), rig.charges) == ({}, [0])


@pytest.mark.parametrize("way", WAYS)
@on_uvloop
async def test_a_stream_that_an_error_ends_has_its_status_and_its_tokens(way):
    async with metered(way) as rig:
        await rig.ask("small", key="k", stream=True, script={"fail": "refuse", "after": 2})
        assert tokens(rig)["output"] == 2
        assert rig.counted(metrics.CALLER_REQUESTS) == {("one", "small", "k", "422"): 1}


def test_anthropics_usage_counts_its_cached_tokens_as_input():
    cache = {"cache_read_input_tokens": 900, "cache_creation_input_tokens": 90}
    counts = {"input_tokens": 999, "cached_tokens": 900, "output_tokens": 1}
    assert token_counts({"input_tokens": 9, "output_tokens": 1, **cache}) == counts
    assert token_counts({"prompt_tokens": 999, **cache}) == {"input_tokens": 999}


@on_uvloop
async def test_counting_is_free_also_where_the_ingress_does_it():
    async with metered("ingress") as rig:
        rig.own_routes.add(path := "/v1/messages/count_tokens")
        for _ in range(2):
            response = await rig.ask("small", path, key="k", messages=[{"content": "x" * 9000}])
            assert response.json() == "mine"
        assert (tokens(rig), rig.charges) == ({}, [])


@pytest.mark.parametrize("prefix", ["", "/one"])
@pytest.mark.parametrize(
    ("path", "field"),
    [("/v1/score", "text_2"), ("/v1/rerank", "documents"), ("/tokenize", "prompt")],
)
@pytest.mark.parametrize("way", WAYS)
@on_uvloop
async def test_an_ingresss_other_routes_are_limited_and_counted(way, path, field, prefix):
    async with metered(way) as rig:
        rig.own_routes.add(path)
        sent = {"model": "small", field: ["word" * 15_000]}
        assert (await rig.http.post(prefix + path, json=sent, headers=KEY)).json() == "mine"
        assert (await rig.http.post(prefix + path, json=sent, headers=KEY)).status_code == 429
        assert (tokens(rig), rig.charges) == ({"input": 15_000}, [15_000])
        assert rig.ingress_paths == [f"/one{path}"]


@pytest.mark.parametrize("patterns", [(), ((("GET",), "/page"),)], ids=["plain", "fastapi"])
@on_uvloop
async def test_a_models_own_generator_serves_a_route_that_its_ingress_lacks(patterns, monkeypatch):
    async def rerank(_, body):
        yield {"results": [len(body["documents"])], "usage": {"total_tokens": 40}}

    monkeypatch.setattr(Server, "rerank", rerank, raising=False)
    monkeypatch.setattr(Server, "tokenize", lambda *_: [1], raising=False)
    async with metered("link") as rig:
        rig.set_app("one", patterns=patterns)
        sent = {"model": "small", "documents": ["a", "b"]}
        assert (await rig.http.post("/rerank", json=sent, headers=KEY)).json()["results"] == [2]
        helper = await rig.http.post("/tokenize", json=sent, headers=KEY)
        assert helper.status_code == 404 and "does not support tokenize" in helper.text
        assert (tokens(rig), rig.charges) == ({"input": 40}, [40, 0])
        assert not tokens(rig, metrics.ESTIMATED_TOKENS)


@on_uvloop
async def test_an_applications_own_score_is_no_request_for_its_model():
    async with metered("link") as rig:
        rig.own_routes.add("/score")
        assert (await rig.http.post("/one/score", content=b"\xff", headers=KEY)).json() == "mine"
        assert not rig.counted(metrics.CALLER_REQUESTS)


@on_uvloop
async def test_a_transcription_reaches_the_model_that_its_form_names():
    keys = [key("k", models=["whisper", "ears"], tokens_per_minute=20)]
    async with serving({"own": []}, keys=keys, llm={"aliases": {"ears": "whisper"}}) as rig:
        rig.set_app("own", llm=found("whisper", "other"))
        rig.own_routes.add(TRANSCRIPTIONS)

        async def transcribe(model):
            files = {"file": ("a.wav", bytes(30_000))}
            response = await rig.http.post(
                TRANSCRIPTIONS, data={"model": model}, files=files, headers=KEY
            )
            return response.status_code

        assert await transcribe("other") == 403
        assert await transcribe(["ears", "other"]) == 400
        assert [await transcribe("ears"), await transcribe("ears")] == [200, 429]
        assert rig.counted(metrics.CALLER_TOKENS) == {("own", "whisper", "k", "input"): 31}


@on_uvloop
async def test_a_form_keeps_its_other_parts_when_its_model_is_replaced():
    audio = b"\r\n--c\r\n\r\n\xff"
    parts = [(b"model", b"alias"), (b'"file"; filename="a"', audio), (b'"language"', b"")]
    head = b"--b\r\ncontent-disposition: form-data; name="
    data = b"".join(b"%b%b\r\n\r\n%b\r\n" % (head, *part) for part in parts) + b"--b--\r\n"
    form = finish(bodies.read(data, b"multipart/form-data; boundary=b")).with_fields(model="real")

    async def receive():
        return {"type": "http.request", "body": form.data}

    scope = {"type": "http", "headers": [(b"content-type", form.content_type)]}
    async with Request(scope, receive).form() as parsed:
        assert (parsed.getlist("model"), parsed["language"]) == (["real"], "")
        assert await parsed["file"].read() == audio
    for size in range(len(data) - len("--\r\n")):
        assert finish(bodies.read(data[:size], form.content_type)).error.http_status == 400


def test_the_estimate_counts_bytes():
    chinese = bodies.Body(b"", {"messages": [{**HELLO[0], "content": "你好" * 100}]})
    assert finish(bodies.estimate_tokens(chinese)) == 150
