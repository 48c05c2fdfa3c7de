"""The installed Ray's own objects, as its long poll delivers them, become plain descriptions."""

import asyncio
import dataclasses
import enum
import pickle
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError
from ray.serve._private import common
from ray.serve._private.config import DeploymentConfig
from ray.serve._private.long_poll import LongPollNamespace, LongPollState
from ray.serve._private.thirdparty.get_asgi_route_name import RoutePattern
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy, RequestRouterConfig

from gateway.ray_compat.driver import long_poll
from gateway.ray_compat.driver.actor_calls import ActorGoneError
from gateway.ray_compat.driver.controller import Controller
from gateway.ray_compat.driver.descriptions import Route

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


def controller_that_says(*answers, asked=None, replica_states=()):
    """What reaches the bridge has been pickled, and may name no class of the tests."""
    remaining = list(answers)
    details = [SimpleNamespace(state=state) for state in replica_states]
    states = {ID: SimpleNamespace(list_replica_details=lambda: details)}
    inside = SimpleNamespace(deployment_state_manager=SimpleNamespace(_deployment_states=states))

    def listen(seen):
        if asked is not None:
            asked.append(seen)
        answer = remaining.pop(0)
        if isinstance(answer, dict):
            return {
                topic: SimpleNamespace(object_snapshot=value, snapshot_id=7)
                for topic, value in answer.items()
            }
        return answer

    async def call(function, answer, *others):
        if isinstance(answer, Exception):
            raise answer
        sent = pickle.dumps(function(inside, answer, *others))
        assert __name__.encode() not in sent
        return pickle.loads(sent)

    remote = {"listen_for_change": listen, "__ray_call__": call}
    return Controller(SimpleNamespace(**{n: SimpleNamespace(remote=f) for n, f in remote.items()}))


def take(updates, count=1):
    async def collect():
        return [await anext(updates) for _ in range(count)]

    return asyncio.run(collect())[-1]


def test_routes():
    endpoint = common.EndpointInfo("/a", route_patterns=[RoutePattern(["GET"], "/a/{b}")])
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


class Mine:
    pass


class Name(str, enum.Enum):
    SMALL = "small"


def my_policy(_context):
    return 1, {}


def test_no_object_of_a_users_reaches_the_bridge():
    replica = dataclasses.replace(
        REPLICA,
        multiplexed_model_ids=[Name.SMALL, "half \ud800"],
        routing_stats={"load": Mine()},
        replica_metadata={"gpu": Mine()},
    )
    loop = []
    loop.append(loop)
    object.__setattr__(replica, "field_of_a_later_ray", {Mine(): [Mine, loop]})
    policy = AutoscalingPolicy(policy_function=my_policy, policy_kwargs={"size": Name.SMALL})
    config = DeploymentConfig(
        user_config={"size": Name.SMALL},
        autoscaling_config=AutoscalingConfig(policy=policy),
        request_router_config=RequestRouterConfig(request_router_kwargs={"size": Name.SMALL}),
    )
    answer = {TARGETS: common.DeploymentTargetInfo(True, [replica]), CONFIG: config}
    update = take(controller_that_says(answer).watch_deployment(KEY))
    assert update.replica_set.replicas[0].models == ("half ?", "small")
    assert update.config.autoscaling is not None


def test_an_empty_list_is_believed_at_once_while_a_replica_is_reconfigured():
    answer = {TARGETS: common.DeploymentTargetInfo(True, [])}
    controller = controller_that_says(answer, replica_states=[common.ReplicaState.UPDATING])
    assert take(controller.watch_deployment(KEY)).replica_set == ((), True)


def test_an_empty_list_is_asked_for_again_while_a_replica_is_recovered(monkeypatch):
    monkeypatch.setattr(long_poll, "_RECOVERY_SECONDS", 0)
    empty, full = ({TARGETS: common.DeploymentTargetInfo(True, r)} for r in ([], [REPLICA]))
    asked, states = [], [common.ReplicaState.RECOVERING]
    controller = controller_that_says(empty, full, asked=asked, replica_states=states)
    assert len(take(controller.watch_deployment(KEY)).replica_set.replicas) == 1
    assert [seen[TARGETS] for seen in asked] == [-1, -1]
