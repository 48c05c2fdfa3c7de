"""A gateway that is there before its cluster, and still there after it."""

import re
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from tests.apps.fragile import QUICK_SCALING, fragile
from tests.apps.probe import probe
from tests.support.cluster import Cluster, free_port, scratch_environment, scratch_home
from tests.support.gateways import Gateway, status_of
from tests.support.haproxy import HaproxyMode
from tests.support.load import Load
from tests.support.process import eventually

pytestmark = pytest.mark.slow

TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "the-same-for-both-clusters"}


def probes(gateway):
    return [status_of(f"{gateway.admin_url}/{path}") for path in ("live", "ready")]


@pytest.mark.ci
def test_it_waits_for_its_cluster_and_follows_the_next(tmp_path):
    port, loaded = free_port(), tmp_path / "loaded"
    with scratch_home() as home:
        planned = SimpleNamespace(
            address=f"127.0.0.1:{port}", env=scratch_environment(home, **TOKEN)
        )
        with Gateway(home, "--cluster-timeout", 0, cluster=planned) as gateway:
            gateway.wait_for(lambda: "Waiting for a Ray cluster" in gateway.log)
            assert probes(gateway) == [200, 503]

            with Cluster(TOKEN, port=port, fork_workers=True) as cluster:
                cluster.start_serve("Disabled").deploy(wait=False, model=fragile("1", needs=loaded))
                routes = f"{gateway.admin_url}/status"
                gateway.wait_for(lambda: "/model" in httpx.get(routes, trust_env=False).text)
                assert probes(gateway) == [200, 503], "no replica has been listed yet"
                assert status_of(f"{gateway.url}/-/healthz") == 503

                cluster.deploy(sleeper=fragile(autoscaling_config=QUICK_SCALING))
                gateway.wait_until_ready()
                loaded.touch()
                gateway.wait_for_route("/model")

            with Cluster(TOKEN, port=port, fork_workers=True) as cluster:
                cluster.start_serve("Disabled").deploy(successor=probe())
                gateway.wait_for(lambda: status_of(f"{gateway.url}/successor") == 200)
                assert status_of(f"{gateway.url}/model") == 404
                assert re.search("WARNING.*This Ray node has stopped", gateway.log)
                assert "Starting another" not in gateway.log


@pytest.mark.ci
@pytest.mark.needs("haproxy")
def test_it_serves_and_scales_in_haproxy_mode():
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster(HaproxyMode(stack).env, fork_workers=True))
        gateway = stack.enter_context(Gateway(cluster.home, cluster=cluster))
        scaling = QUICK_SCALING | {"max_replicas": 2}
        cluster.start_serve(servicers=()).deploy(model=fragile(autoscaling_config=scaling))
        assert cluster.head.descendants("haproxy")
        gateway.wait_until_ready()
        with Load(f"{gateway.url}/model?sleep=0.5", clients=8, timeout=120) as load:
            eventually(lambda: len(load.count("replica")) == 2, 120)
            assert status_of(f"{cluster.proxy_url}/model") == 200
        assert load.failures == []
        assert "through Serve's proxy" not in gateway.log
        cluster.wait_for_replicas("model", 0)
