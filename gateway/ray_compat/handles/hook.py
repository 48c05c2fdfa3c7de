"""Where handle calls are taken from Serve, and how a replica makes its entry known.

It needs almost nothing of Ray, so that it loads on a release where the rest does not.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ray.serve.handle import DeploymentHandle

# Attributes of the replica's actor, which agents of every release share. A change to what travels
# in a handle call needs a new name for the entry.
_ENTRY = "_gateway_handle_entry_2"
_TURN_OFF = "_gateway_handles_off"
_CANCELLERS = "_gateway_handle_cancellers"
# Of one handle, whose methods may be named by clients.
_MAX_ATTRIBUTES = 64

# Takes the handle, the arguments and the keywords. None leaves the call to Serve.
Interceptor = Callable[[Any, tuple[Any, ...], dict[str, Any]], tuple[Any, Any] | None]


class Entry(NamedTuple):
    """Where a replica takes handle calls. It travels only through Ray."""

    port: int
    secret: str
    encrypted: bool


def intercept(interceptor: Interceptor) -> Callable[[], None]:
    """Returns what gives the calls back to Serve."""
    inherited: Any = super(DeploymentHandle, DeploymentHandle)

    def _remote(handle: Any, *call: Any, **options: Any) -> Any:
        # Whatever a newer Ray passes besides the call's arguments and keywords, only it can honour.
        taken = interceptor(handle, *call) if len(call) == 2 and not options else None
        return taken or inherited._remote(handle, *call, **options)

    def method_of(handle: Any, name: str) -> Any:
        """Serve makes a new handle for each `handle.method`, though handles never change."""
        method = inherited.__getattr__(handle, name)
        if len(vars(handle)) < _MAX_ATTRIBUTES and not name.startswith("_"):
            vars(handle)[name] = method
        return method

    def give_back() -> None:
        del DeploymentHandle._remote, DeploymentHandle.__getattr__

    DeploymentHandle._remote, DeploymentHandle.__getattr__ = _remote, method_of
    return give_back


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


def advertise(actor: Any, entry: Entry | None) -> None:
    setattr(actor, _ENTRY, entry and tuple(entry))


async def ask_for_entry(actor: Any) -> Entry | None:
    """`actor` is a handle to another replica."""
    entry = await actor.__ray_call__.remote(getattr, _ENTRY, None)
    return entry and Entry(*entry[: len(Entry._fields)])


def remote_turn_off() -> Callable[[Any], None]:
    """`turn_off_any` as a closure, which is pickled by value and so runs in any replica."""
    name = _TURN_OFF

    def turn_off(actor: Any) -> None:
        if name in vars(actor):
            loop = actor._replica_impl._event_loop
            loop.call_soon_threadsafe(lambda: vars(actor).pop(name, lambda: None)())

    return turn_off
