"""Serve's long poll, through which the controller pushes routes, replicas and configuration."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

from ray.serve._private.common import DeploymentID
from ray.serve._private.long_poll import LongPollNamespace

from .actor_calls import ReplicaActor, translated_errors
from .descriptions import (
    DeploymentConfig,
    DeploymentKey,
    DeploymentUpdate,
    ReplicaSet,
    Route,
    RunningReplica,
)
from .load_report import autoscaling_window

# Of a release in which a deployment cannot choose one.
_ONLY_ROUTER = "ray.serve:PowerOfTwoChoicesRequestRouter"
_BALANCE_BY_ROUTER = {
    "PowerOfTwoChoicesRequestRouter": "least-load",
    "RoundRobinRouter": "round-robin",
    "ConsistentHashRouter": "session",
    "PrefixCacheAffinityRouter": "prefix",
}


async def watch_routes(controller: Any) -> AsyncIterator[dict[DeploymentKey, Route]]:
    async for updates in _listen(controller, [LongPollNamespace.ROUTE_TABLE]):
        for endpoints in updates.values():
            yield {(id.app_name, id.name): _route(info) for id, info in endpoints.items()}


async def watch_deployment(controller: Any, key: DeploymentKey) -> AsyncIterator[DeploymentUpdate]:
    deployment_id = DeploymentID(name=key[1], app_name=key[0])
    config = (LongPollNamespace.DEPLOYMENT_CONFIG, deployment_id)
    targets = (LongPollNamespace.DEPLOYMENT_TARGETS, deployment_id)
    async for updates in _listen(controller, [targets, config]):
        yield DeploymentUpdate(
            _config(updates[config]) if config in updates else None,
            _replica_set(updates[targets]) if targets in updates else None,
        )


async def _listen(controller: Any, topics: Iterable[Any]) -> AsyncIterator[dict[Any, Any]]:
    """Yields the topics' present values, and then those that change."""
    seen = dict.fromkeys(topics, -1)
    while True:
        with translated_errors():
            updates = await controller.listen_for_change.remote(seen)
        # Anything else means that the poll timed out.
        if isinstance(updates, dict):
            seen = seen | {topic: update.snapshot_id for topic, update in updates.items()}
            yield {topic: update.object_snapshot for topic, update in updates.items()}


def _route(endpoint_info: Any) -> Route:
    patterns = tuple(map(_pattern, getattr(endpoint_info, "route_patterns", None) or ()))
    return Route(endpoint_info.route, patterns, endpoint_info.app_is_cross_language)


def _pattern(pattern: Any) -> tuple[tuple[str, ...] | None, str]:
    if isinstance(pattern, str):
        return None, pattern
    return None if pattern.methods is None else tuple(pattern.methods), pattern.path


def _router(deployment_config: Any) -> str:
    """Its import path. The first releases with routers name it in the configuration itself."""
    if not any("router" in field for field in vars(deployment_config)):
        return _ONLY_ROUTER
    # No default for the class: if its name moved, a custom router would be bypassed in silence.
    owner = getattr(deployment_config, "request_router_config", deployment_config)
    return str(owner.request_router_class)


def _config(deployment_config: Any) -> DeploymentConfig:
    scaling = deployment_config.autoscaling_config
    backpressure = getattr(deployment_config, "backpressure_config", None)
    router = _router(deployment_config)
    router_name = router.replace(":", ".").rpartition(".")[2]
    return DeploymentConfig(
        scales_to_zero=(scaling.min_replicas if scaling else deployment_config.num_replicas) == 0,
        max_queued=deployment_config.max_queued_requests,
        backpressure=backpressure and (backpressure.status_code, backpressure.retry_after_s),
        router=router,
        balance=_BALANCE_BY_ROUTER.get(router_name) if router.startswith("ray.") else None,
        autoscaling=autoscaling_window(deployment_config),
    )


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
