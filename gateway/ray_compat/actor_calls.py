"""Calls to Serve's actors, with Ray's exceptions translated into ours."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from . import in_actors, in_controller_grpc

ray.cloudpickle.register_pickle_by_value(in_actors)
ray.cloudpickle.register_pickle_by_value(in_controller_grpc)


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
    __slots__ = ("_replica_info",)

    def __init__(self, replica_info: Any) -> None:
        self._replica_info = replica_info

    async def install_agent(
        self, package: str, sources: Mapping[str, str], bootstrap: Mapping[str, Any]
    ) -> int:
        """Start or renew the agent, and return its port. `RemoteError` if it cannot run there."""
        info = self._replica_info
        actor = getattr(info, "actor_handle", None) or await find_actor(info.get_actor_handle)
        result = await run_in_actor(actor, in_actors.install_agent, package, sources, bootstrap)
        if "error" in result:
            raise RemoteError(result["error"])
        return int(result["port"])
