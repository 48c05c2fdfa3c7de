import base64
import json
import time

import jwt
import pytest

from gateway.base.request import WEBSOCKET
from gateway.control.messages import ConfigUpdate, KeysFetched, ProviderKeys, Shares
from gateway.filters.auth import authentication
from gateway.filters.auth import jwt as tokens
from tests.support.provider import AUDIENCE, Signer, key_set
from tests.unit.agent.replica import on_a_loop
from tests.unit.filters.auth.issuer import ISSUER, SIGNER, SOURCE, issuer, plane_with_tokens
from tests.unit.rig import ADMITTED, TRICKLE, Plane, ask, key, verdict

CLAIMS = {"iss": ISSUER, "aud": AUDIENCE, "sub": "ada", "exp": 4e9}


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def part(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")


def signed_by_a_stranger():
    stranger = Signer(ISSUER)
    stranger.id = SIGNER.id
    return stranger.token()


@pytest.mark.parametrize("algorithm", ["RS256", "ES256", "EdDSA"])
@on_a_loop
async def test_the_application_gets_the_callers_name_and_not_the_token(algorithm):
    signer = Signer(ISSUER, algorithm)
    plane = plane_with_tokens(signers=(SIGNER, signer))
    sent = signer.bearer("Zoë\r\n") | {"x-gateway-issuer": "forged", "x-request-id": "1"}
    for _ in ("checked", "remembered"):
        client = ask(plane, sent)
        assert client.status is None
        assert sorted(client.request.headers) == [
            (b"x-gateway-issuer", ISSUER.encode()),
            (b"x-gateway-key-name", b"Zo%C3%AB%0D%0A"),
            (b"x-request-id", b"1"),
        ]


WRONG = {
    "another audience": lambda: SIGNER.token(aud="other"),
    "no aud claim": lambda: SIGNER.token(aud=None),
    "issuer is not known": lambda: SIGNER.token(iss=ISSUER + "/"),
    "has expired": lambda: SIGNER.token(exp=time.time() - 1),
    "no exp claim": lambda: SIGNER.token(exp=None),
    "exp claim is not a time": lambda: SIGNER.token(exp="4000000000"),
    "time has not come": lambda: SIGNER.token(nbf=time.time() + 3600),
    "does not name a caller": lambda: SIGNER.token(sub=None),
    "too long": lambda: SIGNER.token(padding="x" * 20_000),
    "malformed": lambda: "eyJ.x.y",
    "none of its issuer's keys": signed_by_a_stranger,
    "keys signed it": lambda: f"{part({'alg': 'none'})}.{part(CLAIMS)}.",
    "issuer's keys signed it": lambda: jwt.encode(CLAIMS, SIGNER.public["x"], "HS256"),
}


@pytest.mark.parametrize("why", WRONG)
@on_a_loop
async def test_a_wrong_token_is_told_why(why):
    client = ask(plane_with_tokens(), bearer(WRONG[why]()))
    assert client.status == 401
    assert why in client.body.decode()


@pytest.mark.parametrize("odd", [None, 1, [], {}, [[]], "", True, 1e400, 10**400])
@on_a_loop
async def test_no_type_in_a_token_breaks_the_check(odd):
    plane, signature = plane_with_tokens(), SIGNER.token().rpartition(".")[2]
    for name in ("alg", "kid", "crit", "b64"):
        forged = f"{part({'alg': 'ES256', name: odd})}.{part(CLAIMS)}.{signature}"
        assert verdict(plane, bearer(forged)) == 401
    for name in (*CLAIMS, "nbf", "iat", "jti"):
        payload = json.dumps(CLAIMS | {name: odd}).encode()
        signed = jwt.PyJWS().encode(payload, SIGNER.key, "ES256")
        assert verdict(plane, bearer(signed)) in (401, ADMITTED)


@pytest.mark.parametrize(
    ("require", "claims", "expected"),
    [
        ({"groups": "ml"}, {"groups": ["web", "ml"]}, ADMITTED),
        ({"groups": "ml"}, {"groups": "ml"}, ADMITTED),
        ({"groups": "ml"}, {"groups": "html"}, 403),
        ({"groups": "ml"}, {"groups": "not ml"}, 403),
        ({"groups": "ml"}, {}, 403),
        ({"groups": ["ml", "ops"]}, {"groups": ["ml"]}, 403),
        ({"scope": "write"}, {"scope": "read write"}, ADMITTED),
        ({"realm.roles": "ml"}, {"realm": {"roles": ["ml"]}}, ADMITTED),
        ({"https://example.com/role": "ml"}, {"https://example.com/role": "ml"}, ADMITTED),
        ({"email_verified": "true"}, {"email_verified": True}, ADMITTED),
        ({"email_verified": "true"}, {"email_verified": False}, 403),
    ],
)
@on_a_loop
async def test_required_claims(require, claims, expected):
    assert verdict(plane_with_tokens(issuer(require=require)), SIGNER.bearer(**claims)) == expected


@on_a_loop
async def test_the_first_entry_that_accepts_a_token_gives_its_rights():
    plane = plane_with_tokens(issuer(require={"groups": "ml"}), issuer(apps=["other"]))
    assert verdict(plane, SIGNER.bearer(groups="ml")) == ADMITTED
    assert verdict(plane, SIGNER.bearer(groups="web")) == 403


@on_a_loop
async def test_a_token_cannot_pass_for_a_key():
    assert verdict(plane_with_tokens(keys=[key("admin")]), SIGNER.bearer("admin")) == 403


@on_a_loop
async def test_a_token_is_verified_once_and_remembered_until_it_expires(monkeypatch):
    plane, headers = plane_with_tokens(), SIGNER.bearer(exp=(end := time.time() + 100))
    assert verdict(plane, headers) == ADMITTED
    monkeypatch.delattr(jwt, "decode")
    assert verdict(plane, headers) == verdict(plane, headers, address="10.0.0.1") == ADMITTED
    monkeypatch.setattr(time, "time", lambda: end)
    assert verdict(plane, headers) == 401


@on_a_loop
async def test_the_caches_are_bounded(monkeypatch):
    monkeypatch.setattr(tokens, "MAX_CACHED", 5)
    monkeypatch.setattr(authentication, "MAX_RECENT", 5)
    plane = plane_with_tokens(issuer(requests_per_second=1))
    assert {verdict(plane, SIGNER.bearer(f"user-{n}")) for n in range(50)} == {ADMITTED}
    # A caller's limit lives as long as either cache has the caller.
    assert 5 <= len(plane.policies.take_demand()) <= 10


@on_a_loop
async def test_withdrawing_a_key_or_an_entry_ends_the_tokens_that_were_remembered():
    plane, headers = plane_with_tokens(), SIGNER.bearer()
    assert verdict(plane, headers) == ADMITTED
    plane.tell(ProviderKeys({SOURCE: key_set(Signer(ISSUER))}))
    client = ask(plane, headers)
    plane.tell(KeysFetched(SOURCE, time.monotonic(), True))
    assert client.status == 401
    plane.tell(ProviderKeys({SOURCE: key_set(SIGNER)}))
    plane.tell(ConfigUpdate({"jwt": [issuer(priority="low")]}, {}))
    assert verdict(plane, headers) == ADMITTED
    plane.tell(ConfigUpdate({"jwt": [issuer(audience="other")]}, {}))
    assert verdict(plane, headers) == 401


@on_a_loop
async def test_tokens_get_503_until_the_first_keys_have_come():
    assert verdict(Plane({"jwt": [issuer()]}), SIGNER.bearer()) == 503


@on_a_loop
async def test_limits_belong_to_the_caller_and_not_to_the_token():
    plane = plane_with_tokens(issuer(requests_per_second=TRICKLE, burst=2))
    assert [verdict(plane, SIGNER.bearer(jti=n)) for n in "abc"] == [ADMITTED, ADMITTED, 429]
    assert verdict(plane, SIGNER.bearer("bob")) == ADMITTED


@on_a_loop
async def test_a_callers_limit_is_shared_under_a_name_that_hides_the_caller():
    plane = plane_with_tokens(issuer(requests_per_second=TRICKLE, burst=101))

    def burst():
        client = ask(plane, SIGNER.bearer("ada.lovelace"))
        client.stream.respond(200)
        return client.headers[b"x-ratelimit-limit-requests"]

    assert burst() == b"101"
    (name,) = plane.policies.take_demand()
    assert "lovelace" not in name
    plane.tell(Shares({name: 0.5}))
    assert burst() == b"51"
    plane.tell(Shares({}))
    assert burst() == b"101"


@on_a_loop
async def test_metrics_name_a_bounded_number_of_callers():
    plane = plane_with_tokens()
    labels = [ask(plane, SIGNER.bearer(f"user-{n}")).request.caller.label for n in range(210)]
    assert labels == [f"user-{n}" for n in range(200)] + [ISSUER] * 10


OWN, FRIEND, OTHER = "http://app.example.com", "http://ui.example.com", "http://other.example.com"
CROSS = {"sec-fetch-site": "cross-site"}


@pytest.mark.parametrize(
    ("method", "headers", "expected"),
    [
        ("POST", {}, ADMITTED),
        ("POST", {"sec-fetch-site": "same-origin", "origin": OWN}, ADMITTED),
        ("POST", {"origin": OWN}, ADMITTED),
        ("POST", {**CROSS, "origin": FRIEND}, ADMITTED),
        ("GET", {**CROSS, "sec-fetch-dest": "document"}, ADMITTED),
        ("POST", {**CROSS, "sec-fetch-dest": "document", "origin": OTHER}, 403),
        ("POST", {"sec-fetch-site": "same-site", "origin": OTHER}, 403),
        ("GET", {**CROSS, "sec-fetch-dest": "image"}, 403),
        ("GET", {**CROSS, "sec-fetch-dest": "iframe"}, 403),
        ("POST", {"origin": "null"}, 403),
        ("POST", {"origin": OWN + ":81"}, 403),
        ("GET", {"referer": OTHER + "/page"}, 403),
    ],
)
@on_a_loop
async def test_another_site_cannot_use_the_cookie(method, headers, expected):
    cors = {"origins": [FRIEND], "credentials": True}
    plane = plane_with_tokens(issuer(cookie="token"), apps={"app": {"cors": cors}})
    own = {"host": "app.example.com", "cookie": f"a=1; token={SIGNER.token()}; b=2"}
    assert verdict(plane, own) == ADMITTED
    client = ask(plane, own | headers, method=method)
    assert (client.status or ADMITTED) == expected
    assert client.request.header(b"cookie") == b"a=1; b=2"


@pytest.mark.parametrize(("origin", "expected"), [(OWN, ADMITTED), (OTHER, 403)])
@on_a_loop
async def test_nor_on_a_websocket(origin, expected):
    headers = {"host": "app.example.com", "cookie": f"token={SIGNER.token()}", "origin": origin}
    plane = plane_with_tokens(issuer(cookie="token"))
    assert verdict(plane, headers, protocol=WEBSOCKET) == expected
