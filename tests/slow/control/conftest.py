"""One cluster that these tests may damage. Serve's proxy is off."""

import httpx
import pytest

from tests.apps.probe import probe
from tests.support.cluster import Cluster
from tests.support.gateways import Bridge, Gateway


@pytest.fixture(scope="package")
def cluster():
    with Cluster(fork_workers=True) as cluster:
        cluster.start_serve("Disabled").deploy(probe=probe())
        yield cluster


@pytest.fixture(scope="module")
def bridge(cluster):
    with Bridge(cluster) as bridge:
        yield bridge


@pytest.fixture(scope="module")
def gateway(cluster, bridge):
    with Gateway(cluster.home, bridges=[bridge]) as gateway:
        yield gateway.wait_until_ready()
        assert "Traceback" not in gateway.log


@pytest.fixture
def deploy(cluster):
    """`Cluster.deploy`. Deletes the applications after the test."""
    names = set()

    def deploy(wait=True, **builders):
        names.update(builders)
        cluster.deploy(wait=wait, **builders)

    yield deploy
    cluster.delete(*names)


@pytest.fixture
def http():
    with httpx.Client(timeout=120, trust_env=False) as client:
        yield client
