"""A key's expiry and limits, and the throttle on wrong credentials."""

import time
from datetime import datetime, timezone

import pytest

from gateway.control.messages import ConfigUpdate
from gateway.filters.auth import authentication
from tests.unit.agent.replica import on_a_loop
from tests.unit.filters.auth.issuer import SIGNER, plane_with_tokens
from tests.unit.rig import ADMITTED, TRICKLE, Plane, ask, key, verdict


@pytest.fixture(autouse=True)
def no_forgiveness(monkeypatch):
    monkeypatch.setattr(authentication, "PER_SECOND", TRICKLE)


def sent(secret):
    return {"x-api-key": secret}


@pytest.mark.parametrize(
    ("expires", "end"), [("2027-06-30", (7, 1, 0)), ("2027-06-30T17:00+02:00", (6, 30, 15))]
)
@on_a_loop
async def test_a_key_expires_without_a_reload(monkeypatch, expires, end):
    plane = Plane({"keys": [key("a", expires=expires)]})
    last = datetime(2027, *end, tzinfo=timezone.utc).timestamp()
    monkeypatch.setattr(time, "time", lambda: last - 1)
    assert verdict(plane, sent("a")) == ADMITTED
    monkeypatch.setattr(time, "time", lambda: last)
    assert {ask(plane, sent("a")).body for _ in range(30)} == {b"The key has expired."}


@on_a_loop
async def test_max_concurrent_counts_open_requests_however_they_end():
    plane = Plane({"keys": [key("a", max_concurrent=2), key("b", max_concurrent=2)]})
    first, second = ask(plane, sent("a")), ask(plane, sent("a"))
    assert (verdict(plane, sent("a")), verdict(plane, sent("b"))) == (429, ADMITTED)
    plane.tell(ConfigUpdate({"keys": [key("a", max_concurrent=2)]}, {"a": 0}))
    assert verdict(plane, sent("a")) == 429
    first.stream.on_client_gone()
    second.stream.respond(200)
    assert [ask(plane, sent("a")).status for _ in range(3)] == [None, None, 429]


@on_a_loop
async def test_responses_say_what_is_left_of_the_rate():
    plane = Plane({"keys": [key("a", requests_per_second=0.0001, burst=2)]})
    clients = [ask(plane, sent("a"))]
    clients[0].stream.respond(200, [(b"X-RateLimit-Limit-Requests", b"999")])
    clients += [ask(plane, sent("a")), ask(plane, sent("a"))]
    first, refused = clients[0].headers, clients[2].headers
    assert b"X-RateLimit-Limit-Requests" not in first
    assert first[b"x-ratelimit-limit-requests"] == b"2"
    assert [h[b"x-ratelimit-remaining-requests"] for h in (first, refused)] == [b"1", b"0"]
    assert 19_900 < int(refused[b"x-ratelimit-reset-requests"].removesuffix(b"s")) <= 20_000


@pytest.mark.parametrize("path", ["/app", "/-/routes"])
@on_a_loop
async def test_a_guesser_gets_no_verdict_even_on_a_right_key(path):
    plane = Plane({"keys": [key("used"), key("unused")]})

    def is_known(secret, **options):
        return ask(plane, sent(secret), path, **options).request.caller is not None

    assert is_known("used")
    assert not any(is_known(f"guess-{n}") for n in range(authentication.BURST))
    assert not is_known("unused")
    assert is_known("used")
    assert is_known("unused", address="10.0.0.1")


@on_a_loop
async def test_one_stale_key_is_throttled_and_locks_nobody_out():
    plane = Plane({"keys": [key("a")]})
    statuses = [verdict(plane, sent("stale")) for _ in range(authentication.BURST + 2)]
    assert statuses == [401] * authentication.BURST + [429] * 2
    assert verdict(plane, sent("a")) == ADMITTED


@on_a_loop
async def test_wrong_tokens_are_throttled_and_right_ones_are_not():
    plane = plane_with_tokens()
    statuses = [verdict(plane, SIGNER.bearer(aud=str(n))) for n in range(authentication.BURST + 1)]
    assert statuses == [401] * authentication.BURST + [429]
    assert verdict(plane, SIGNER.bearer()) == ADMITTED
    assert verdict(plane) == 401


@on_a_loop
async def test_an_open_applications_own_credentials_throttle_nothing_that_is_guarded():
    plane = Plane({"keys": [key("a")], "apps": {"open": {"auth": "none"}}}, ("app", "open"))
    assert {verdict(plane, sent(f"own-{n}"), "/open") for n in range(50)} == {ADMITTED}
    assert verdict(plane, sent("a")) == ADMITTED
