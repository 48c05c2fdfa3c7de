"""Tokens a minute, and what one client's body may cost the others."""

import asyncio
import json
import tracemalloc

import pytest

from gateway.llm import body
from gateway.llm.errors import Refusal
from gateway.telemetry import metrics
from tests.unit.agent.replica import until
from tests.unit.llm.rig import APIS, CHAT, HELLO, MESSAGES, key, request_for, serving
from tests.unit.llm.steps import finish
from tests.unit.llm.test_root import found
from tests.unit.rig import on_uvloop

LIMITED = [key("k", tokens_per_minute=600)]
KEY = [(b"x-api-key", b"k")]


def begin(rig, path=CHAT, headers=()):
    client = rig.plane.open(path, "POST", headers)
    client.stream.start()
    return client


@pytest.mark.parametrize(("bound", "admitted"), [({"max_tokens": 1000}, 1), ({}, 4)])
@pytest.mark.parametrize("path", [CHAT, f"/one{CHAT}", MESSAGES])
@on_uvloop
async def test_requests_that_come_together_cannot_all_pass(path, bound, admitted):
    async with serving(keys=LIMITED) as rig:
        clients = [begin(rig, path, KEY) for _ in range(100)]
        data = json.dumps(request_for(CHAT, "small", **bound)).encode()
        for client in clients:
            client.stream.on_request_body(data, True)
        await asyncio.gather(*(client.ended.wait() for client in clients))
        statuses = sorted(client.status for client in clients)
        assert statuses == [200] * admitted + [429] * (100 - admitted)


@pytest.mark.parametrize("api", APIS)
@on_uvloop
async def test_what_was_reserved_and_not_used_comes_back(api):
    bound = {"max_output_tokens" if "responses" in api else "max_tokens": 400}
    async with serving(keys=LIMITED) as rig:
        for _ in range(5):
            headers = (await rig.ask("small", api, key="k", **bound)).raise_for_status().headers
        assert headers["x-ratelimit-limit-tokens"] == "600"
        assert 150 < int(headers["x-ratelimit-remaining-tokens"]) < 200
        assert rig.counted(metrics.CALLER_TOKENS) == {
            ("one", "small", "k", "input"): 35,
            ("one", "small", "k", "output"): 15,
        }


@pytest.mark.parametrize("end", ["%0A", "/", "%20", ";a=b"])
@pytest.mark.parametrize("mode", ["auto", "ingress"])
@on_uvloop
async def test_no_spelling_of_the_path_escapes_the_meter(mode, end):
    async with serving(keys=LIMITED, apps={"one": {"openai": mode}}) as rig:
        first = await rig.ask("small", CHAT + "%0A", "/one", "k", script={"tokens": 2000})
        assert first.is_success
        assert (await rig.ask("small", CHAT + end, "/one", "k")).status_code == 429
        assert (await rig.ask("small", "//v1/./Chat/completions", "/one", "k")).status_code == 429


@on_uvloop
async def test_a_clients_text_is_never_a_label():
    async with serving({"own": []}, apps={"own": {"openai": "ingress"}}) as rig:
        assert (await rig.ask("anything", prefix="/own")).is_success
        assert rig.counted(metrics.CALLER_REQUESTS) == {("own", "", "", "200"): 1}


@pytest.mark.parametrize("prefix", ["", "/one"])
@on_uvloop
async def test_unfinished_uploads_are_shed_before_a_small_chat(prefix):
    async with serving(limits={"max_queued_bytes": 40_000}) as rig:
        hoarders = [begin(rig, prefix + CHAT) for _ in range(4)]
        for client in hoarders:
            client.stream.on_request_body(bytes(10_000), False)
        assert (await rig.ask("small", prefix=prefix)).is_success
        assert [client.status for client in hoarders].count(503) == 1
        for client in hoarders:
            client.stream.on_client_gone()


def nested_lists(size):
    return b'{"messages":[%s[]],"model":"small"}' % (b"[]," * (size // 3))


def test_a_huge_body_is_routed_in_less_memory_than_its_size():
    data = nested_lists(60_000_000)
    tracemalloc.start()
    try:
        fields = finish(body.read(data)).fields
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert fields["model"] == "small" and peak < len(data) / 4


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
def test_a_body_of_too_many_values_is_never_built(start):
    with pytest.raises(Refusal) as caught:
        finish(body.read_whole(finish(body.read(start + nested_lists(3_000_000)))))
    assert caught.value.failure.http_status == 413


@on_uvloop
async def test_other_requests_run_while_a_large_one_is_translated():
    messages = [{"role": "user", "content": [{"type": "text", "text": "a"}]}] * 40_000
    async with serving() as rig:
        client, turns = begin(rig, MESSAGES), 0
        client.stream.on_request_body(
            json.dumps({"model": "small", "messages": messages}).encode(), True
        )
        while client.stream.upstream is None and not client.ended.is_set():
            turns += 1
            await asyncio.sleep(0)
        await client.ended.wait()
        assert client.status == 200 and turns > 3
        assert rig.bodies[0]["messages"][0]["content"].count("a") == len(messages)


@pytest.mark.parametrize("padding", [0, body.SMALL], ids=["small", "large"])
@pytest.mark.parametrize(
    "spell",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("null", "NaN").encode(),
        lambda text: text.replace("null", "1" * 30).encode(),
        lambda text: text.replace("null", r'"\ud83d"').encode(),
        lambda text: text.replace("true", '"true"').encode(),
        lambda text: text.replace('"model"', r'"model": "other", "mod\u0065l"').encode(),
    ],
    ids=["BOM", "UTF-16", "NaN", "long integer", "half a pair", "stream as text", "model twice"],
)
@on_uvloop
async def test_any_body_that_rays_ingress_takes_is_taken(spell, padding):
    fields = {"model": "m", "messages": HELLO, "stream": True, "seed": None, "user": "x" * padding}
    async with serving({"ray": []}) as rig:
        rig.set_app("ray", llm=found("m"))
        response = await rig.http.post(CHAT, content=spell(json.dumps(fields)))
        assert response.text.endswith("[DONE]\n\n") and rig.bodies[0]["stream"] is True


@on_uvloop
async def test_rays_setting_bounds_the_wait_for_a_first_item():
    async with serving({"ray": []}) as rig:
        rig.set_app("ray", llm=found("m", timeout=0.05))
        response = await rig.ask("m", script={"first": 40})
        assert response.status_code == 408 and "0.05 s" in response.text


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
@on_uvloop
async def test_prefill_is_the_replicas_time(path):
    pair = {"id": "pair", "app": "one", "prefill": "Model", "decode": "Model"}
    async with serving({"one": []}, extra_models=[pair]) as rig:
        rig.scripts["pair"] = {"prefill": 0.2}
        client = begin(rig, path)
        client.stream.on_request_body(json.dumps(request_for(CHAT, "pair")).encode(), True)
        await until(client.ended.is_set)
        info = client.request.info
        assert info.replica_seconds > 0.19 and info.log_fields["prefill_duration_ms"] > 190
        assert (info.log_fields["model"], len(rig.calls)) == ("pair", 2)
