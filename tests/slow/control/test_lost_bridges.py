"""One bridge of two goes away, or all do."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.apps.fragile import QUICK_SCALING, fragile
from tests.support.gateways import Bridge, Gateway
from tests.support.load import Load
from tests.support.process import eventually

pytestmark = pytest.mark.slow


@pytest.mark.ci
def test_a_failover_counts_no_request_twice(cluster, deploy, http, tmp_path):
    loaded = tmp_path / "loaded"
    deploy(waking=fragile(needs=loaded, autoscaling_config=QUICK_SCALING))
    with (
        Bridge(cluster) as first,
        Bridge(cluster) as second,
        Gateway(
            cluster.home, bridges=[first.wait_until_listening(), second.wait_until_listening()]
        ) as gateway,
        ThreadPoolExecutor(10) as pool,
    ):
        gateway.wait_until_ready()
        try:
            waiting = [pool.submit(http.post, f"{gateway.url}/waking") for _ in range(10)]
            eventually(
                lambda: cluster.demand("waking", "Fragile") == pytest.approx(10), interval=0.25
            )
            first.stop()
            eventually(lambda: f"following the bridge at {second.address}" in gateway.log)
            # For longer than the first bridge's last report would count.
            until, seen = time.monotonic() + 12, []
            while time.monotonic() < until:
                seen.append(cluster.demand("waking", "Fragile"))
                time.sleep(0.25)
            assert max(seen) == pytest.approx(10)
            assert seen[-1] == pytest.approx(10)
        finally:
            loaded.touch()
        assert [request.result().status_code for request in waiting] == [200] * 10


@pytest.mark.ci
def test_without_bridges_nothing_shrinks_and_a_stopping_replica_loses_nothing(cluster, deploy):
    scaling = QUICK_SCALING | {"min_replicas": 1, "initial_replicas": 1, "max_replicas": 2}
    deploy(busy=fragile(autoscaling_config=scaling))
    with Bridge(cluster) as bridge, Gateway(cluster.home, bridges=[bridge]) as gateway:
        url = f"{gateway.wait_until_ready().url}/busy?sleep=0.5"
        with Load(url, clients=1) as trickle:
            with Load(url, clients=8) as rush:
                eventually(lambda: len(rush.count("replica")) == 2, 120)
                bridge.stop()
                # Longer than a report counts, and the delay for scaling down after that.
                time.sleep(15)
                running = {replica["replica_id"] for replica in cluster.replicas("busy")}
                assert running == rush.count("replica").keys()
            cluster.wait_for_replicas("busy", 1)
            trickle.wait_for_more(4)
    assert trickle.failures == rush.failures == []
