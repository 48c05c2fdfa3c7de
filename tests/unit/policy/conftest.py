"""Witnesses in a stand-in cluster, and one gateway that each test configures for itself.

`inner` lies under `outer`'s prefix. `narrow` has one slot, and the prefix "/".
"""

import contextlib
import itertools
import signal

import httpx
import pytest

from tests.apps.witness import Witness, asgi_app
from tests.support.callers import PROTOCOLS, ROUTES, Journal, bearer, call, key, secret
from tests.support.gateways import Gateway
from tests.support.process import eventually
from tests.support.provider import Provider
from tests.unit.stand_in import App, StandInCluster

_markers = (f"marker-{number}" for number in itertools.count())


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


@pytest.fixture(scope="package")
def bridge():
    with _witnesses() as cluster:
        yield cluster


@pytest.fixture(scope="package")
def encrypted_bridge():
    with _witnesses(encrypt=True) as cluster:
        yield cluster


def _witnesses(encrypt=False):
    routes = ROUTES | {"probe": "/probe"}
    apps = [
        App(name, route, asgi_app(name), Witness(name), slots=1 if name == "narrow" else 1000)
        for name, route in routes.items()
    ]
    return StandInCluster(apps, encrypt)


@pytest.fixture(scope="package")
def door(bridge, tmp_path_factory):
    with open_door(tmp_path_factory.mktemp("door"), bridge) as door:
        yield door


@pytest.fixture
def start_gateway(bridge, tmp_path):
    """Takes the arguments of `Gateway`, and returns one that is ready."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            gateway = Gateway(tmp_path, *arguments, bridges=[bridge], **options)
            return stack.enter_context(gateway).wait_until_ready()

        yield start


@pytest.fixture(scope="package")
def http():
    with httpx.Client(timeout=60, trust_env=False, verify=False) as client:
        yield client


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
