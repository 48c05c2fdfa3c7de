"""Starts the agent in a running replica, or renews the one that is there."""

import asyncio
import concurrent.futures
import contextvars
import errno
import socket
from collections.abc import Mapping
from typing import Any

from .agent import Agent
from .host import Host, missing_names
from .llm_call import server_in

_agents: dict[tuple[bool, Any], Agent] = {}


def install(actor: Any, orders: Mapping[str, Any]) -> int:
    """Returns the agent's port. Raises if this replica cannot have one."""
    replica = actor._replica_impl
    if missing := missing_names(replica):
        raise RuntimeError(f"this Ray version lacks Replica.{missing[0]}")

    result: concurrent.futures.Future[int] = concurrent.futures.Future()

    def on_system_loop() -> None:
        try:
            result.set_result(_ensure_agent(replica, orders))
        except Exception as error:
            result.set_exception(error)

    # An empty context, so that nothing of the bridge's call stays with the agent's tasks.
    context = contextvars.Context()
    if asyncio._get_running_loop() is replica._event_loop:
        context.run(on_system_loop)
    else:
        replica._event_loop.call_soon_threadsafe(on_system_loop, context=context)
    return result.result()


def _ensure_agent(replica: Any, orders: Mapping[str, Any]) -> int:
    variant = (orders["identity"] is not None, orders["ports"])
    agent = _agents.get(variant)
    if agent is None or agent.removed:
        host = Host(replica)
        server_in(host)  # raises if this is a model server whose private names have moved
        sock = _listen(orders["host"], orders["ports"])
        agent = _agents[variant] = Agent(host, sock, orders["identity"])
    agent.renew(orders["keys"], orders["lease"])
    agent.services.grpc_methods = {**agent.services.grpc_methods, **orders["grpc_methods"]}
    return agent.port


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
