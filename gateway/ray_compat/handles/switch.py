"""Lets a bridge end the handle calls on the link in a replica where it keeps no agent."""

from ..actor_calls import ReplicaActor, run_in_actor
from .hook import remote_turn_off


async def turn_handles_off(replica: ReplicaActor) -> None:
    """Raises `CallError`."""
    await run_in_actor(await replica._find(), remote_turn_off())
