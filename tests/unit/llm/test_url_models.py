"""Models at URLs. tests/e2e/test_llama_cpp.py has a real server; this one can misbehave."""

import asyncio
import contextlib
import json
import ssl
from collections import Counter
from types import SimpleNamespace

import pytest
from aiohttp import web

from gateway.base.errors import UserError
from gateway.config.load import load
from gateway.config.schema import Config
from gateway.control.messages import ConfigUpdate
from gateway.control.records import APP, OPTIONS, ClusterOptions, Snapshot
from gateway.llm.catalog import problems
from gateway.telemetry import metrics
from tests.apps import scripted
from tests.support.authority import Authority
from tests.support.cluster import free_port
from tests.unit.agent.replica import until
from tests.unit.llm.rig import APIS, CHAT, key, serving
from tests.unit.rig import on_uvloop

BACKUP = {"aliases": {"smart": ["large", "hosted"], "cheap": ["hosted", "small"]}}


@contextlib.asynccontextmanager
async def provider(tls=None):
    """`answer`, if set, makes the response in place of the scripted model."""
    seen = SimpleNamespace(requests=[], bodies=[], ports=set(), answer=None, open=0)

    async def handle(request):
        seen.requests.append(request)
        seen.bodies.append(await request.read())
        seen.ports.add(request.transport.get_extra_info("peername")[1])
        seen.open += 1
        try:
            return await (seen.answer or generate)(request)
        finally:
            seen.open -= 1

    async def generate(request):
        body, private = await request.json(), {"set-cookie": "a=b", "openai-organization": "ours"}
        items = scripted.generate("chat", body)
        if not body.get("stream"):
            return web.json_response(await anext(items), headers=private)
        response = web.StreamResponse(headers={"content-type": "text/event-stream", **private})
        await response.prepare(request)
        async for item in items:
            await response.write(f"data: {json.dumps(item)}\n\n".encode())
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    app = web.Application(client_max_size=2**24)
    app.router.add_route("*", "/{path:.*}", handle)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    seen.url = f"http{'s' * bool(tls)}://127.0.0.1:{runner.addresses[0][1]}/api/v1"
    try:
        yield seen
    finally:
        await runner.cleanup()


def hosting(url, entry=None, **options):
    return serving(extra_models=[{"id": "hosted", "url": url, **(entry or {})}], **options)


def replying(status, text="", **headers):
    async def answer(_):
        return web.Response(status=status, text=text, headers=headers)

    return answer


@on_uvloop
async def test_all_three_apis_share_one_connection_and_only_our_key_goes_out(monkeypatch):
    monkeypatch.setenv("HOSTED_KEY", "theirs\n")
    entry, keys = {"model": "their-name", "secret_env": "HOSTED_KEY"}, [key("mine")]
    private = {"authorization": "Bearer mine", "cookie": "c=mine", "x-other": "mine"}
    async with provider() as seen, hosting(f"{seen.url}?version=1", entry, keys=keys) as rig:
        for api in APIS:
            for stream in (False, True):
                response = await rig.ask("hosted", api, key="mine", headers=private, stream=stream)
                assert response.is_success and "w2" in response.text
                assert not {"set-cookie", "openai-organization"} & {*response.headers}
        for request, body in zip(seen.requests, seen.bodies, strict=True):
            assert request.path_qs == f"/api{CHAT}?version=1"
            assert request.headers["authorization"] == "Bearer theirs"
            assert "mine" not in f"{request.headers}{body}" and "cookie" not in request.headers
            assert json.loads(body)["model"] == "their-name"
        assert len(seen.ports) == 1
        assert rig.counted(metrics.CALLER_TOKENS) == {
            ("hosted", "hosted", "mine", "input"): 6 * 7,
            ("hosted", "hosted", "mine", "output"): 6 * 3,
        }


@pytest.mark.parametrize("size", [10, 1_000_000])
@on_uvloop
async def test_the_connection_that_carried_a_500_is_not_used_again(size):
    async with provider() as seen, hosting(seen.url) as rig:
        seen.answer = replying(500, "x" * size)
        assert (await rig.ask("hosted")).status_code == 500
        seen.answer = None
        assert [(await rig.ask("hosted")).status_code for _ in range(2)] == [200, 200]
        assert len(seen.ports) == 2


