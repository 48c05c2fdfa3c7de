"""Turns handle calls on the link on and off in this replica. On the system loop."""

import logging
import secrets
from functools import partial
from typing import TYPE_CHECKING, Any

from ...ray_compat.handles import hook
from ...ray_compat.replica.hooks import Hooks
from ...wire.handshake import link_key
from ..agent import Agent
from ..stats import count_not_carried

if TYPE_CHECKING:
    from ...ray_compat.handles.replica import LocalReplica
    from .client import Interceptor

logger = logging.getLogger("ray.serve")


class Switch:
    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._replica: LocalReplica | None = None
        # Made here and told only to Ray, so that no gateway can learn or derive it.
        self._secret = secrets.token_hex(32)
        self._agent: Agent | None = None  # while it is on
        self._interceptor: Interceptor | None = None
        self._hooks = Hooks()

    def turn_on(self, agent: Agent, encrypted: bool, all_traffic: bool) -> None:
        """Without `all_traffic`, only the calls of gateways' requests take the link."""
        if agent is not self._agent:
            hook.take_over(self._actor, self._turn_off)
            self._agent = agent
            agent.on_removed = partial(self._on_agent_removed, agent)
            try:
                self._interceptor = self._open(agent, encrypted)
            except Exception as error:
                logger.warning("Handle calls stay with Serve's router in this replica: %r", error)
            take = self._interceptor.take if self._interceptor else _count_as_unsupported
            self._hooks = hook.intercept(take)
        if self._interceptor is not None:
            self._interceptor.takes_all_traffic = all_traffic

    def _open(self, agent: Agent, encrypted: bool) -> "Interceptor":
        """Accept other replicas' calls, and return the interceptor of this replica's own."""
        # Imported late, because they need names that not every release of Ray has.
        from ...ray_compat.handles.replica import LocalReplica
        from .client import Interceptor
        from .incoming import HandlePeer

        if self._replica is None:
            self._replica = LocalReplica(self._actor)
            hook.cancellers(self._actor).append(self._replica.open_calls.cancel_children)
        replica = self._replica
        agent.entries[link_key(self._secret, replica.id)] = lambda channel: HandlePeer(
            replica, agent, channel, stopped=agent is not self._agent
        )
        hook.advertise(self._actor, hook.HandleEndpoint(agent.port, self._secret, encrypted))
        return Interceptor(replica, encrypted)

    def _turn_off(self) -> None:
        """Calls that have started run to their end. The others go to Serve's router."""
        assert self._agent is not None
        agent, self._agent = self._agent, None
        self._hooks.remove_all()
        if self._interceptor is not None:
            self._interceptor.retire()
            self._interceptor = None
        hook.advertise(self._actor, None)
        for peer in agent.peers:
            if not peer.is_gateway:
                peer.stop()

    def _on_agent_removed(self, agent: Agent) -> None:
        if agent is self._agent:
            hook.turn_off_any(self._actor)


def _count_as_unsupported(handle: Any, *_: Any) -> None:
    count_not_carried(hook.callee_of(handle), "unsupported")
