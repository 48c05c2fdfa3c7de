"""Serve's own options, each on a cluster that was started with it."""

import httpx
import pytest

from tests.apps.api import build
from tests.apps.echo_pb2 import Note
from tests.apps.probe import probe
from tests.support.cluster import Cluster
from tests.support.gateways import Gateway
from tests.support.grpc_client import outcome
from tests.support.raw import Connection

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def with_options():
    with Cluster(fork_workers=True) as cluster:
        cluster.start_serve(root_path="/api", request_timeout_s=3, keep_alive_timeout_s=1)
        cluster.deploy(m=build, probe=probe())
        with Gateway(cluster.home, cluster=cluster) as gateway:
            yield cluster, gateway.wait_until_ready()


def test_each_prefix_appears_once_under_a_root_path(with_options):
    cluster, gateway = with_options
    for url in (gateway.url, cluster.proxy_url):
        with httpx.Client(base_url=url, trust_env=False, timeout=30) as client:
            assert client.get("/-/healthz").text == "success"
            assert "'/api/m/openapi.json'" in client.get("/m/docs").text
            assert client.get("/m/openapi.json").json()["servers"] == [{"url": "/api/m"}]
            assert client.post("/m/items").headers["location"] == f"{url}/api/m/items/"
            assert client.get("/m/where").json() == {
                "url": "/api/m/where",
                "item": "/api/m/items/1",
            }
            assert "Path '/api/model' not found" in client.get("/model").text


def test_the_clusters_timeouts_are_the_defaults(with_options):
    with Connection(with_options[1].port) as client:
        answer = client.get("/probe?sleep=600", "x-request-id: r").answer()
        assert (answer.status, answer.body) == (408, b"Request r timed out after 3.0s.")
        assert client.get("/probe?sleep=3.5", "x-request-timeout-seconds: 0").answer().status == 200
        assert client.is_closed_by_peer()


def test_proxy_middleware_is_never_bypassed():
    callback = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "tests.apps.routers.middlewares"}
    with Cluster(env=callback, fork_workers=True) as cluster:
        cluster.start_serve().deploy(probe=probe())
        with Gateway(cluster.home, cluster=cluster) as gateway:
            with Connection(gateway.wait_until_ready().port) as client:
                assert client.get("/probe").answer().status == 400
                assert (
                    client.send(b"GET /probe HTTP/1.1\r\nhost: known\r\n\r\n").answer().status
                    == 200
                )
            assert "has middleware" in gateway.log
            # As in Serve, a lone application answers gRPC calls under any name.
            assert outcome(gateway.grpc, "Unary", Note(), [("application", "any")])[1] == "OK"
