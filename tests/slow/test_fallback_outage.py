"""Requests that go through Serve's proxy, while the controller restarts."""

import os
import signal

import pytest

from tests.apps.probe import probe
from tests.support.cluster import Cluster
from tests.support.gateways import Bridge, Gateway
from tests.support.load import Load

pytestmark = pytest.mark.slow


def test_the_fallback_outlasts_controller_restarts():
    config = {"apps": {"probe": {"via": "proxy"}}}
    with Cluster(fork_workers=True) as cluster:
        cluster.start_serve().deploy(probe=probe())
        with Bridge(cluster) as bridge, Gateway(cluster.home, bridges=[bridge], config=config) as g:
            g.wait_until_ready().wait_for_route("/probe")
            with Load(f"{g.url}/probe", clients=2, pause=0.02, limit=180) as load:
                # A new controller knows of no healthy proxy for a moment, which a bridge may miss.
                for number in range(3):
                    os.kill(cluster.in_controller(lambda _: os.getpid()), signal.SIGKILL)
                    load.wait_for_more()
                    cluster.deploy(**{f"later{number}": probe()})
                    g.wait_for_route(f"/later{number}")
    assert load.failures == []
