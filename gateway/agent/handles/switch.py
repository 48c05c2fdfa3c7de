"""Turns handle calls on the link on and off in this replica. On the system loop."""

import logging
import secrets
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from ...ray_compat.handles import hook
from ...wire.channel import Channel
from ...wire.handshake import link_key
from ..agent import Agent
from ..stats import count_not_carried

if TYPE_CHECKING:
    from .carrier import Carrier

logger = logging.getLogger("ray.serve")


class Switch:
    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._carrier = _load_carrier(actor)
        # Made here and told only to Ray, so that no gateway can learn or derive it.
        self._secret = secrets.token_hex(32)
        self._agent: Agent | None = None  # while it is on
        self._stop_intercepting: Callable[[], None] = lambda: None

    def turn_on(self, agent: Agent, encrypted: bool) -> None:
        if agent is self._agent:
            return
        hook.take_over(self._actor, self._turn_off)
        self._agent = agent
        agent.on_removed = partial(self._on_agent_removed, agent)
        if (carrier := self._carrier) is None:
            self._stop_intercepting = hook.intercept(_count_as_unsupported)
            return
        carrier.encrypted = encrypted
        key = link_key(self._secret, carrier.replica_id)
        agent.entries[key] = partial(self._accept, carrier, agent)
        hook.advertise(self._actor, hook.Entry(agent.port, self._secret, encrypted))
        self._stop_intercepting = hook.intercept(carrier.carry)

    def _turn_off(self) -> None:
        """Calls that have started run to their end. The others go to Serve's router."""
        assert self._agent is not None
        agent, self._agent = self._agent, None
        self._stop_intercepting()
        hook.advertise(self._actor, None)
        if self._carrier is not None:
            self._carrier.retire_clients()
        for peer in agent.peers:
            if not peer.is_gateway:
                peer.stop()

    def _accept(self, carrier: "Carrier", agent: Agent, channel: Channel) -> None:
        carrier.accept(agent, channel, agent is not self._agent)

    def _on_agent_removed(self, agent: Agent) -> None:
        if agent is self._agent:
            hook.turn_off_any(self._actor)


def _load_carrier(actor: Any) -> "Carrier | None":
    try:
        # Imported late, because it needs names that not every release of Ray has.
        from .carrier import Carrier

        return Carrier(actor)
    except Exception as error:
        logger.warning("Handle calls stay with Serve's router in this replica: %r", error)
        return None


def _count_as_unsupported(handle: Any, *_: Any) -> None:
    count_not_carried(hook.callee_of(handle), "unsupported")
