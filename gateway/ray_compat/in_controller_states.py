"""Runs inside Serve's controller. Like `in_actors`, it is pickled by value and returns plain data.

The controller's own summary describes every replica, so this reads its state managers instead.
"""

from __future__ import annotations

import time
from typing import Any

# A replica takes its resources some time before it has a process.
_PLACEMENT_SECONDS = 5.0
_STARTING_EXAMINED = 16


def read_states(controller: Any) -> dict[str, Any]:
    manager = controller.application_state_manager
    apps = {
        name: {
            "status": info.status.value,
            "message": info.message,
            "route": manager.get_route_prefix(name),
            "ingress": manager.get_ingress_deployment_name(name),
            "deployments": {},
        }
        for name, info in manager.list_app_statuses().items()
    }
    nodes = controller.cluster_node_info_cache
    free = list(nodes.get_available_resources_per_node().values())
    for id, state in controller.deployment_state_manager._deployment_states.items():
        if id.app_name in apps and state.target_info is not None:
            apps[id.app_name]["deployments"][id.name] = _deployment(state, free)
    # Serve never drains the proxy on its controller's node.
    draining = set(nodes.get_draining_nodes()) - {controller._controller_node_id}
    return {"apps": apps, "draining_nodes": draining}


def _deployment(state: Any, free: list[dict[str, float]]) -> dict[str, Any]:
    from ray.serve._private.common import ReplicaState

    replicas = state._replicas
    not_started = [ReplicaState.STARTING, ReplicaState.STOPPING]
    starting = replicas.get([ReplicaState.STARTING])[:_STARTING_EXAMINED]
    # Older releases do not know which handles a replica holds.
    callees = [
        (callee.app_name, callee.name)
        for replica in replicas.get([ReplicaState.RUNNING])[-1:]
        for callee in getattr(replica, "get_outbound_deployments", list)() or ()
    ]
    return {
        "status": state.curr_status_info.status.value,
        "message": state.curr_status_info.message,
        "running": replicas.count() - replicas.count(states=not_started),
        "target": state.target_num_replicas,
        "has_no_capacity": state.target_info.target_capacity == 0,
        "lacks": next(filter(None, (_lacks(replica, free) for replica in starting)), {}),
        "callees": tuple(sorted(callees)),
    }


def _lacks(replica: Any, free: list[dict[str, float]]) -> dict[str, float]:
    """What a replica asks for, if it has no node and no node has that much free."""
    if replica.actor_node_id or time.time() - (replica._start_time or 0) < _PLACEMENT_SECONDS:
        return {}
    asked = {name: n for name, n in (replica._actor.actor_resources or {}).items() if n}
    fits = any(all(node.get(name, 0) >= n for name, n in asked.items()) for node in free)
    return {} if fits else asked