@on_uvloop
async def test_it_has_the_guards_and_limits_of_any_model():
    keys = [key("narrow", apps=["one"]), key("poor", tokens_per_minute=5, models=["hosted"])]
    async with provider() as seen, hosting(seen.url, keys=keys) as rig:
        assert (await rig.ask("hosted")).status_code == 401
        assert (await rig.ask("hosted", key="narrow")).status_code == 404
        assert (await rig.ask("hosted:adapter", key="poor")).status_code == 403
        assert await rig.listed(key="narrow") == ["small", "tiny"]
        assert await rig.listed(key="poor") == ["hosted"]
        assert [(await rig.ask("hosted", key="poor")).status_code for _ in "12"] == [200, 429]
        assert len(seen.requests) == 1


@pytest.mark.parametrize(
    ("is_llama_cpp", "reports", "counted", "estimated"),
    [(True, [3, 5], 8, 0), (True, [3], 6, 6), (False, [8], 8, 0), (False, [3, 8], 8, 0)],
    ids=["llama.cpp's stream", "llama.cpp's whole answer", "a total", "a running total"],
)
@on_uvloop
async def test_every_choice_is_counted(is_llama_cpp, reports, counted, estimated):
    def chunk(count):
        timings = {"timings": {"predicted_n": count}} if is_llama_cpp else {}
        usage = {"completion_tokens": count, "prompt_tokens": 28}
        return json.dumps({"choices": [], "usage": usage, **timings})

    async with provider() as seen, hosting(seen.url) as rig:
        if stream := len(reports) > 1:
            events = "".join(f"data: {chunk(count)}\n\n" for count in reports)
            seen.answer = replying(200, events, **{"content-type": "text/event-stream"})
        else:
            seen.answer = replying(200, chunk(*reports))
        assert (await rig.ask("hosted", n=2, stream=stream)).is_success
        labels, totals = ("hosted", "hosted", ""), rig.counted(metrics.CALLER_TOKENS)
        assert totals == {(*labels, "input"): 28, (*labels, "output"): counted}
        assert rig.counted(metrics.ESTIMATED_TOKENS).total() == estimated


@on_uvloop
async def test_a_choice_that_llama_cpp_never_reports_costs_its_chunks():
    report = {"choices": [], "usage": {"completion_tokens": 3}, "timings": {"predicted_n": 3}}
    chunks = [report, *[{"choices": [{"index": 1, "delta": {"content": "a"}}]}] * 100]
    events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    async with provider() as seen, hosting(seen.url) as rig:
        seen.answer = replying(200, events, **{"content-type": "text/event-stream"})
        await rig.ask("hosted", n=2, stream=True)
        assert rig.counted(metrics.CALLER_TOKENS)["hosted", "hosted", "", "output"] == 100


@pytest.mark.parametrize("size", [10, 600_000])
@on_uvloop
async def test_the_server_sees_one_model_whatever_the_body_repeats(size):
    data = b'{"model": "dear", "user": "%b", "model": "hosted"}' % (b"x" * size)
    async with provider() as seen, hosting(seen.url) as rig:
        assert (await rig.http.post(CHAT, content=data)).is_success
        assert b"dear" not in seen.bodies[0]


@pytest.mark.parametrize("policy", [{}, {"via": "proxy"}, {"openai": "ingress"}])
@on_uvloop
async def test_with_an_app_it_is_also_under_that_prefix(policy):
    async with provider() as seen, hosting(seen.url, {"app": "one"}, apps={"one": policy}) as rig:
        for api in APIS:
            assert (await rig.ask("hosted", api, "/one")).is_success
        assert len(seen.requests) == 3 and not rig.ingress_paths


@pytest.mark.parametrize("loss", ["no replica", "dead replica", "no table"])
@on_uvloop
async def test_it_backs_up_a_cluster_that_is_down(loss):
    absent = ["two"] * (loss == "no replica")
    async with provider() as seen, hosting(seen.url, llm=BACKUP, absent=absent) as rig:
        if loss == "dead replica":
            rig.replicas["two"].agent._listener.close()
        elif loss == "no table":
            rig.plane.change([(APP, "one", None), (APP, "two", None), (OPTIONS, None, None)])
        assert (await rig.ask("smart")).json()["model"] == "hosted"
        assert not rig.calls


@pytest.mark.parametrize(
    ("status", "seen_as"), [(307, 502), (401, 502), (402, 402), (404, 404), (429, 429), (503, 503)]
)
@on_uvloop
async def test_a_failing_server_fails_over_and_no_redirect_is_followed(status, seen_as):
    async with provider() as seen, hosting(seen.url, llm=BACKUP) as rig:
        seen.answer = replying(status, "sk-abc is wrong", location=f"{seen.url}/elsewhere")
        response = await rig.ask("hosted")
        assert response.status_code == seen_as and ("sk-abc" in response.text) == (seen_as != 502)
        assert (await rig.ask("cheap")).json()["model"] == "small"
        assert len(seen.requests) == 2


