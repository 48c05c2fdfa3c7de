"""A stand-in cluster with two probes: `probe`, and `single`, which has one slot."""

import secrets
from collections import Counter

import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tests.apps.probe import Probe
from tests.support.gateways import Gateway
from tests.unit.stand_in import App, StandInCluster


class ProbeWithoutServe(Probe):
    def identity(self):
        return {}

    async def asgi(self, scope, receive, send):
        result = await self(Request(scope, receive))
        response = result if isinstance(result, Response) else JSONResponse(result)
        await response(scope, receive, send)


@pytest.fixture(scope="package")
def bridge():
    def app(name, slots):
        probe = ProbeWithoutServe(version="")
        return App(name, f"/{name}", probe.asgi, probe, slots)

    with StandInCluster([app("probe", 1000), app("single", 1)]) as cluster:
        yield cluster


def _shared_gateway(bridge, folders, *arguments):
    with Gateway(folders.mktemp("gateway"), *arguments, bridges=[bridge]) as gateway:
        yield gateway.wait_until_ready()
        assert "Traceback" not in gateway.log


@pytest.fixture(scope="package")
def gateway(bridge, tmp_path_factory):
    yield from _shared_gateway(bridge, tmp_path_factory)


@pytest.fixture(scope="package")
def uvloop_gateway(bridge, tmp_path_factory):
    yield from _shared_gateway(bridge, tmp_path_factory, "--engine", "uvloop")


@pytest.fixture(params=["gateway", "uvloop_gateway"], ids=["socketify", "uvloop"])
def each_engine(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def counts(gateway, http):
    """What an app's handler has counted so far."""
    return lambda app="probe": Counter(http.get(f"{gateway.url}/{app}/counts").json())


@pytest.fixture
def tag():
    """A name under which no request has been counted yet."""
    return secrets.token_hex(4)
