"""The sidecar form, whose bridge is a child of the gateway."""

import signal

import pytest

from tests.support.gateways import Gateway, status_of, wait_until_gone
from tests.support.load import Load
from tests.support.process import eventually


@pytest.mark.smoke
def test_traffic_outlasts_a_dead_bridge(cluster):
    with Gateway(cluster.home, cluster=cluster) as sidecar:
        sidecar.wait_until_ready()
        with Load(f"{sidecar.url}/probe") as load:
            load.wait_for_more()
            sidecar.descendants("gateway.bridge.main")[0].kill()
            load.wait_for_more()
            assert status_of(f"{sidecar.admin_url}/ready") == 200
            eventually(lambda: "Now following the bridge" in sidecar.log)
            load.wait_for_more()
        assert load.failures == []

        children = sidecar.descendants()
        sidecar.send_signal(signal.SIGTERM)
        assert sidecar.wait() == 0
        wait_until_gone(children)
        assert "Traceback" not in sidecar.log
