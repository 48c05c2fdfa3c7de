"""The ports of those of Serve's proxies that their node's environment has moved."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any

from . import in_actors
from .actor_calls import CallError, run_in_actor

logger = logging.getLogger(__name__)

_ANSWER_SECONDS = 2.0

Ports = tuple[int, int]  # for HTTP and for gRPC


class ProxyPorts:
    """Only a proxy knows its own ports, so each is asked once."""

    def __init__(self) -> None:
        self._known: dict[Any, Ports] = {}

    async def moved(self, actors: Mapping[str, Any], usual: Ports) -> dict[str, Ports]:
        """`actors` and the result are by node address."""
        self._known = {a: self._known[a] for a in actors.values() if a in self._known}
        await asyncio.gather(
            *(self._ask(a, usual) for a in actors.values() if a not in self._known)
        )
        ports = {node: self._known.get(actor, usual) for node, actor in actors.items()}
        return {node: own for node, own in ports.items() if own != usual}

    async def _ask(self, actor: Any, usual: Ports) -> None:
        try:
            answer = run_in_actor(actor, in_actors.proxy_ports, usual)
            self._known[actor] = await asyncio.wait_for(answer, _ANSWER_SECONDS)
        except (CallError, asyncio.TimeoutError) as error:
            logger.debug("A proxy did not name its ports, and will be asked again: %r", error)