@pytest.mark.parametrize("first", [b"", b'data: {"error": {"message": "no", "code": 500}}\n\n'])
@on_uvloop
async def test_a_stream_that_fails_after_its_head_and_before_a_token_fails_over(first):
    async def answer(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(first)
        await asyncio.sleep(0.02)
        request.transport.abort()
        return response

    async with provider() as seen, hosting(seen.url, llm=BACKUP) as rig:
        seen.answer = answer
        text = (await rig.ask("cheap", stream=True)).text
        assert "w2" in text and "error" not in text


@on_uvloop
async def test_a_client_that_leaves_stops_the_generation(tmp_path):
    async with provider() as seen, hosting(seen.url) as rig:
        sent = {"model": "hosted", "stream": True, "script": {"gate": str(tmp_path / "never")}}
        async with rig.http.stream("POST", CHAT, json=sent):
            assert seen.open == 1
        await until(lambda: not seen.open)


@on_uvloop
async def test_a_slow_client_holds_the_server_back():
    sent = 0

    async def flood(request):
        nonlocal sent
        response = web.StreamResponse()
        await response.prepare(request)
        for sent in range(1, 65):  # noqa: B007
            await response.write(bytes(2**20))
        return response

    async with provider() as seen, hosting(seen.url) as rig:
        seen.answer = flood
        async with rig.http.stream("POST", CHAT, json={"model": "hosted"}) as response:
            await asyncio.sleep(0.3)
            assert sent < 48
            assert sum([len(piece) async for piece in response.aiter_raw()]) == 64 * 2**20


@on_uvloop
async def test_a_list_is_balanced_and_a_dead_url_loses_no_request():
    dead = f"http://127.0.0.1:{free_port()}/v1"
    async with provider() as one, provider() as two, hosting([dead, one.url, two.url]) as rig:
        asked = (rig.ask("hosted", script={"first": 0.05}) for _ in range(30))
        assert Counter(r.status_code for r in await asyncio.gather(*asked)) == {200: 30}
        assert min(len(one.requests), len(two.requests)) >= 5
    async with hosting(dead) as rig:
        responses = await asyncio.gather(*(rig.ask("hosted") for _ in range(3)))
        assert all(r.status_code == 503 and "cannot be reached" in r.text for r in responses)


@on_uvloop
async def test_max_per_replica_and_the_queue_timeout_hold_for_a_url():
    options = {"apps": {"hosted": {"max_per_replica": 1}}, "limits": {"queue_timeout": "50ms"}}
    async with provider() as seen, hosting(seen.url, **options) as rig:
        asked = (rig.ask("hosted", script={"first": 0.5}) for _ in range(3))
        assert sorted(r.status_code for r in await asyncio.gather(*asked)) == [200, 503, 503]


@pytest.mark.parametrize("is_trusted", [True, False])
@on_uvloop
async def test_https_verifies_the_server(is_trusted, tmp_path, monkeypatch):
    authority, tls = Authority(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*authority.issue("server"))
    monkeypatch.setenv(
        "SSL_CERT_FILE", str((authority if is_trusted else Authority(tmp_path, "x")).ca)
    )
    async with provider(tls) as seen, hosting(seen.url) as rig:
        assert (await rig.ask("hosted")).status_code == (200 if is_trusted else 503)
        assert len(seen.requests) == is_trusted


@on_uvloop
async def test_a_reload_adds_and_removes_one():
    async with provider() as seen, serving() as rig:
        rig.plane.tell(ConfigUpdate({"models": [{"id": "new", "url": seen.url}]}, {}))
        assert (await rig.ask("new")).is_success
        rig.plane.tell(ConfigUpdate({}, {}))
        assert (await rig.ask("new")).status_code == 404


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("url: 'http://127.0.0.1/v1', secret_env: NOT_SET", "unset or empty"),
        ("url: 'http://127.0.0.1/v1', server: S", "give either"),
        ("url: 'http://127.0.0.1/v1/chat/completions'", "base of the API"),
        ("url: 'http://me:secret@127.0.0.1/v1'", "password"),
        ("app: a, server: S, model: other", "need url"),
        ("server: S", "give app"),
    ],
)
def test_a_wrong_entry_says_what_to_correct(entry, message):
    with pytest.raises(UserError, match=message):
        load("gateway.yaml", f"models: [{{id: m, {entry}}}]".encode())


def test_the_status_does_not_look_for_it_in_the_cluster():
    config = Config.model_validate({"models": [{"id": "hosted", "url": "http://localhost/v1"}]})
    assert problems(config, Snapshot(ClusterOptions())) == []
