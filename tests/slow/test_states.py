"""Applications that cannot serve, and a node that should not, on a cluster of their own."""

import time

import httpx
import pytest

from tests.apps.probe import Probe, deployment, probe
from tests.support.cluster import Cluster
from tests.support.gateways import Gateway, status_of
from tests.support.process import ROOT, eventually
from tests.support.watch import application, metric, status, status_command

pytestmark = pytest.mark.slow

# Of several nodes on one machine, a driver would join the head.
JOIN_SECOND_NODE = """
import sys
if "gateway.bridge" in " ".join(sys.orig_argv):
    from ray._private import services
    services.find_node_ids = lambda: {{"{node}"}}
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        yield cluster.start_serve()


def broken():
    class Broken:
        def __init__(self):
            raise FileNotFoundError("no weights here")

    return deployment(Broken).bind()


def slow():
    class Slow:
        def __init__(self):
            time.sleep(600)

    return deployment(Slow, graceful_shutdown_timeout_s=1).bind()


def apply_config(config):
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    _get_global_client().deploy_apps(ServeDeploySchema(**config))


def drain(node):
    from ray._private.worker import global_worker
    from ray.core.generated import autoscaler_pb2

    reason = autoscaler_pb2.DrainNodeReason.Value("DRAIN_NODE_REASON_PREEMPTION")
    deadline = int((time.time() + 600) * 1000)
    return global_worker.gcs_client.drain_node(node, reason, "a test", deadline)[0]


def occupy(resource):
    """Ray stops a draining node as soon as it is idle. Returns the node's id."""
    import ray

    @ray.remote(num_cpus=1, resources={resource: 1})
    class Tenant:
        def node(self):
            return ray.get_runtime_context().get_node_id()

    return ray.get(Tenant.options(name="tenant", lifetime="detached").remote().node.remote())


def test_no_capacity_is_ready_and_a_bad_import_is_shown(cluster):
    apps = [
        {"name": "paused", "route_prefix": "/paused", "import_path": "tests.slow.test_states:app"},
        {"name": "typo", "route_prefix": "/typo", "import_path": "no_such_module:app"},
    ]
    cluster.call(apply_config, {"target_capacity": 0, "applications": apps})
    with Gateway(cluster.home, cluster=cluster) as gateway:
        gateway.wait_until_ready().wait_for_route("/-/healthz")
        assert status_of(f"{cluster.proxy_url}/-/healthz") == 200
        eventually(lambda: application(gateway, "typo")["state"] == "failed")
        assert "No module named 'no_such_module'" in application(gateway, "typo")["message"]
        assert "No module named 'no_such_module'" in status_command(gateway)
        [paused] = application(gateway, "paused")["deployments"]
        assert (paused["state"], paused["target_replicas"]) == ("scaled_to_zero", 0)
        cluster.call(apply_config, {"applications": []})
        eventually(lambda: status(gateway)["applications"] == [])


def test_applications_that_cannot_serve_are_shown_and_hold_up_no_other(cluster):
    cluster.deploy({"inner": None}, good=probe(), inner=probe())
    gpu = probe(ray_actor_options={"num_cpus": 0, "num_gpus": 1})
    cluster.deploy(wait=False, broken=broken, slow=slow, gpu=gpu)
    with Gateway(cluster.home, cluster=cluster) as gateway:
        gateway.wait_until_ready().wait_for_route("/good")

        def settled():
            apps = {app["name"]: app for app in status(gateway)["applications"]}
            assert {name: app["state"] for name, app in apps.items()} == {
                "good": "running",
                "inner": "running",
                "broken": "failed",
                "slow": "starting",
                "gpu": "waiting_for_resources",
            }
            return apps

        apps = eventually(settled, 180, 0.5)
        assert (apps["inner"]["route"], apps["inner"]["via"]) == ("", "none")
        assert "GPU" in apps["gpu"]["deployments"][0]["message"]
        assert "FileNotFoundError: no weights here" in status_command(gateway)
        assert metric(gateway, "gateway_application_state", state="failed") == 1
        assert "Cannot" not in gateway.log
    cluster.delete("broken", "slow", "gpu", "inner")


@pytest.mark.ci
def test_a_replica_whose_process_starts_slowly_is_not_waiting_for_resources(cluster, tmp_path):
    (python := tmp_path / "python").write_text("#!/bin/sh\nexec sleep 60\n")
    python.chmod(0o755)
    # Its own reservation leaves fewer of the node's 16 CPUs free than it asks for.
    options = {"num_cpus": 10, "runtime_env": {"py_executable": str(python)}}
    greedy = probe(ray_actor_options={"num_cpus": 17})
    cluster.deploy(good=probe())
    cluster.deploy(wait=False, late=probe(ray_actor_options=options))
    eventually(lambda: cluster.replicas("late", "STARTING"))
    cluster.deploy(wait=False, greedy=greedy)
    with Gateway(cluster.home, cluster=cluster) as gateway:
        gateway.wait_until_ready()
        eventually(lambda: application(gateway, "greedy")["state"] == "waiting_for_resources")
        assert application(gateway, "late")["state"] == "starting"
    cluster.delete("late", "greedy")


def test_a_sidecar_on_a_draining_node_fails_its_health_check(cluster, tmp_path):
    cluster.deploy(good=probe())
    cluster.add_node(arguments=['--resources={"second": 1}'])
    node = cluster.call(occupy, "second")
    (tmp_path / "sitecustomize.py").write_text(JOIN_SECOND_NODE.format(node=node))
    env = {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    with Gateway(cluster.home, cluster=cluster, env=env) as gateway:
        gateway.wait_until_ready()
        assert cluster.call(drain, node)
        eventually(lambda: status_of(f"{gateway.admin_url}/ready") == 503)
        gateway.wait_for_route("/-/healthz", 503)
        health = httpx.get(f"{gateway.url}/-/healthz", trust_env=False)
        assert health.text == "This node is being drained."
        assert status(gateway)["draining"]
        assert status_of(f"{gateway.url}/good") == 200


app = deployment(Probe).bind("")
