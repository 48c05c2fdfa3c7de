"""Fixtures for policy tests: three witnesses, and a gateway that each test configures for itself.

That gateway is the fixture `door`. `inner` lies under `outer`'s prefix. `narrow` has one slot, and
the prefix "/".
"""

import contextlib
import hashlib
import itertools
import signal
from types import SimpleNamespace

import pytest

from tests.support.callers import PROTOCOLS, ROUTES, Journal, bearer, call, key, secret
from tests.support.gateways import Gateway
from tests.support.process import eventually
from tests.support.provider import Provider

SPELLINGS = [
    "/outer/inner",
    "/outer/inner/",
    "/outer/inner?/outer",
    "/outer/%69nner/page",
    "/outer%2Finner/page",
    "/outer/inner%2fpage",
    "/outer/%2569nner/page",
    "/outer//inner/page",
    "//outer/inner/page",
    "/outer/./inner/page",
    "/outer/x/../inner/page",
    "/outer/x/%2e%2e/inner/page",
    "/outer/inner/../page",
    "/outer/inner;x/page",
    "/outer/inner%00/page",
    "/outer/inner%3F/page",
    "/outer/inner%23/page",
    "/outer\\inner/page",
    "/outer/INNER/page",
    "/-/healthz/../../outer/inner/page",
]

_markers = (f"marker-{number}" for number in itertools.count())
_addresses = (f"10.0.{number // 256}.{number % 256}" for number in itertools.count())


@contextlib.contextmanager
def open_door(folder, bridge):
    options = {"config": {"keys": [key("first")]}, "env": {"A_KEY": secret("from-variable")}}
    with Gateway(folder, "--access-log", "json", bridges=[bridge], **options) as door:
        door.wait_until_ready()
        for app in ROUTES:
            eventually(lambda app=app: _answers(door, app) == app)
        yield door
        assert "Traceback" not in door.log


def _answers(door, app):
    return (call(door, "http", app, bearer("first")).seen or {}).get("app")


@pytest.fixture
def configure(door):
    """Puts a configuration in force. Without keys, it leaves the applications open."""

    def configure(keys=(), apps=None, via="link", **rest):
        marker = next(_markers)
        defaults = {"via": via, "auth": "required" if keys else "none"}
        apps = {"*": defaults, "probe": {"auth": "required", "via": "link"}, **(apps or {})}
        door.write_config({"keys": [*keys, key(marker)], "apps": apps, **rest})
        door.send_signal(signal.SIGHUP)
        eventually(lambda: call(door, "http", "probe", bearer(marker)).status == 200, interval=0.01)

    return configure


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture(params=["link", "proxy"])
def via(request):
    return request.param


@pytest.fixture
def journal(tmp_path):
    journal = Journal(tmp_path)
    yield journal
    journal.release()


def _settings_and_pass(guard, provider):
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


def check_that_no_way_gets_round(guard, door, configure, provider, journal, via):
    """Puts the guard on `inner`, and tries every way there."""
    settings, make_pass = _settings_and_pass(guard, provider)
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
