"""Turns Serve's status of an application into the record that gateways show."""

import re

from gateway.control import observations as states
from gateway.control.observations import AppState, DeploymentState
from gateway.ray_compat.serve_states import AppStatus, DeploymentStatus

_BY_STATUS = {
    "NOT_STARTED": states.STARTING,
    "DEPLOYING": states.STARTING,
    "UPDATING": states.STARTING,
    "RUNNING": states.RUNNING,
    "HEALTHY": states.RUNNING,
    "UPSCALING": states.SCALING_UP,
    "DOWNSCALING": states.SCALING_DOWN,
    "UNHEALTHY": states.UNHEALTHY,
    "DEPLOY_FAILED": states.FAILED,
    "DELETING": states.DELETING,
}
_WHILE_DEPLOYING = (states.WAITING, states.STARTING, states.UPDATING)  # the worst first
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_HEAD, _TAIL = 500, 2500  # characters kept of a long message; a traceback ends with its error


def app_state(app: AppStatus) -> AppState:
    deployments = {encodable(name): _deployment_state(d) for name, d in app.deployments.items()}
    state = _BY_STATUS.get(app.status, app.status.lower())
    if state == states.STARTING:
        present = {each.state for each in deployments.values()}
        state = next(filter(present.__contains__, _WHILE_DEPLOYING), state)
    route, ingress = app.route and encodable(app.route), app.ingress and encodable(app.ingress)
    return AppState(state, _message(app.message), route, ingress, deployments)


def _deployment_state(deployment: DeploymentStatus) -> DeploymentState:
    state = _BY_STATUS.get(deployment.status, deployment.status.lower())
    message = deployment.message
    # Serve has no status for this, and says it in its message only after half a minute.
    if state in (states.STARTING, states.SCALING_UP) and (
        deployment.lacks or "to be scheduled" in message
    ):
        state = states.WAITING
        if "to be scheduled" not in message:
            asked = ", ".join(f"{name}: {n:g}" for name, n in sorted(deployment.lacks.items()))
            message = f"No node has the resources free that a replica asks for ({asked})."
    elif state == states.STARTING and deployment.running:
        state = states.UPDATING
    elif state == states.RUNNING and not deployment.target:
        state = states.SCALED_TO_ZERO
    callees = tuple((encodable(app), encodable(name)) for app, name in deployment.callees)
    return DeploymentState(state, _message(message), deployment.running, deployment.target, callees)


def _message(text: str | None) -> str:
    text = _COLOUR.sub("", text or "").strip()
    return encodable(
        text if len(text) <= _HEAD + _TAIL else f"{text[:_HEAD]}\n...\n{text[-_TAIL:]}"
    )


def encodable(text: str) -> str:
    """An exception may quote half a surrogate pair, which no message could carry."""
    return text.encode(errors="backslashreplace").decode()
