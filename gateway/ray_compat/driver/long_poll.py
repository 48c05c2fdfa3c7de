"""Serve's long poll, through which the controller pushes routes, replicas and configuration."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Iterable
from types import SimpleNamespace
from typing import Any

import ray

from ...routing.ring import RingLayout, ServeRing
from .. import names
from ..load_report import autoscaling_window
from .actor_calls import ReplicaActor, run_in_actor
from .descriptions import (
    DeploymentConfig,
    DeploymentKey,
    DeploymentUpdate,
    ReplicaSet,
    Route,
    RunningReplica,
)

# The controller does not have our package, so `_plain_updates` travels with its code.
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

# The router of every deployment, on releases that offer no choice.
_ONLY_ROUTER = "ray.serve:PowerOfTwoChoicesRequestRouter"
_BALANCE_BY_ROUTER = {
    "PowerOfTwoChoicesRequestRouter": "least-load",
    "RoundRobinRouter": "round-robin",
    "ConsistentHashRouter": "session",
    "PrefixCacheAffinityRouter": "prefix",
}
_RING_OPTIONS = {"num_virtual_nodes", "num_fallback_replicas"}
# `_plain` skips these fields. They hold users' data, which may be large, and we never read them.
_UNREAD = ("user_config", "routing_stats", "replica_metadata", "policy")
_MAX_DEPTH = 8
_RECOVERY_SECONDS = 0.5


async def watch_routes(controller: Any) -> AsyncIterator[dict[DeploymentKey, Route]]:
    from ray.serve._private.long_poll import LongPollNamespace

    async for updates in _listen(controller, [LongPollNamespace.ROUTE_TABLE]):
        for endpoints in updates.values():
            yield {(id.app_name, id.name): _route(info) for id, info in endpoints}


async def watch_deployment(controller: Any, key: DeploymentKey) -> AsyncIterator[DeploymentUpdate]:
    from ray.serve._private.common import DeploymentID
    from ray.serve._private.long_poll import LongPollNamespace

    deployment_id = DeploymentID(name=key[1], app_name=key[0])
    config = (LongPollNamespace.DEPLOYMENT_CONFIG, deployment_id)
    targets = (LongPollNamespace.DEPLOYMENT_TARGETS, deployment_id)
    async for updates in _listen(controller, [targets, config]):
        yield DeploymentUpdate(
            _config(updates[config]) if config in updates else None,
            _replica_set(updates[targets]) if targets in updates else None,
        )


async def _listen(controller: Any, topics: Iterable[Any]) -> AsyncIterator[dict[Any, Any]]:
    """Yields the topics' present values, as `_plain` leaves them, and then those that change.

    An answer can hold users' objects, which only the controller is sure to be able to load. So
    we never open it: Ray hands it straight back to the controller, which makes it plain.
    """
    seen = dict.fromkeys(topics, -1)
    while True:
        answer = controller.listen_for_change.remote(seen)
        updates = await run_in_actor(controller, _plain_updates, answer, not names.RECOVERY.lost)
        if updates:
            seen = seen | {topic: number for topic, (number, _) in updates.items()}
            yield {topic: value for topic, (_, value) in updates.items()}
        else:
            # The poll timed out, or its answer was held back and would come again at once.
            await asyncio.sleep(0 if updates is None else _RECOVERY_SECONDS)


def _plain_updates(
    controller: Any, answer: Any, sees_recovery: bool
) -> dict[Any, tuple[int, Any]] | None:
    """Runs in the controller. Gives each topic's version and value, or None after a timeout."""
    if not isinstance(answer, dict):
        return None
    return {
        topic: (update.snapshot_id, _plain(update.object_snapshot))
        for topic, update in answer.items()
        if not (sees_recovery and _is_falsely_empty(controller, topic, update.object_snapshot))
    }


def _is_falsely_empty(controller: Any, topic: Any, value: Any) -> bool:
    """A restarted controller can list no replica while it is still getting back in touch.

    Any other empty list must be passed on at once. For example, Serve unlists a replica during its
    `reconfigure`, when it is alive but must get no requests.
    """
    if getattr(value, "running_replicas", None) != []:
        return False
    state = controller.deployment_state_manager._deployment_states.get(topic[1])
    return state is not None and any(r.state == "RECOVERING" for r in state.list_replica_details())


