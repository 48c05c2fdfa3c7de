"""The controller or the GCS stops, restarts, is replaced, or says something senseless."""

import os
import signal
import time

import pytest

from tests.apps.fragile import fragile
from tests.apps.probe import probe
from tests.support.gateways import status_of
from tests.support.load import Load
from tests.support.process import eventually
from tests.support.watch import metric

pytestmark = pytest.mark.slow


def controller_pid(cluster):
    return cluster.in_controller(lambda _: os.getpid())


@pytest.mark.ci
def test_traffic_outlasts_a_controller_restart(cluster, gateway, deploy):
    with Load(f"{gateway.url}/probe") as load:
        os.kill(controller_pid(cluster), signal.SIGKILL)
        load.wait_for_more()
        deploy(later=probe())
        gateway.wait_for_route("/later")
    assert load.failures == []


@pytest.mark.ci
def test_traffic_outlasts_a_frozen_control_plane(cluster, gateway):
    def contact_age():
        return metric(gateway, "gateway_table_age_seconds")

    (gcs,) = cluster.head.descendants("gcs_server --")
    controller = controller_pid(cluster)
    with Load(f"{gateway.url}/probe") as load:
        try:
            gcs.suspend()
            time.sleep(3)
            load.wait_for_more()
            os.kill(controller, signal.SIGSTOP)
            eventually(lambda: contact_age() > 5, interval=0.5)
            load.wait_for_more()
            assert status_of(f"{gateway.admin_url}/ready") == 200
        finally:
            gcs.resume()
            os.kill(controller, signal.SIGCONT)
        eventually(lambda: contact_age() < 3, interval=0.5)
    assert load.failures == []


@pytest.mark.ci
@pytest.mark.parametrize("senseless", ["list", "replica"])
def test_an_update_that_raises_stops_no_other(cluster, bridge, gateway, deploy, senseless):
    def publish(controller, senseless):
        from ray.serve._private.common import DeploymentID, DeploymentTargetInfo
        from ray.serve._private.long_poll import LongPollNamespace

        id = DeploymentID("Probe", "probe")
        real = controller.deployment_state_manager.get_running_replica_infos()[id]
        targets = {
            "list": None,
            "replica": DeploymentTargetInfo(True, [None]),
            None: DeploymentTargetInfo(True, real),
        }
        topic = (LongPollNamespace.DEPLOYMENT_TARGETS, id)
        controller.long_poll_host.notify_changed({topic: targets[senseless]})

    complaints = bridge.log.count("trying again")
    with Load(f"{gateway.url}/probe") as load:
        cluster.in_controller(publish, senseless)
        eventually(lambda: bridge.log.count("trying again") > complaints)
        deploy(**{senseless: fragile(autoscaling_config={"min_replicas": 0})})
        gateway.wait_for_apps([senseless])
        cluster.in_controller(publish, None)
        load.wait_for_more()
    assert load.failures == []


@pytest.mark.ci
def test_a_replaced_controller_is_followed(cluster, gateway, deploy):
    def kill_for_good():
        import ray
        from ray.serve.context import _set_global_client

        ray.kill(ray.get_actor("SERVE_CONTROLLER_ACTOR", "serve"), no_restart=True)
        _set_global_client(None)

    deploy(busy=fragile(autoscaling_config={"look_back_period_s": 2, "metrics_interval_s": 0.5}))
    gateway.wait_for_route("/busy")
    with Load(f"{gateway.url}/busy?sleep=0.2") as load:
        cluster.call(kill_for_good)
        load.wait_for_more(60)
        cluster.start_serve("Disabled")
        deploy(later=probe())
        gateway.wait_for_route("/later")
        # The replica still holds the old controller's handle, and its load must reach the new one.
        eventually(lambda: cluster.demand("busy", "Fragile") > 2, interval=0.5)
    assert load.failures == []


@pytest.mark.ci
def test_serve_can_be_shut_down_and_started_again(cluster, gateway, http):
    def shut_down():
        from ray import serve

        serve.shutdown()

    cluster.call(shut_down)
    try:
        eventually(lambda: status_of(f"{gateway.url}/probe") in (404, 503))
    finally:
        cluster.start_serve("Disabled").deploy(probe=probe("again"))
    gateway.wait_for_route("/probe")
    assert http.get(f"{gateway.url}/probe").json()["version"] == "again"
