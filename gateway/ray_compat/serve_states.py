"""Serve's own status for every application and deployment, whether or not it can serve."""

from typing import NamedTuple

import ray

from . import in_controller_states, names
from .actor_calls import run_in_actor
from .controller import Controller
from .descriptions import DeploymentKey

ray.cloudpickle.register_pickle_by_value(in_controller_states)


class DeploymentStatus(NamedTuple):
    status: str  # Serve's word, such as UPDATING
    message: str
    running: int  # replicas that have started and are not stopping
    target: int
    has_no_capacity: bool  # `target_capacity` is 0
    lacks: dict[str, float]  # the resources that a replica waits for
    callees: tuple[DeploymentKey, ...]  # those that it holds a handle to, if Serve knows


class AppStatus(NamedTuple):
    status: str  # Serve's word, such as DEPLOY_FAILED
    message: str
    route: str | None
    ingress: str | None
    deployments: dict[str, DeploymentStatus]


class ServeStatus(NamedTuple):
    apps: dict[str, AppStatus]
    draining_nodes: frozenset[str]


async def read_status(controller: Controller) -> ServeStatus:
    if names.STATES.lost:
        return ServeStatus({}, frozenset())
    found = await run_in_actor(controller._actor, in_controller_states.read_states)
    apps = {}
    for name, app in found["apps"].items():
        deployments = {n: DeploymentStatus(**each) for n, each in app["deployments"].items()}
        apps[name] = AppStatus(**app | {"deployments": deployments})
    return ServeStatus(apps, frozenset(found["draining_nodes"]))
