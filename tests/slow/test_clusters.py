"""One gateway in front of two real Ray clusters, under load that never retries."""

import contextlib
import time

import httpx
import psutil
import pytest

from tests.apps.probe import probe
from tests.support import watch
from tests.support.cluster import Cluster
from tests.support.gateways import Bridge, Gateway, status_of
from tests.support.load import Load
from tests.support.process import eventually

pytestmark = [pytest.mark.slow, pytest.mark.ci]

CLIENTS = 8
ASLEEP = {"min_replicas": 0, "initial_replicas": 0, "max_replicas": 1}


def kill(cluster, bridge):
    """As when its machines lose power: no process has a moment to say goodbye."""
    roots = [bridge, cluster.head]
    processes = [process for root in roots for process in root.descendants()]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.suspend()
    for process in (*(root.popen for root in roots), *processes):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def test_traffic_shifts_between_real_clusters_and_outlives_one(tmp_path):
    with contextlib.ExitStack() as stack:
        clusters, bridges = {}, {}
        for name in ("blue", "green"):
            cluster = clusters[name] = stack.enter_context(Cluster(fork_workers=True))
            bridges[name] = stack.enter_context(Bridge(cluster))
            apps = {"probe": probe(name), "asleep": probe(name, autoscaling_config=ASLEEP)}
            cluster.start_serve("Disabled", ()).deploy(**apps)

        def weighted(**weights):
            return {
                "clusters": [
                    {"name": name, "bridges": [bridges[name].address], "weight": weight}
                    for name, weight in weights.items()
                ]
            }

        gateway = Gateway(tmp_path, "--workers", 2, config=weighted(blue=100, green=0))
        url = stack.enter_context(gateway).wait_until_ready().url
        eventually(lambda: all(c["applications"] for c in watch.status(gateway)["clusters"]))
        gateway.wait_for_apps(["probe", "asleep"])

        # Only the cluster that gets the request hears of it, and starts a replica.
        assert httpx.get(f"{url}/asleep", timeout=120).json()["version"] == "blue"
        assert clusters["green"].replicas("asleep", None) == []

        with Load(f"{url}/probe", f"{url}/probe?sleep=0.1", clients=CLIENTS) as load:

            def settles_on(*names):
                eventually(lambda: {each.version for each in load.wait_for_more(60)} == set(names))

            settles_on("blue")
            with httpx.stream("GET", f"{url}/probe/stream?count=80&pause=0.1") as stream:
                gateway.write_config(weighted(blue=50, green=50))
                settles_on("blue", "green")
                gateway.write_config(weighted(blue=0, green=100))
                settles_on("green")
                assert stream.read() == b"".join(b"data: %d\n\n" % n for n in range(80))
            assert load.failures == []

            killed_at = time.monotonic()
            kill(clusters["green"], bridges["green"])
            dead_at = time.monotonic()
            settles_on("blue")

        # Each client has one request open at a time, and only that one may fail.
        assert len(load.failures) <= CLIENTS
        assert all(f.status == 500 and f.at - f.seconds < dead_at for f in load.failures), (
            load.failures
        )
        back_at = min(s.at for s in load.successes if s.at > killed_at and s.version == "blue")
        assert back_at - killed_at < 5
        print(len(load.successes), "served,", len(load.failures), "failed,", back_at - killed_at)
        assert status_of(f"{url}/-/healthz") == 200

        kill(clusters["blue"], bridges["blue"])
        assert httpx.post(f"{url}/probe", timeout=30).status_code == 503
        eventually(lambda: status_of(f"{url}/-/healthz") == 503, 5)
        assert watch.application(gateway, "probe")["state"] == "unhealthy"
        assert "Traceback" not in gateway.log
