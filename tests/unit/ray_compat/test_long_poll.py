"""The installed Ray's own objects, as its long poll delivers them, become plain descriptions."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError
from ray.serve._private import common
from ray.serve._private.config import DeploymentConfig
from ray.serve._private.long_poll import LongPollNamespace, LongPollState
from ray.serve.config import AutoscalingConfig

from gateway.ray_compat.actor_calls import ActorGoneError
from gateway.ray_compat.controller import Controller
from gateway.ray_compat.descriptions import Route

KEY = ("app", "Model")
ID = common.DeploymentID(name="Model", app_name="app")
TARGETS = (LongPollNamespace.DEPLOYMENT_TARGETS, ID)
CONFIG = (LongPollNamespace.DEPLOYMENT_CONFIG, ID)
REPLICA = common.RunningReplicaInfo(
    replica_id=common.ReplicaID("r1", ID),
    node_id="node",
    node_ip="127.0.0.1",
    availability_zone="zone",
    actor_name="",
    max_ongoing_requests=5,
    multiplexed_model_ids=["b", "a"],
)


def controller_that_says(*answers, asked=None):
    remaining = list(answers)

    async def listen(seen):
        if asked is not None:
            asked.append(seen)
        answer = remaining.pop(0)
        if isinstance(answer, Exception):
            raise answer
        if isinstance(answer, dict):
            return {
                topic: SimpleNamespace(object_snapshot=value, snapshot_id=7)
                for topic, value in answer.items()
            }
        return answer

    return Controller(SimpleNamespace(listen_for_change=SimpleNamespace(remote=listen)))


def take(updates, count=1):
    async def collect():
        return [await anext(updates) for _ in range(count)]

    return asyncio.run(collect())[-1]


def test_routes():
    endpoint = common.EndpointInfo(
        "/a", route_patterns=[SimpleNamespace(methods=["GET"], path="/a/{b}")]
    )
    controller = controller_that_says({LongPollNamespace.ROUTE_TABLE: {ID: endpoint}})
    assert take(controller.watch_routes()) == {KEY: Route("/a", ((("GET",), "/a/{b}"),))}


def test_a_replica():
    controller = controller_that_says({TARGETS: common.DeploymentTargetInfo(True, [REPLICA])})
    update = take(controller.watch_deployment(KEY))
    (replica,) = update.replica_set.replicas
    assert replica[:-1] == ("r1", "node", "127.0.0.1", "zone", 5, ("a", "b"), False)
    assert update.config is None


@pytest.mark.parametrize("replicas", [[], [REPLICA]])
def test_a_failed_deployment_is_unavailable_only_without_replicas(replicas):
    controller = controller_that_says({TARGETS: common.DeploymentTargetInfo(False, replicas)})
    assert take(controller.watch_deployment(KEY)).replica_set.available == bool(replicas)


def test_a_configuration():
    scaling = AutoscalingConfig(min_replicas=0, look_back_period_s=40)
    theirs = DeploymentConfig(autoscaling_config=scaling, max_queued_requests=3)
    config = take(controller_that_says({CONFIG: theirs}).watch_deployment(KEY)).config
    assert (config.scales_to_zero, config.max_queued, config.balance) == (True, 3, "least-load")
    assert config.autoscaling == (40, scaling.metrics_interval_s)


def test_each_poll_names_what_it_has_seen_and_a_timeout_yields_nothing():
    news, asked = {CONFIG: DeploymentConfig()}, []
    controller = controller_that_says(news, LongPollState.TIME_OUT, news, asked=asked)
    take(controller.watch_deployment(KEY), 2)
    assert [(seen[TARGETS], seen[CONFIG]) for seen in asked] == [(-1, -1), (-1, 7), (-1, 7)]


def test_rays_exceptions_are_translated():
    with pytest.raises(ActorGoneError):
        take(controller_that_says(ActorDiedError()).watch_routes())
