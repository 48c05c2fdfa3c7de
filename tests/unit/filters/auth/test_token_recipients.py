"""Who gets to see a caller's token, and under which name the caller is known."""

import asyncio
import time

import pytest

from gateway.control.messages import KeysFetched, ProviderKeys, WantKeys
from gateway.telemetry import access_log
from tests.apps.plugins import Faulty
from tests.support.provider import Provider, Signer, key_set
from tests.unit.agent.replica import on_a_loop, until
from tests.unit.filters.auth.issuer import ISSUER, SIGNER, SOURCE, issuer, plane_with_tokens
from tests.unit.llm.rig import serving
from tests.unit.rig import ADMITTED, TRICKLE, Plane, ask, decided, key, verdict

TOKEN = SIGNER.token()
CARRIERS = {"authorization": f"Bearer {TOKEN}", "x-api-key": TOKEN, "cookie": f"a=1; token={TOKEN}"}
OPEN, GUARDED, ASKING = {"auth": "none"}, {}, {"keep_token": True}


def plane_for(**apps):
    plane = Plane({"jwt": [issuer(cookie="token")], "keys": [key("a")], "apps": apps}, tuple(apps))
    plane.tell(ProviderKeys({SOURCE: key_set(SIGNER)}))
    return plane


def copies_of_the_token(request):
    return sum(value.count(TOKEN.encode()) for _, value in request.headers)


@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize(
    ("app", "keeps"), [(OPEN, 1), (ASKING, 1), (GUARDED, 0), (OPEN | {"keep_token": False}, 0)]
)
@on_a_loop
async def test_an_open_application_keeps_the_token_and_a_guarded_one_can_ask(app, keeps, carrier):
    plane = plane_for(app=app)
    for _ in ("checked", "remembered"):
        request = ask(plane, {carrier: CARRIERS[carrier]}).request
        assert (request.caller.name, copies_of_the_token(request)) == ("ada", keeps)
        assert (request.header(carrier.encode()) == CARRIERS[carrier].encode()) == keeps
    assert ask(plane, {"x-api-key": "a"}).request.header(b"x-api-key") is None


@pytest.mark.parametrize("carrier", ["authorization", "cookie"])
@on_a_loop
async def test_an_authentication_service_gets_the_token_and_its_application_does_not(carrier):
    with Provider() as service:
        plane = plane_for(app={"forward_auth": service.forward_auth()})
        session = f"session={service.session('ada')}"
        sent = {carrier: CARRIERS[carrier]}
        sent["cookie"] = "; ".join([session, *filter(None, [sent.get("cookie")])])
        client = ask(plane, sent)
        assert await decided(client) == ADMITTED
        assert service.questions[0][carrier] == sent[carrier]
        assert copies_of_the_token(client.request) == 0
        await plane.close()


@pytest.mark.parametrize("way", ["split", "mirror"])
@pytest.mark.parametrize(
    ("source", "target", "keeps"),
    [(OPEN, OPEN, 1), (OPEN, GUARDED, 0), (GUARDED, OPEN, 0), (GUARDED, ASKING, 1)],
)
@on_a_loop
async def test_a_split_or_a_mirror_spreads_the_token_no_further(way, source, target, keeps):
    plane = plane_for(app=source | {way: {"next": 100}}, next=target)
    client = ask(plane, {"authorization": CARRIERS["authorization"]})
    client.stream.start()
    copies = [copy.exchange.request for copy in plane.policies._mirrors.open]
    (request,) = [each for each in (client.request, *copies) if each.info.app == "next"]
    assert copies_of_the_token(request) == keeps