def _plain(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """Ray's records become namespaces, dicts become pairs, and users' objects become None."""
    if value is None or isinstance(value, bool | ray.actor.ActorHandle):
        return value
    if isinstance(value, str):
        # This also unwraps a user's enum, and mends text that no message could carry.
        return str.encode(value, errors="replace").decode()
    if isinstance(value, bytes):
        return bytes(value)
    for kind in (int, float):
        if isinstance(value, kind):
            return kind(value)
    if depth and type(value).__module__.startswith("ray."):
        is_named_tuple = isinstance(value, tuple)
        keys = type(value).__match_args__ if is_named_tuple else getattr(value, "__dict__", ())
        fields = {n: _plain(getattr(value, n), depth - 1) for n in keys if n not in _UNREAD}
        return SimpleNamespace(**fields)
    if depth and isinstance(value, dict | list | tuple | set):
        items = value.items() if isinstance(value, dict) else value
        return [_plain(item, depth - 1) for item in items]
    return None


def _route(endpoint_info: Any) -> Route:
    listed = None if names.ROUTE_TEMPLATES.lost else getattr(endpoint_info, "route_patterns", None)
    patterns = tuple(map(_pattern, listed or ()))
    return Route(endpoint_info.route, patterns, endpoint_info.app_is_cross_language)


def _pattern(pattern: Any) -> tuple[tuple[str, ...] | None, str]:
    if isinstance(pattern, str):
        return None, pattern
    return None if pattern.methods is None else tuple(pattern.methods), pattern.path


def _router(deployment_config: Any) -> tuple[str, Any]:
    """The request router's import path and options. Ray 2.47 has no `request_router_config`."""
    if not any("router" in field for field in vars(deployment_config)):
        return _ONLY_ROUTER, None
    # No default for the class: if its name moved, a custom router would be bypassed in silence.
    owner = getattr(deployment_config, "request_router_config", deployment_config)
    return str(owner.request_router_class), getattr(owner, "request_router_kwargs", None)


def _config(deployment_config: Any) -> DeploymentConfig:
    scaling = deployment_config.autoscaling_config
    backpressure = getattr(deployment_config, "backpressure_config", None)
    router, options = _router(deployment_config)
    router_name = router.replace(":", ".").rpartition(".")[2]
    balance = _BALANCE_BY_ROUTER.get(router_name) if router.startswith("ray.") else None
    ring = difference = None
    if balance == "session":
        try:
            ring = _ring(dict(options or ()))
        except Exception as error:
            difference = f"the gateway cannot copy its {router_name} ({error!r})"
    elif balance == "prefix":
        difference = f"its {router_name} chooses other replicas than `balance: prefix` would"
    elif balance and options:
        difference = f"the gateway does not know the options of its {router_name}"
    return DeploymentConfig(
        scales_to_zero=(scaling.min_replicas if scaling else deployment_config.num_replicas) == 0,
        max_queued=deployment_config.max_queued_requests,
        backpressure=backpressure and (backpressure.status_code, backpressure.retry_after_s),
        router=router,
        balance=balance,
        autoscaling=autoscaling_window(deployment_config),
        ring=ring,
        router_difference=difference,
    )


def _ring(options: dict[str, Any]) -> RingLayout:
    """The layout of a `ConsistentHashRouter` with these options.

    Ray's own class reads the options and builds a ring of five sample replicas. This raises unless
    our ring ranks them the same for twenty sample sessions.
    """
    names.RING.require()
    from ray.serve._private.common import DeploymentID, ReplicaID
    from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter

    if unknown := options.keys() - _RING_OPTIONS:
        raise ValueError(f"unknown option {min(unknown)}")
    # Its constructor would register metrics, and the ring needs nothing from it.
    theirs: Any = object.__new__(ConsistentHashRouter)
    theirs._deployment_id = sample = DeploymentID("sample")
    # It would log this sample ring as if it were a deployment's.
    log = logging.getLogger("ray.serve")
    was_disabled, log.disabled = log.disabled, True
    try:
        theirs.initialize_state(**options)
        theirs._rebuild_ring(frozenset(ReplicaID(name, sample) for name in "abcde"))
    finally:
        log.disabled = was_disabled
    points, successors = int(theirs._num_virtual_nodes), int(theirs._num_fallback_replicas)
    layout = RingLayout(tuple("abcde"), points, successors)
    ours = ServeRing(layout)
    for session in map(str, range(20)):
        expected = [id.unique_id for id in theirs._lookup_ranked_replicas(session)]
        if list(ours.homes(session)) != expected:
            raise ValueError("this Ray has another ring")
    return layout._replace(replicas=())


def _replica_set(target_info: Any) -> ReplicaSet:
    replicas = tuple(map(_replica, target_info.running_replicas))
    # Before 2.61, a failed rollout counts as unavailable even while old replicas run.
    return ReplicaSet(replicas, target_info.is_available or bool(replicas))


def _replica(replica_info: Any) -> RunningReplica:
    return RunningReplica(
        id=replica_info.replica_id.unique_id,
        node_id=replica_info.node_id,
        node_ip=replica_info.node_ip,
        zone=replica_info.availability_zone,
        capacity=replica_info.max_ongoing_requests,
        models=tuple(sorted(replica_info.multiplexed_model_ids)),
        is_java=replica_info.is_cross_language,
        actor=ReplicaActor(replica_info),
    )
