"""The first command that a newcomer runs."""

import contextlib
import re
import signal

import psutil
import pytest

from gateway.ray_compat import version
from tests.support.cluster import scratch_home
from tests.support.gateways import Gateway, wait_until_gone
from tests.support.process import eventually
from tests.support.watch import application

pytestmark = pytest.mark.ci


def test_the_quick_start_is_quiet_and_cleans_up(http):
    # `local`, because `auto` would find the other tests' cluster.
    with (
        scratch_home() as home,
        Gateway(home, "examples.quickstart:app", "--address", "local") as gateway,
    ):
        url = gateway.wait_for(lambda: re.search(r"Try +curl (\S+)", gateway.log))[1]
        assert "this machine only; --host 0.0.0.0" in gateway.log
        assert http.get(url).json() == {"hello": "world"}
        assert http.get(f"{url}count?to=2").text == "data: 1\n\ndata: 2\n\n"
        for noise in ("ready at", "Started Serve", "Deploying new", "Deprecat", "Traceback"):
            assert noise not in gateway.log

        children = gateway.descendants()
        assert [child.cmdline() for child in children if list(ports_beyond_loopback(child))] == []

        gateway.send_signal(signal.SIGINT)
        assert gateway.wait() == 0
        wait_until_gone(children)


def test_a_composed_application_takes_the_link_with_no_option(http, ray_version):
    if ray_version < version.OLDEST_FOR_HANDLES:
        pytest.skip("this Ray's handle calls stay with Serve")
    with (
        scratch_home() as home,
        Gateway(home, "examples.recommender:app", "--address", "local") as gateway,
    ):
        gateway.wait_for(lambda: "Try " in gateway.log)

        def both_edges_are_carried():
            assert len(http.get(f"{gateway.url}/recommend?user=7").json()["items"]) == 5
            deployments = application(gateway, "default")["deployments"]
            edges = [calls for each in deployments for calls in each["calls"]]
            carried = {calls["deployment"] for calls in edges if calls["carried"] > 10}
            return carried == {"FeatureStore", "Ranker"}

        eventually(both_edges_are_carried, 60)


def ports_beyond_loopback(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for connection in process.net_connections():
            if connection.status == "LISTEN" and not connection.laddr.ip.endswith("127.0.0.1"):
                yield connection.laddr.port
