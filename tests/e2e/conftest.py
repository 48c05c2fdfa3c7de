"""A real cluster, bridge and gateway, which the end-to-end tests of one process share.

The cluster always has the app `probe`. It stops after the last of these tests, because even an
idle one takes a tenth of a core.
"""

import contextlib
import secrets
from collections import Counter

import httpx
import pytest

from gateway.ray_compat import version
from tests.apps.api import build as build_api
from tests.apps.probe import probe
from tests.e2e import ray_versions
from tests.support.cluster import Cluster
from tests.support.gateways import Bridge, Gateway

RAY_RELEASE = version.release_of(version.installed())
# Less of the bookkeeping with which an idle cluster keeps the cores busy.
QUIET = {
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_event_stats": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "1000",
}


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        ray_versions.mark(item, RAY_RELEASE)


@pytest.fixture(scope="package")
def cluster():
    with Cluster(QUIET, arguments=["--include-log-monitor=false"], fork_workers=True) as cluster:
        cluster.start_serve().deploy(probe=probe())
        yield cluster


@pytest.fixture(scope="package")
def bridge(cluster):
    with Bridge(cluster) as bridge:
        yield bridge


@pytest.fixture(scope="package")
def gateway(cluster, bridge):
    with Gateway(cluster.home, bridges=[bridge]) as gateway:
        yield gateway.wait_until_ready()
        assert "Traceback" not in gateway.log


@pytest.fixture(scope="package")
def uvloop_gateway(cluster, bridge):
    with Gateway(cluster.home, "--engine", "uvloop", bridges=[bridge]) as gateway:
        yield gateway.wait_until_ready()
        assert "Traceback" not in gateway.log


@pytest.fixture(params=["gateway", "uvloop_gateway"], ids=["socketify", "uvloop"])
def each_engine(request):
    """A gateway on each engine in turn."""
    return request.getfixturevalue(request.param)


def _gateway_starter(cluster, bridge):
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            gateway = Gateway(cluster.home, *arguments, bridges=[bridge], **options)
            return stack.enter_context(gateway).wait_until_ready()

        yield start


@pytest.fixture
def start_gateway(cluster, bridge):
    """Takes the arguments of `Gateway`, and returns one that is ready."""
    yield from _gateway_starter(cluster, bridge)


@pytest.fixture(scope="module")
def start_module_gateway(cluster, bridge):
    yield from _gateway_starter(cluster, bridge)


@pytest.fixture(scope="module")
def deploy(cluster, gateway):
    """`Cluster.deploy`. Waits until gateways know the routes; deletes them after the module."""
    names = set()

    def deploy(routes=None, wait=True, **builders):
        names.update(builders)
        cluster.deploy(routes, wait, **builders)
        if wait:
            gateway.wait_for_apps(builders)

    yield deploy
    cluster.delete(*names)


@pytest.fixture(scope="package")
def http():
    limits = httpx.Limits(max_connections=None)
    with httpx.Client(timeout=60, trust_env=False, limits=limits) as client:
        yield client


@pytest.fixture(scope="package")
def api(cluster, gateway):
    """Adds the apps `api`, and `single`: a probe with one slot."""
    cluster.deploy(api=build_api, single=probe(max_ongoing_requests=1))
    gateway.wait_for_apps(["api", "single"])
    gateway.wait_for_route("/single")
    gateway.wait_for_route("/api/counts")


@pytest.fixture
def counts(gateway, http):
    """What an app's handler has counted so far."""
    return lambda app="probe": Counter(http.get(f"{gateway.url}/{app}/counts").json())


@pytest.fixture
def tag():
    """A name under which no request has been counted yet."""
    return secrets.token_hex(4)


@pytest.fixture(scope="package")
def ray_version():
    return RAY_RELEASE
