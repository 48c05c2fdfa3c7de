"""Takes handle calls from Serve, and tells other replicas where this one accepts them.

It needs almost nothing of Ray, so that it loads on a release where the rest does not.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ray.serve.handle import DeploymentHandle

from ..replica.hooks import Hooks

# Attributes of the replica's actor, which agents of every release share. A change to what travels
# in a handle call needs a new name for the endpoint, so that two releases never call each other.
_ENDPOINT = "_gateway_handle_endpoint"
_TURN_OFF = "_gateway_handles_off"
_CANCELLERS = "_gateway_handle_cancellers"
# Bounds the methods that one handle caches, since their names may come from clients.
_MAX_ATTRIBUTES = 64


class HandleEndpoint(NamedTuple):
    """Where a replica takes handle calls. It travels only through Ray."""

    port: int
    secret: str
    encrypted: bool


def intercept(take: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Hooks:
    """Pass each call's handle, arguments and keywords to `take`, until the hooks are removed.

    If `take` returns None, Serve sends the call.
    """
    serves_remote, serves_getattr = DeploymentHandle._remote, DeploymentHandle.__getattr__

    def _remote(handle: Any, *call: Any, **options: Any) -> Any:
        # Whatever a newer Ray passes besides the call's arguments and keywords, only it can honour.
        taken = take(handle, *call) if len(call) == 2 and not options else None
        return taken or serves_remote(handle, *call, **options)

    def method_of(handle: Any, name: str) -> Any:
        """Caches the new handle that Serve makes for each `handle.method`."""
        method = serves_getattr(handle, name)
        if len(vars(handle)) < _MAX_ATTRIBUTES and not name.startswith("_"):
            vars(handle)[name] = method
        return method

    hooks = Hooks()
    hooks.replace(DeploymentHandle, "_remote", _remote)
    hooks.replace(DeploymentHandle, "__getattr__", method_of)
    return hooks


def callee_of(handle: Any) -> tuple[str, str]:
    return handle.deployment_id.app_name, handle.deployment_id.name


def take_over(actor: Any, turn_off: Callable[[], None]) -> None:
    """One agent at a time carries a replica's calls, so the last one's `turn_off` is called."""
    turn_off_any(actor)
    setattr(actor, _TURN_OFF, turn_off)


def turn_off_any(actor: Any) -> None:
    if turn_off := vars(actor).pop(_TURN_OFF, None):
        turn_off()


def cancellers(actor: Any) -> list[Callable[[str], None]]:
    """Each cancels a request's carried calls, given its internal id."""
    return vars(actor).setdefault(_CANCELLERS, [])  # type: ignore[no-any-return]


def advertise(actor: Any, endpoint: HandleEndpoint | None) -> None:
    setattr(actor, _ENDPOINT, endpoint and tuple(endpoint))


async def ask_for_endpoint(actor: Any) -> HandleEndpoint | None:
    """`actor` is a handle to another replica."""
    endpoint = await actor.__ray_call__.remote(getattr, _ENDPOINT, None)
    return endpoint and HandleEndpoint(*endpoint[: len(HandleEndpoint._fields)])


def remote_turn_off() -> Callable[[Any], None]:
    """`turn_off_any` as a closure, which is pickled by value and so runs in any replica."""
    name = _TURN_OFF

    def turn_off(actor: Any) -> None:
        if name in vars(actor):
            loop = actor._replica_impl._event_loop
            loop.call_soon_threadsafe(lambda: vars(actor).pop(name, lambda: None)())

    return turn_off
