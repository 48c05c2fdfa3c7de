"""The witnesses of `tests.support.policy`, in a stand-in cluster."""

import pytest

from tests.apps.witness import Witness, asgi_app
from tests.support.callers import ROUTES
from tests.support.policy import configure, journal, open_door, protocol, provider, via
from tests.unit.stand_in import App, StandInCluster

__all__ = ["configure", "journal", "protocol", "provider", "via"]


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