@on_a_loop
async def test_callers_of_two_issuers_are_never_one_caller():
    other = Signer("https://other.example.com")
    limits = {"requests_per_second": TRICKLE, "burst": 1, "max_concurrent": 1}
    members = {"acme": [f"{ISSUER}#ada"], "initech": [f"{other.issuer}#ada"], "keys": ["ada"]}
    tenants = {"use": "examples.plugins.tenants:Tenants", "with": {"members": members}}
    plane = plane_with_tokens(
        issuer(**limits),
        issuer(issuer=other.issuer, **limits),
        signers=(SIGNER, other),
        apps={"app": {"filters": [tenants]}},
    )
    clients = [ask(plane, signer.bearer("ada")) for signer in (SIGNER, other)]
    assert [await decided(client) for client in clients] == [ADMITTED] * 2
    requests = [client.request for client in clients]
    assert [request.header(b"x-tenant") for request in requests] == [b"acme", b"initech"]
    assert [r.caller.label for r in requests] == [*members["acme"], *members["initech"]]
    lines = [access_log._fields(request, 0, None) for request in requests]
    assert [(f["key"], f["issuer"]) for f in lines] == [("ada", ISSUER), ("ada", other.issuer)]


@on_a_loop
async def test_with_one_issuer_a_plug_in_gets_the_bare_name(monkeypatch):
    seen = []
    monkeypatch.setattr(Faulty, "on_request", lambda _, r: seen.append((r.caller, r.issuer)))
    apps = {"app": {"filters": [{"use": "tests.apps.plugins:Faulty"}]}}
    plane = plane_with_tokens(issuer(require={"a": "b"}), issuer(), keys=[key("a")], apps=apps)
    for headers in (SIGNER.bearer("ada"), {"x-api-key": "a"}):
        assert await decided(ask(plane, headers)) == ADMITTED
    assert seen == [("ada", ISSUER), ("a", None)]


@pytest.mark.parametrize(("name", "sub"), [("team a", "team a"), (f"{ISSUER}#ada", "ada")])
@on_a_loop
async def test_no_spelling_of_a_tokens_caller_is_a_keys_name(name, sub):
    plane = plane_with_tokens(issuer(), issuer(issuer="other"), keys=[key(name)])
    assert verdict(plane, SIGNER.bearer(sub)) == 403


@pytest.mark.parametrize(
    ("headers", "status", "error"),
    [
        ({}, 401, b""),
        ({"authorization": "Basic YTpi"}, 401, b""),
        ({"authorization": "Bearer wrong"}, 401, b', error="invalid_token"'),
        (SIGNER.bearer(exp=1), 401, b', error="invalid_token"'),
        (SIGNER.bearer(aud="other"), 401, b', error="invalid_token"'),
        (SIGNER.bearer(scope="read"), 403, b', error="insufficient_scope"'),
        ({"x-api-key": "a"}, 403, b', error="insufficient_scope"'),
    ],
)
@on_a_loop
async def test_challenges_follow_rfc_6750(headers, status, error):
    plane = plane_with_tokens(issuer(require={"scope": "write"}), keys=[key("a", apps=["other"])])
    client = ask(plane, headers)
    assert client.status == status
    assert client.headers[b"www-authenticate"] == b'Bearer realm="gateway"' + error


@on_a_loop
async def test_the_root_routes_wait_for_a_new_key_and_ask_each_application_about_the_token():
    config = {"jwt": [issuer()], "apps": {"one": OPEN}}
    async with serving(**config) as rig:
        plane, requests, finished = rig.plane, [], rig.plane.recorder.finished
        plane.recorder.finished = lambda r, *rest: (requests.append(r), finished(r, *rest))
        plane.tell(ProviderKeys({SOURCE: key_set()}))
        headers = {"authorization": CARRIERS["authorization"]}
        first = asyncio.ensure_future(rig.ask("large", headers=headers))
        await until(lambda: WantKeys(SOURCE) in plane.reports)
        plane.tell(ProviderKeys({SOURCE: key_set(SIGNER)}))
        plane.tell(KeysFetched(SOURCE, time.monotonic(), True))
        answers = [await first, await rig.ask("small", headers=headers)]
        assert [answer.status_code for answer in answers] == [200, 200]
        assert [(r.info.app, copies_of_the_token(r)) for r in requests] == [("two", 0), ("one", 1)]
