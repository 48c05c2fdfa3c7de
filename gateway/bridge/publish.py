"""Turns the controller's view into the table's plain records."""

from collections.abc import Mapping
from typing import Any

from gateway.bridge.controller import Key, View
from gateway.bridge.installer import Installation
from gateway.control.untyped import Records
from gateway.proxy.table import Record

_NATIVE_ROUTERS = {
    "PowerOfTwoChoicesRequestRouter": "least-load",
    "RoundRobinRouter": "round-robin",
    "ConsistentHashRouter": "session",
    "PrefixCacheAffinityRouter": "prefix",
}
_BRIDGE_ONLY = ("deployments", "grpc_servicers", "zones")


def may_sleep(config: Any) -> bool:
    scaling = config.autoscaling_config
    return bool((scaling.min_replicas if scaling else config.num_replicas) == 0)


def deployment_records(view: View, key: Key, agents: Mapping[str, Installation]) -> Records:
    """One deployment's record, and one for each replica that has an agent."""
    # Without a controller, no replica will come for a request that waits.
    hopeless = key in view.unavailable or (view.is_shut_down and not view.replicas.get(key))
    deployment: dict[str, Any] = {"available": not hopeless}
    records: Records = {("deployment", key): deployment}
    config = view.configs.get(key)
    if config is None:
        # Until its router is known, requests must wait rather than bypass it.
        return records

    deployment["may_sleep"] = may_sleep(config)
    deployment["max_queued"] = config.max_queued_requests
    if backpressure := getattr(config, "backpressure_config", None):
        deployment["refusal"] = (backpressure.status_code, backpressure.retry_after_s)
    router = str(config.request_router_config.request_router_class)
    balance = _NATIVE_ROUTERS.get(router.replace(":", ".").rpartition(".")[2])
    if balance and router.startswith("ray."):
        deployment["balance"] = balance
    else:
        deployment["fallback"] = f"it uses the custom request router {router}"

    for info in view.replicas.get(key, ()):
        replica_id = info.replica_id.unique_id
        agent = agents.get(replica_id) or Installation(info)
        if info.is_cross_language:
            deployment["fallback"] = "its replicas run Java"
        elif agent.error:
            deployment["fallback"] = f"the agent cannot start in its replicas ({agent.error})"
        elif agent.port is not None:
            records["replica", replica_id] = {
                "deployment": key,
                "host": info.node_ip,
                "port": agent.port,
                "node": info.node_id,
                "zone": info.availability_zone or view.description["zones"].get(info.node_id),
                "capacity": info.max_ongoing_requests,
                "models": tuple(sorted(info.multiplexed_model_ids)),
            }
    return records


def apps_with_routers(view: View) -> set[str]:
    makes = view.description["deployments"]
    return {app for (app, _), make in makes.items() if make["routes_ingress"]}


def app_record(ingress: Key, endpoint: Any, deployment: Record, has_router: bool) -> Record:
    """`deployment` is the record of the application's ingress."""
    app: dict[str, Any] = {"route": endpoint.route, "ingress": ingress[1]}
    if endpoint.route_patterns:
        app["patterns"] = tuple(
            (pattern.methods and tuple(pattern.methods), pattern.path)
            for pattern in endpoint.route_patterns
        )
    if endpoint.app_is_cross_language:
        app["fallback"] = "its replicas run Java"
    elif has_router:
        app["fallback"] = "it has an ingress request router"
    elif reason := deployment.get("fallback"):
        app["fallback"] = reason
    return app


def cluster_records(view: View, bridge_options: Mapping[str, Any]) -> Records:
    options = {name: value for name, value in view.description.items() if name not in _BRIDGE_ONLY}
    return {("options", ""): {**options, **bridge_options, "grpc": view.services}}
