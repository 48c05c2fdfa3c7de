"""Starts the agent in a running replica, or renews the one that is there."""

import asyncio
import concurrent.futures
import contextvars
import dataclasses
import errno
import functools
import inspect
import socket
from collections.abc import Mapping
from typing import Any

from ..ray_compat import names
from ..ray_compat.handles import hook
from ..ray_compat.replica.adapter import ReplicaAdapter
from ..ray_compat.replica.parts import adapt, system_loop_of
from .agent import Agent, Bootstrap
from .call import logger
from .handles.switch import Switch
from .llm_call import model_for

# One for each way of listening that a bridge has asked for: with TLS or not, and on which ports.
_agents: dict[tuple[bool, tuple[int, int] | None], Agent] = {}
_switch_of = functools.cache(Switch)  # A replica has one, which all its agents share.


def install(actor: Any, bootstrap: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the agent's port, and the gRPC methods that it has. Raises if it cannot start."""
    loop = system_loop_of(actor)
    result: concurrent.futures.Future[dict[str, Any]] = concurrent.futures.Future()

    def on_system_loop() -> None:
        try:
            result.set_result(_ensure_agent(actor, Bootstrap.decode(bootstrap)))
        except Exception as error:
            result.set_exception(error)

    # An empty context, so that the agent's tasks inherit nothing from the bridge's call.
    context = contextvars.Context()
    if asyncio._get_running_loop() is loop:
        context.run(on_system_loop)
    else:
        loop.call_soon_threadsafe(on_system_loop, context=context)
    return result.result()


def _ensure_agent(actor: Any, bootstrap: Bootstrap) -> dict[str, Any]:
    variant = (bootstrap.identity is not None, bootstrap.ports)
    agent = _agents.get(variant)
    if agent is None or agent.removed:
        # Both raise if one of Ray's names has moved, so they come before the socket.
        adapter = _with_carried_children(adapt(actor), actor)
        model = model_for(adapter.user_code)
        sock = _listen(bootstrap.host, bootstrap.ports)
        agent = _agents[variant] = Agent(adapter, model, sock, bootstrap.identity)
    agent.renew(bootstrap)
    if bootstrap.link_handles != "off" and not names.HANDLES.lost:
        encrypted, all_traffic = bootstrap.identity is not None, bootstrap.link_handles == "all"
        _switch_of(actor).turn_on(agent, encrypted, all_traffic)
    else:
        hook.turn_off_any(actor)
    # Serve calls the method that has the last part of the path as its name.
    instance = agent.context.adapter.user_code.instance
    paths = [
        path
        for path in bootstrap.grpc_methods
        if inspect.getattr_static(instance, path.rpartition("/")[2], None) is not None
    ]
    return {"port": agent.port, "grpc_methods": paths}


def _with_carried_children(adapter: ReplicaAdapter, actor: Any) -> ReplicaAdapter:
    """A request's handle calls may be on the link, carried by this agent or by another."""
    cancellers = hook.cancellers(actor)

    def cancel_children(internal_id: str) -> None:
        for cancel in (adapter.cancel_children, *cancellers):
            try:
                cancel(internal_id)
            except Exception:  # The request itself must still be cancelled.
                logger.exception("The gateway's agent could not cancel a request's handle calls.")

    return dataclasses.replace(adapter, cancel_children=cancel_children)


def _listen(host: str, ports: tuple[int, int] | None) -> socket.socket:
    first, last = ports or (0, 0)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in range(first, last + 1):
        try:
            return socket.create_server((host, port), family=family, backlog=1024)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise RuntimeError(f"ports {first}-{last} are all in use; widen --link-ports")
