"""The witnesses of `tests.support.policy`, on the real cluster."""

import pytest

from tests.apps.witness import witness
from tests.support.callers import ROUTES
from tests.support.gateways import TOKEN, Bridge
from tests.support.policy import configure, journal, open_door, protocol, provider, via

__all__ = ["configure", "journal", "protocol", "provider", "via"]


@pytest.fixture(scope="package", autouse=True)
def witnesses(cluster):
    narrow = witness("narrow", max_ongoing_requests=1)
    cluster.deploy(ROUTES, outer=witness("outer"), inner=witness("inner"), narrow=narrow)
    yield
    cluster.delete(*ROUTES)


@pytest.fixture(scope="package")
def door(cluster, bridge, witnesses):
    with open_door(cluster.home, bridge) as door:
        yield door


@pytest.fixture(scope="package")
def encrypted_bridge(cluster, witnesses):
    """In the middle of a rotation, from the tests' usual token to a new one."""
    tokens = {"GATEWAY_TOKEN": "the-new-token", "GATEWAY_TOKEN_ALT": TOKEN}
    with Bridge(cluster, "--encrypt", env=tokens) as bridge:
        bridge.wait_for(lambda: "Listening for gateways" in bridge.log)
        yield bridge
