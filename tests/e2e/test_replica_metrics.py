"""Serve's own metrics of a replica, as Ray exports them, count the gateway's requests."""

import re

import pytest
import ray
from prometheus_client.parser import text_string_to_metric_families

from gateway.ray_compat import version
from tests.apps.probe import probe
from tests.support.cluster import Cluster
from tests.support.gateways import Gateway
from tests.support.process import eventually

# More than the agent hands to Serve at once, and no multiple of that.
REQUESTS = 75


@pytest.fixture
def served(cluster, deploy, gateway):
    apps = {"quiet": probe(), "logged": probe(logging_config={"enable_access_log": True})}
    if version.release_of(ray.__version__) != (2, 52):
        deploy(**apps)
        yield cluster, gateway
        return
    # That release exports no metric of any actor while it asks for a token.
    with Cluster({"RAY_AUTH_MODE": "disabled"}) as own:
        own.start_serve("Disabled").deploy(**apps)
        with Gateway(own.home, cluster=own) as sidecar:
            sidecar.wait_until_ready().wait_for_apps(list(apps))
            yield own, sidecar


@pytest.mark.smoke
def test_each_request_counts_once_with_or_without_the_access_log(served, http):
    cluster, gateway = served
    port = cluster.call(lambda: ray.nodes()[0]["MetricsExportPort"])
    token = {"authorization": f"Bearer {cluster.env['RAY_AUTH_TOKEN']}"}
    for app in ("quiet", "logged"):
        for _ in range(REQUESTS):
            assert http.get(f"{gateway.url}/{app}/counts").status_code == 200
        assert http.get(f"{gateway.url}/{app}/fail").status_code == 500

    def all_counted():
        page = http.get(f"http://127.0.0.1:{port}/metrics", headers=token)
        assert page.status_code == 200, page.text
        # The page has megabytes about other tests' replicas, which take seconds to parse.
        ours = re.compile('application="(quiet|logged)"')
        text = "\n".join(filter(ours.search, page.text.splitlines()))
        samples = [s for f in text_string_to_metric_families(text) for s in f.samples]

        def total(app, name):
            named = (s for s in samples if s.name == f"ray_serve_deployment_{name}")
            return sum(s.value for s in named if s.labels["application"] == app)

        for app in ("quiet", "logged"):
            assert total(app, "request_counter_total") == REQUESTS
            assert total(app, "error_counter_total") == 1
            assert total(app, "processing_latency_ms_count") == REQUESTS + 1
        return True

    eventually(all_counted, 90, 1)
