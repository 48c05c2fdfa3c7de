"""Splits and forwarded headers."""

import random
from collections import Counter

import pytest

from gateway.base.request import HTTP, Request
from gateway.filters.split import Split
from gateway.proxy.forwarded import TrustedProxies

SESSIONS = [f"user-{number}" for number in range(4000)]


def split(**percentages):
    return Split("app", percentages, random.Random(1).random)


@pytest.mark.parametrize("sessions", [SESSIONS, [""] * 4000], ids=["sessions", "no sessions"])
def test_a_split_follows_its_percentages(sessions):
    counts = Counter(map(split(a=70, b=25, c=5, never=0).choose, sessions))
    assert counts == pytest.approx({"a": 2800, "b": 1000, "c": 200}, abs=80)


def test_widening_a_canary_moves_no_session_back():
    def on_canary(split):
        return {session for session in SESSIONS if split.choose(session) == "next"}

    assert on_canary(split(app=95, next=5)) < on_canary(split(next=20, app=80))


def test_every_release_sends_a_session_to_the_same_application():
    assert "".join(map(split(a=50, b=50).choose, SESSIONS[:16])) == "bbabbabaaaababbb"


def test_shares_that_were_rounded_leave_no_gap():
    assert Split("app", dict.fromkeys("abc", 33.33), lambda: 0.99999).choose("") == "c"


@pytest.mark.parametrize(
    ("peer", "values", "client"),
    [
        ("10.0.0.1", ["203.0.113.9"], ("203.0.113.9", 0)),
        ("10.0.0.1", ["10.0.0.9, 203.0.113.9:81, 10.0.0.2"], ("203.0.113.9", 81)),
        ("10.0.0.1", ["198.51.100.1", "203.0.113.9"], ("203.0.113.9", 0)),
        ("10.0.0.1", ["10.0.0.3, 10.0.0.2"], ("10.0.0.3", 0)),
        ("10.0.0.1", ["[2001:db8::1]:81"], ("2001:db8::1", 81)),
        ("10.0.0.1", ["2001:db8::1"], ("2001:db8::1", 0)),
        ("10.0.0.1", [""], ("10.0.0.1", 5)),
        ("::ffff:10.0.0.1", ["203.0.113.9"], ("203.0.113.9", 0)),
        ("10.1.0.1", ["10.0.0.2"], ("10.1.0.1", 5)),
    ],
)
def test_the_client_is_the_last_stranger_in_the_chain(peer, values, client):
    headers = [(b"x-forwarded-for", value.encode()) for value in values]
    request = Request(HTTP, "GET", b"/", b"", headers, "1.1", "http", (peer, 5), None)
    TrustedProxies(["10.0.0.0/16"], strip_others=False).apply(request)
    assert request.client == client
    assert len(request.headers) == len(values)
