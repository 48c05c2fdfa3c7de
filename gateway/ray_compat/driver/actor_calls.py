"""Calls to Serve's actors, with Ray's exceptions translated into ours."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from .. import names
from ..handles.hook import remote_turn_off
from . import in_actors

ray.cloudpickle.register_pickle_by_value(in_actors)


class CallError(Exception):
    """A call to an actor failed. The message names the cause."""


class ActorNotFoundError(CallError):
    """No actor has that name, not even one that is restarting."""


class ActorGoneError(CallError):
    """The actor died or cannot be reached."""


class RemoteError(CallError):
    """The call reached the actor, and raised there."""


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except RayTaskError as error:
        raise RemoteError(repr(error.cause)) from error
    except RayActorError as error:
        raise ActorGoneError(type(error).__name__) from error
    except RayError as error:
        raise CallError(type(error).__name__) from error


async def find_actor(lookup: Callable[[], Any]) -> Any:
    """`lookup` blocks on Ray's GCS, so it runs in a thread."""
    try:
        with translated_errors():
            return await asyncio.to_thread(lookup)
    except ValueError as error:
        raise ActorNotFoundError("no such actor") from error


async def run_in_actor(actor: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function` must be pickled by value, as those of `in_actors` are."""
    with translated_errors():
        return await actor.__ray_call__.remote(function, *arguments)


class ReplicaActor:
    __slots__ = ("_actor", "_replica_info")

    def __init__(self, replica_info: Any) -> None:
        self._replica_info = replica_info
        self._actor: Any = None

    async def install_agent(
        self, package: str, sources: Mapping[str, str], bootstrap: Mapping[str, Any]
    ) -> tuple[int, tuple[str, ...]]:
        """Start or renew the agent. Returns its port and gRPC methods, or raises `RemoteError`."""
        actor = await self._find()
        result = await run_in_actor(actor, in_actors.install_agent, package, sources, bootstrap)
        if "error" in result:
            raise RemoteError(result["error"])
        return int(result["port"]), tuple(result["grpc_methods"])

    async def call_shipped(self, package: str, sources: Mapping[str, str], function: str) -> Any:
        """Call `module:name` of the agent's package. `sources` may be empty after the first."""
        self._actor = self._actor or await self._find()
        return await run_in_actor(self._actor, in_actors.call_shipped, package, sources, function)

    async def turn_handles_off(self) -> None:
        """Gives handle calls back to Serve's router, whichever agent took them."""
        await run_in_actor(await self._find(), remote_turn_off())

    async def _find(self) -> Any:
        """Older releases publish the handle itself."""
        namespace = names.constant("SERVE_NAMESPACE", "serve")
        handle = getattr(self._replica_info, "actor_handle", None)
        return handle or await find_actor(
            lambda: ray.get_actor(self._replica_info.actor_name, namespace=namespace)
        )
