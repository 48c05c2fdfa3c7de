"""Turns the controller's view into the table's records."""

from collections.abc import Mapping

from gateway.bridge.controller import ClusterView
from gateway.bridge.installer import Installation
from gateway.control.records import (
    AppRecord,
    Backpressure,
    ClusterOptions,
    DeploymentKey,
    DeploymentRecord,
    GrpcServices,
    LlmApp,
    ReplicaRecord,
    RoutePattern,
    ServeProxy,
)
from gateway.control.snapshot import Snapshot
from gateway.ray_compat import names
from gateway.ray_compat.descriptions import ClusterDescription, Route
from gateway.ray_compat.driver import Node

_JAVA = "its replicas run Java"


def deployment_part(
    view: ClusterView, key: DeploymentKey, agents: Mapping[str, Installation]
) -> Snapshot:
    """One deployment's record, and one for each of its replicas that has an agent."""
    # Without a controller no new replica will start, so requests should not wait for one.
    unavailable = key in view.unavailable or (view.is_shut_down and not view.replicas.get(key))
    config, status = view.configs.get(key), view.status_of(key)
    paused = status is not None and status.has_no_capacity
    fallback = names.fallback_reason(autoscales=bool(config and config.autoscaling))
    # The last list of replicas is still better than a fallback that has no proxy to go to.
    has_proxy = view.description is not None and bool(view.description.proxies.nodes)
    if key in view.unreadable and (has_proxy or not view.replicas.get(key)):
        fallback = f"the gateway cannot read what Serve says about it ({view.unreadable[key]})"
    if config is None:
        # Publish no replica yet: the deployment may have a router that must not be bypassed.
        record = DeploymentRecord(not unavailable, fallback=fallback, paused=paused)
        return Snapshot(deployments={key: record})

    if config.balance is None:
        fallback = f"it uses the custom request router {config.router}"
    # A replica is on Ray's ring before it has an agent, so it is on ours too.
    listed = view.replicas.get(key, ())
    ring = config.ring and config.ring._replace(replicas=tuple(sorted(r.id for r in listed)))
    zones = view.description.zones if view.description else {}
    replicas = {}
    for replica in listed:
        agent = agents.get(replica.id)
        if replica.is_java:
            fallback = _JAVA
        elif agent and agent.error:
            fallback = f"the agent cannot start in its replicas ({agent.error})"
        elif agent and agent.port is not None:
            replicas[replica.id] = ReplicaRecord(
                deployment=key,
                host=replica.node_ip,
                port=agent.port,
                capacity=replica.capacity,
                node=replica.node_id,
                zone=replica.zone or zones.get(replica.node_id or ""),
                models=replica.models,
            )
    record = DeploymentRecord(
        available=not unavailable,
        scales_to_zero=config.scales_to_zero,
        max_queued=config.max_queued,
        refusal=Backpressure(*config.backpressure or ()),
        balance=config.balance or "least-load",
        fallback=fallback,
        paused=paused,
        ring=ring,
        router_difference=config.router_difference,
    )
    return Snapshot(deployments={key: record}, replicas=replicas)


def app_record(
    route: Route, ingress: str, deployment: DeploymentRecord, has_router: bool, llm: LlmApp | None
) -> AppRecord:
    """`deployment` is the record of the application's ingress."""
    fallback = deployment.fallback
    if route.is_java:
        fallback = _JAVA
    elif has_router:
        fallback = "it has an ingress request router"
    patterns = tuple(RoutePattern(*pattern) for pattern in route.patterns)
    # Ray's prefix router reads the prompt from a handle call, and fails on a proxy's request.
    difference = None if deployment.balance == "prefix" else deployment.router_difference
    return AppRecord(route.prefix, ingress, patterns, fallback, llm, difference)


def cluster_options(
    description: ClusterDescription,
    services: GrpcServices,
    node: Node,
    encrypt: bool,
    draining: bool,
) -> ClusterOptions:
    return ClusterOptions(
        cluster=node.cluster,
        ray=node.ray_version,
        node=node.id,
        zone=node.zone,
        encrypt=encrypt,
        proxy=ServeProxy(**description.proxies._asdict()),
        grpc=services,
        draining=draining,
        losses=names.losses(),
        finds_models=names.finds_models(),
        **description.options._asdict(),
    )
