"""Every guard on `inner`, against every way there. tests/unit/filters has the ways through /v1."""

import hashlib
import itertools
from types import SimpleNamespace

import pytest

from tests.support.callers import PROTOCOLS, bearer, call, key
from tests.support.process import eventually
from tests.unit.policy.test_keys import SPELLINGS

GUARDS = ["key", "jwt", "allow", "per_address", "forward_auth", "plug-in"]
_addresses = (f"10.0.{number // 256}.{number % 256}" for number in itertools.count())


def settings_and_pass(guard, provider):
    """What `inner` gets, and what makes the headers of a request that it admits."""

    def new_address():
        return {"x-forwarded-for": next(_addresses)}

    return {
        "key": ({"auth": "required"}, lambda: bearer("insider")),
        "jwt": ({"auth": "required"}, provider.signer.bearer),
        "allow": ({"allow": ["10.0.0.0/8"]}, new_address),
        "per_address": ({"per_address": {"requests_per_second": 0.0001}}, new_address),
        "forward_auth": (
            {"forward_auth": provider.forward_auth()},
            lambda: {"cookie": f"session={provider.session('ada')}"},
        ),
        "plug-in": ({"filters": [{"use": "tests.apps.plugins:Gate"}]}, lambda: {"x-pass": "open"}),
    }[guard]


@pytest.mark.parametrize("guard", GUARDS)
def test_no_way_gets_round_a_guard(door, configure, provider, journal, guard, via):
    settings, make_pass = settings_and_pass(guard, provider)
    canary = {"split": {"narrow": 100, "inner": 0}, "split_header": "x-canary"}
    apps = {
        "*": {"auth": "none", "via": via},
        "inner": {**settings, "hosts": ["localhost"]},
        "outer": {"split": {"inner": 100}},
        "narrow": {**canary, "hosts": ["open.example"]},
    }
    rest = {"jwt": [provider.entry()] if guard == "jwt" else [], "trusted_proxies": ["127.0.0.1"]}
    by_name = SimpleNamespace(host="localhost", port=door.port, grpc=f"localhost:{door.grpc_port}")
    ways = {
        "its prefix": (door, "inner", {}),
        "its host": (by_name, "", {}),
        "a split": (door, "outer", {}),
        "a split's header": (door, "narrow", {"x-canary": "inner"}),
    }
    # The service's redirect would lead a WebSocket client away.
    outsider = {"cookie": f"session={provider.session('banned')}", **journal.headers}

    def send(protocol, gateway, app, headers, body=b"outsider", **options):
        return call(gateway, protocol, app, outsider | headers, body=body, **options)

    configure([key("insider")], apps, **rest)
    eventually(lambda: call(door, "http", "inner", make_pass()).status == 200)
    call(door, "http", "inner")  # uses up this address's rate
    for protocol, way in itertools.product(PROTOCOLS, ways):
        gateway, app, headers = ways[way]
        send(protocol, gateway, app, headers)
        admitted = send(protocol, gateway, app, headers | make_pass(), b"insider")
        assert (admitted.seen or {}).get("app") == "inner", (protocol, way, admitted)
    for path in SPELLINGS:
        send("http", door, "", {}, path=path)
        send("http", door, "", {"host": "open.example"}, path=path)
        send("http", door, "", {"x-canary": "inner"}, path=path)
    for host in ("LOCALHOST", "localhost.", "localhost:1", "localhost.:1"):
        assert send("http", door, "", {"host": host}, path="/page").seen is None

    configure([key("insider")], apps | {"outer": {"mirror": {"inner": 100}}}, **rest)
    for protocol in PROTOCOLS:
        assert send(protocol, door, "outer", {}).seen["app"] == "outer"
        send(protocol, door, "outer", make_pass(), b"insider")
    # An admitted WebSocket's copy may end with its original, before it has been served.
    eventually(lambda: len(journal.entries("inner")) >= len(PROTOCOLS) * len(ways) + 2)
    bodies = {entry["sha256"] for entry in journal.entries("inner")}
    assert bodies == {hashlib.sha256(b"insider").hexdigest()}
