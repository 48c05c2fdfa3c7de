"""Three witnesses, and one gateway that each test configures for itself.

`inner` lies under `outer`'s prefix. `narrow` has one slot, and the prefix "/".
"""

import itertools
import signal

import pytest

from tests.apps.witness import witness
from tests.e2e.policy.keys import bearer, key, secret
from tests.support.callers import PROTOCOLS, ROUTES, Journal, call
from tests.support.gateways import TOKEN, Bridge, Gateway
from tests.support.process import eventually
from tests.support.provider import Provider

_markers = (f"marker-{number}" for number in itertools.count())


@pytest.fixture(scope="package", autouse=True)
def witnesses(cluster):
    cluster.deploy(ROUTES, outer=witness(), inner=witness(), narrow=witness(max_ongoing_requests=1))
    yield
    cluster.delete(*ROUTES)


@pytest.fixture(scope="package")
def door(cluster, bridge, witnesses):
    options = {"config": {"keys": [key("first")]}, "env": {"A_KEY": secret("from-variable")}}
    with Gateway(cluster.home, "--access-log", "json", bridges=[bridge], **options) as door:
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


@pytest.fixture(scope="package")
def encrypted_bridge(cluster, witnesses):
    """In the middle of a rotation, from the tests' usual token to a new one."""
    tokens = {"GATEWAY_TOKEN": "the-new-token", "GATEWAY_TOKEN_ALT": TOKEN}
    with Bridge(cluster, "--encrypt", env=tokens) as bridge:
        bridge.wait_for(lambda: "Listening for gateways" in bridge.log)
        yield bridge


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
