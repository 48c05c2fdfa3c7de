"""Scaling, a failed rollout, and the next version of the gateway."""

import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import gateway as product
from tests.apps.fragile import QUICK_SCALING, fragile
from tests.support.gateways import Bridge, Gateway, status_of
from tests.support.load import Load
from tests.support.process import eventually

pytestmark = pytest.mark.slow


def scale(cluster, app, count):
    def set_target(controller):
        from ray.serve._private.common import DeploymentID

        manager = controller.deployment_state_manager
        manager.set_target_num_replicas(DeploymentID("Fragile", app), count)

    cluster.in_controller(set_target)


def status(cluster, app):
    def ask():
        from ray import serve

        return serve.status().applications[app].status.value

    return cluster.call(ask)


def test_it_serves_with_serves_proxy_off(cluster, gateway):
    assert status_of(f"{gateway.url}/probe") == 200
    assert status_of(f"{cluster.proxy_url}/probe") is None


@pytest.mark.ci
def test_scaling_keeps_connections_and_streams(cluster, gateway, deploy, http):
    deploy(scaled=fragile(num_replicas=2, graceful_shutdown_timeout_s=120))
    url = f"{gateway.url}/scaled"
    gateway.wait_for_route("/scaled")
    with Load(f"{url}?sleep=0.1", clients=8) as load:
        scale(cluster, "scaled", 4)
        eventually(lambda: len(load.count("replica")) == 4, 120)
        # Enough streams that the replicas which leave have some.
        requests = [
            http.build_request("GET", f"{url}/stream?count=40&pause=0.2") for _ in range(12)
        ]
        streams = [http.send(request, stream=True) for request in requests]
        scale(cluster, "scaled", 2)
        eventually(lambda: len(cluster.replicas("scaled", "STOPPING")) == 2)
        for stream in streams:
            assert stream.read().endswith(b"data: 39\n\n")
        cluster.wait_for_replicas("scaled", 2)
        load.wait_for_more()
    assert load.failures == []


@pytest.mark.ci
def test_a_failed_rollout_and_its_rollback_lose_nothing(cluster, gateway, deploy):
    deploy(rolled=fragile("1", num_replicas=2))
    gateway.wait_for_route("/rolled")
    with Load(f"{gateway.url}/rolled?sleep=0.05") as load:
        broken = fragile("2", broken=True, num_replicas=2, max_constructor_retry_count=1)
        deploy(wait=False, rolled=broken)
        eventually(lambda: status(cluster, "rolled") == "DEPLOY_FAILED", 120, 0.5)
        assert {success.version for success in load.wait_for_more(100)} == {"1"}
        deploy(rolled=fragile("3", num_replicas=2))
        eventually(lambda: {success.version for success in load.wait_for_more()} == {"3"})
    assert load.failures == []


@pytest.mark.ci
def test_gateway_traffic_alone_scales_up_and_down(cluster, gateway, deploy):
    deploy(elastic=fragile(autoscaling_config=QUICK_SCALING | {"max_replicas": 3}))
    gateway.wait_for_apps(["elastic"])
    url = f"{gateway.url}/elastic?sleep=0.5"
    with Load(url, clients=1) as trickle:
        trickle.wait_for_more(2, 120)
        with Load(url, clients=8) as rush:
            cluster.wait_for_replicas("elastic", 3)
            eventually(lambda: len(rush.count("replica")) == 3)
        cluster.wait_for_replicas("elastic", 1)
        trickle.wait_for_more(2)
    cluster.wait_for_replicas("elastic", 0)
    assert trickle.failures == rush.failures == []


def agent_ports(cluster):
    """The ports of the agents in the replica of `probe`, by version."""

    def look(_actor):
        return {
            name.partition(".")[0]: [agent.port for agent in module._agents.values()]
            for name, module in sys.modules.copy().items()
            if name.endswith(".agent.install")
        }

    return cluster.in_replica(cluster.replicas("probe")[0], look)


@pytest.mark.ci
def test_installing_twice_is_harmless(cluster, gateway):
    before = agent_ports(cluster)
    with (
        Load(f"{gateway.url}/probe") as load,
        Bridge(cluster) as second,
        Gateway(cluster.home, bridges=[second]) as other,
    ):
        assert status_of(f"{other.wait_until_ready().url}/probe") == 200
    assert load.failures == []
    assert agent_ports(cluster) == before
    assert [len(ports) for ports in before.values()] == [1]


@pytest.mark.ci
def test_two_versions_share_a_replica_and_the_unused_agent_leaves(cluster, gateway, tmp_path):
    shutil.copytree(Path(product.__file__).parent, tmp_path / "gateway")
    with (tmp_path / "gateway/agent/agent.py").open("a") as agent:
        agent.write("# An earlier release.\n")
    with (tmp_path / "gateway/bridge/installer.py").open("a") as installer:
        installer.write("_LEASE_SECONDS, _RENEW_SECONDS = 5.0, 1.0\n")
    earlier = {"env": {"PYTHONPATH": str(tmp_path)}, "cwd": tmp_path}
    ours = agent_ports(cluster)

    with (
        Bridge(cluster, **earlier) as old_bridge,
        Gateway(cluster.home, "--drain-delay", 2, bridges=[old_bridge], **earlier) as old,
    ):
        old.wait_until_ready()
        ((old_port,),) = [ports for name, ports in agent_ports(cluster).items() if name not in ours]
        with Load(f"{old.url}/probe", f"{gateway.url}/probe") as load:
            load.wait_for_more(100)
            old.send_signal(signal.SIGTERM)
            load.urls = [f"{gateway.url}/probe"]
            assert old.wait() == 0
            old_bridge.send_signal(signal.SIGTERM)
            assert old_bridge.wait() == 0

            def has_left():
                with socket.socket() as sock:
                    return sock.connect_ex(("127.0.0.1", old_port)) != 0

            assert not has_left()
            eventually(has_left, interval=0.5)
            load.wait_for_more()
    assert load.failures == []
    assert len(load.count("url")) == 2
    assert len(load.count("replica")) == 1


def test_deploying_to_a_running_cluster_leaves_it_running(cluster, gateway):
    try:
        with Gateway(cluster.home, "examples.quickstart:app", cluster=cluster) as sidecar:
            sidecar.wait_until_ready().wait_for_route("/count?to=1")
            sidecar.send_signal(signal.SIGINT)
            assert sidecar.wait() == 0
            assert "WARNING" not in sidecar.log
        gateway.wait_for_route("/count?to=1")
    finally:
        cluster.delete("default")


@pytest.mark.parametrize("call", ["serve.status()", "ray.nodes()"])
def test_a_thread_that_outlasts_the_bridge_does_not_join_again(cluster, call):
    program = f"""
import threading, ray
from ray import serve
from gateway.ray_compat import driver

ray.init()
driver.leave()
late = threading.Thread(target=lambda: {call})
late.start()
late.join()
print("joined:", ray.is_initialized())
"""
    env = cluster.env | {"RAY_ADDRESS": cluster.address}
    output = subprocess.check_output([sys.executable, "-c", program], env=env, timeout=120)
    assert b"joined: False" in output
