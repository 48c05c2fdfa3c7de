"""Ray's ingress routers on a real cluster in HAProxy mode, asked by HAProxy and by the gateway."""

import os
import signal
import time
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from gateway.ray_compat import names
from tests.apps import routers
from tests.support.cluster import Cluster
from tests.support.gateways import Gateway
from tests.support.haproxy import HaproxyMode
from tests.support.process import eventually
from tests.support.watch import metric

pytestmark = [
    pytest.mark.slow,
    pytest.mark.ci,
    pytest.mark.needs("haproxy"),
    pytest.mark.skipif(names.IS_OLDER, reason="These applications take the fallback there."),
]


@pytest.fixture(scope="module")
def served():
    with ExitStack() as stack:
        haproxy = HaproxyMode(stack)
        env = haproxy.env | {"RAY_SERVE_INGRESS_REQUEST_ROUTER_FORWARD_BODY": "1"}
        cluster = stack.enter_context(Cluster(env, fork_workers=True)).start_serve(servicers=())
        gateway = stack.enter_context(Gateway(cluster.home, cluster=cluster))
        cluster.deploy(
            routed=routers.with_ingress_request_router,
            multiplexed=routers.multiplexed,
            front=routers.router_application,
        )
        gateway.wait_until_ready().wait_for_apps(["routed", "multiplexed", "front"])
        client = stack.enter_context(httpx.Client(trust_env=False, timeout=60))
        found = cluster.replicas("routed")
        yield SimpleNamespace(
            cluster=cluster,
            gateway=gateway,
            haproxy=haproxy,
            client=client,
            ids=[replica["replica_id"] for replica in found if replica["deployment"] == "Probe"],
        )
        assert "Traceback" not in gateway.log
        assert "through Serve's proxy" not in gateway.log


def both(served, method, path, headers, body=b""):
    """The gateway's response, which HAProxy has not seen, and then HAProxy's."""
    send = served.client.request
    before = served.haproxy.sessions()
    ours = send(method, served.gateway.url + path, headers=headers, content=body)
    assert served.haproxy.sessions() == before
    return ours, send(method, served.cluster.proxy_url + path, headers=headers, content=body)


def seen(response):
    found = response.json()
    owned = {name: value for name, value in found["headers"] if "serve" in name}
    fields = ("app", "replica", "method", "path", "root_path", "query", "sha256", "model")
    return {name: found[name] for name in fields} | owned


@pytest.mark.parametrize(("method", "body"), [("GET", b""), ("POST", b"x" * 5000)])
def test_the_router_gets_haproxys_question_and_its_replica_serves(served, method, body):
    for id in served.ids * 2:
        headers = {"x-choose": id, "x-serve-router-forged": "yes", routers.MODEL_ID: "m"}
        ours, stock = map(seen, both(served, method, "/routed/a?b=c", headers, body))
        assert ours == stock
        assert ours["replica"] == id
        assert ours["x-serve-router-asked"] == f"/routed/a|none|m|{body.decode()}"


def test_a_request_is_still_served_if_the_router_fails(served):
    ours, stock = map(seen, both(served, "POST", "/routed", {routers.MODEL_ID: "m"}))
    assert ours | {"replica": ""} == stock | {"replica": ""}
    eventually(lambda: metric(served.gateway, "gateway_retries_total", reason="router_failed"))


def test_a_router_application_names_a_replica_of_another_or_answers_itself(served):
    for id in served.ids * 2:
        headers = {"x-session-id": id}
        ours, stock = map(seen, both(served, "PUT", "/front/a/b?c=d", headers, b"body"))
        assert ours == stock
        assert (ours["replica"], ours["path"]) == (id, "/routed/a/b")
    ours, stock = both(served, "PUT", "/front/a/b?c=d", {"cookie": "a=b"}, b"body")
    assert ours.json() == stock.json() == ["PUT", "/a/b?c=d", None, "body"]
    assert "x-serve-router-direct-response" not in ours.headers


def _knows_a_model(controller):
    deployments = controller._all_running_replicas().values()
    return any(replica.multiplexed_model_ids for replicas in deployments for replica in replicas)


def test_a_multiplexed_model_stays_where_it_is_loaded_and_survives_that_replica(served):
    def replicas():
        return {seen(r)["replica"] for r in both(served, "POST", "/multiplexed", headers)}

    def ours():
        return served.client.get(f"{served.gateway.url}/multiplexed", headers=headers).json()

    headers = {"serve-multiplexed-model-id": "m"}
    first = ours()
    assert first["model"] == "m"
    eventually(lambda: served.cluster.in_controller(_knows_a_model))
    time.sleep(1)  # The controller tells the router, which gives no sign of having heard.
    assert set().union(*(replicas() for _ in range(5))) == {first["replica"]}
    os.kill(first["pid"], signal.SIGKILL)
    second = ours()
    assert second["model"] == "m"
    assert second["replica"] != first["replica"]
