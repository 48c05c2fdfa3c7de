"""The gateway gives a request to a replica that Serve would, and at a time when Serve would."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.apps.probe import deployment, probe
from tests.apps.routers import WithStats, only_in_the_cluster
from tests.e2e.test_fallback import came_through_the_proxy
from tests.support.process import eventually
from tests.support.watch import application, metric

QUEUED = "ray_serve_deployment_queued_queries"


def test_sessions_stay_where_rays_ring_puts_them(cluster, deploy, gateway, http, ray_version):
    if ray_version < (2, 58):
        pytest.skip("this Ray has no such router")
    path = "ray.serve.experimental.consistent_hash_router:ConsistentHashRouter"
    router = {
        "request_router_class": path,
        "request_router_kwargs": {"num_fallback_replicas": 0, "num_virtual_nodes": 50},
    }
    deploy(hashed=probe(num_replicas=2, max_ongoing_requests=10, request_router_config=router))
    eventually(lambda: len(application(gateway, "hashed")["deployments"][0]["replicas"]) == 2)

    def ask(url, session, query=""):
        return http.get(f"{url}/hashed{query}", headers={"x-session-id": str(session)})

    def homes(url):
        return [ask(url, session).json()["replica"] for session in range(20)]

    eventually(lambda: len(set(homes(cluster.proxy_url))) == 2)
    theirs = homes(cluster.proxy_url)
    assert homes(gateway.url) == theirs
    with ThreadPoolExecutor(30) as pool:
        answers = list(pool.map(lambda _: ask(gateway.url, 0, "?sleep=0.2"), range(30)))
    assert {answer.json()["replica"] for answer in answers} == {theirs[0]}
    assert not any(map(came_through_the_proxy, answers))


def test_routing_stats_that_the_bridge_cannot_import(cluster, deploy, gateway, http, ray_version):
    if ray_version < (2, 49):
        pytest.skip("this Ray has no routing stats")

    def listed(controller):
        infos = controller.deployment_state_manager.get_running_replica_infos()
        return any(r.routing_stats for id in infos if id.app_name == "stats" for r in infos[id])

    def import_it(controller):
        only_in_the_cluster()
        for proxy in controller.get_proxies().values():
            proxy.__ray_call__.remote(lambda _: bool(only_in_the_cluster()))

    cluster.in_controller(import_it)
    router = {"request_routing_stats_period_s": 0.1}
    deploy(stats=lambda: deployment(WithStats, request_router_config=router).bind("1"))
    eventually(lambda: cluster.in_controller(listed))
    # A later update shows that the bridge still follows the deployment.
    deploy(stats=lambda: deployment(WithStats, request_router_config=router).bind("2"))
    eventually(lambda: cluster.in_controller(listed))
    eventually(lambda: http.get(f"{gateway.url}/stats").json()["version"] == "2")
    assert not came_through_the_proxy(http.get(f"{gateway.url}/stats"))


@pytest.mark.smoke
def test_requests_wait_while_the_only_replica_is_reconfigured(
    cluster, deploy, gateway, http, tmp_path
):
    loading, loaded = tmp_path / "loading", tmp_path / "loaded"

    class Reloading:
        async def reconfigure(self, model):
            self.model = "half-loaded"
            if model == "new":
                loading.touch()
                while not loaded.exists():
                    await asyncio.sleep(0.02)
            self.model = model

        async def __call__(self):
            return self.model

    def with_config(model):
        """Only under one code version does Serve keep the replica."""
        app = deployment(Reloading, user_config=model, max_ongoing_requests=2)
        app._version = "1"
        return app.bind()

    deploy(reloading=lambda: with_config("old"))
    url = f"{gateway.url}/reloading"
    assert http.get(url).text == "old"
    deploy(wait=False, reloading=lambda: with_config("new"))
    eventually(loading.exists, interval=0.01)
    with ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(http.get, url) for _ in range(8)]
        try:
            eventually(
                lambda: (
                    any(answer.done() for answer in answers)
                    or metric(gateway, QUEUED, application="reloading") == 8
                )
            )
        finally:
            loaded.touch()
    assert [answer.result().text for answer in answers] == ["new"] * 8
