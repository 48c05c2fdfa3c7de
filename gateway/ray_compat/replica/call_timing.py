"""Times the calls that a replica serves, and those that it makes through handles."""

import weakref
from collections.abc import Callable
from operator import add
from time import monotonic
from typing import Any, NamedTuple

from .. import names
from .hooks import Hooks

DeploymentKey = tuple[str, str]

# Serve calls one of these whenever a router's number of open calls has changed.
_LEVEL_CHANGES = (
    "inc_num_queued_requests",
    "dec_num_queued_requests",
    "inc_num_running_requests_for_replica",
    "dec_num_running_requests_for_replica",
)


class HandleTotals(NamedTuple):
    calls: int = 0
    queued_seconds: float = 0.0  # without a replica
    running_seconds: float = 0.0


def uses_handles(actor: Any) -> bool:
    """Whether the replica has made a handle of its own, or called one through a router."""
    if names.LINK.lost or names.CALL_TIMING.lost:
        return False
    from ray.serve._private import router

    made = getattr(actor._replica_impl, "_dynamically_created_handles", ())
    return bool(made) or router.SingletonThreadRouter._asyncio_loop is not None


class _RouterTotals:
    """One router's number of calls, and the seconds that they have spent queued and running.

    No call is timed by itself. Whenever the number of open calls changes, the old number times the
    time since the last change is added to the total.
    """

    def __init__(self, manager: Any) -> None:
        self.manager = weakref.ref(manager)
        self.callee = (manager._deployment_id.app_name, manager._deployment_id.name)
        self.calls = self.queued = self.running = 0
        self.resolving = 0  # calls that Serve counts as queued while they wait for an argument
        self.at = self.queued_seconds = self.running_seconds = 0.0

    def update(self, manager: Any) -> None:
        # The router's own numbers include the calls that began before we looked.
        running, now = sum(manager.num_requests_sent_to_replicas.values()), monotonic()
        # Python switches threads only at a call or a loop, so the lines below change all at once.
        self.queued_seconds += self.queued * (now - self.at)
        self.running_seconds += self.running * (now - self.at)
        self.queued = manager.num_queued_requests - self.resolving
        self.running, self.at = running, now

    def read(self, now: float) -> HandleTotals:
        return HandleTotals(
            self.calls,
            self.queued_seconds + self.queued * (now - self.at),
            self.running_seconds + self.running * (now - self.at),
        )


class CallTiming:
    """Wraps Serve's own counters until `close`, so it keeps nothing for each call.

    Handle calls on the link keep those counters up to date too.
    """

    def __init__(self, actor: Any) -> None:
        names.CALL_TIMING.require()
        from ray.serve._private import router

        self.served = self.failed = 0
        self.served_seconds = 0.0
        self._attribute = f"_gateway_totals_{id(self)}"  # set on each router's metrics manager
        self._routers: set[_RouterTotals] = set()
        self._of_dead_routers: dict[DeploymentKey, HandleTotals] = {}
        self._hooks = hooks = Hooks()
        served, made = actor._replica_impl._metrics_manager, router.RouterMetricsManager
        hooks.observe(served, "record_request_metrics", self._count_served)
        hooks.observe(made, "inc_num_total_requests", self._count_made)
        for name in _LEVEL_CHANGES:
            hooks.observe(made, name, self._follow_level)
        if not hasattr(router.AsyncioRouter, "_route_and_send_request_once"):
            resolve = self._unqueue(router.AsyncioRouter._resolve_request_arguments)
            hooks.replace(router.AsyncioRouter, "_resolve_request_arguments", resolve)

    def handle_calls(self) -> dict[DeploymentKey, HandleTotals]:
        """So far, by callee."""
        now, routers = monotonic(), self._routers.copy()
        dead = {each for each in routers if each.manager() is None}
        self._routers -= dead
        for each in dead:
            _add(self._of_dead_routers, each.callee, each.read(each.at))
        totals = dict(self._of_dead_routers)
        for each in routers - dead:
            _add(totals, each.callee, each.read(now))
        return totals

    def close(self) -> None:
        self._hooks.remove_all()

    def _totals_of(self, manager: Any) -> _RouterTotals:
        totals: _RouterTotals | None = getattr(manager, self._attribute, None)
        if totals is None:
            totals = _RouterTotals(manager)
            setattr(manager, self._attribute, totals)
            self._routers.add(totals)
        return totals

    def _count_served(self, _arguments: Any, keywords: dict[str, Any], _result: Any) -> None:
        self.served += 1
        self.served_seconds += keywords["latency_ms"] / 1000
        if keywords.get("is_error") or keywords.get("was_error"):
            self.failed += 1

    def _count_made(self, arguments: tuple[Any, ...], _keywords: Any, _result: Any) -> None:
        self._totals_of(arguments[0]).calls += 1

    def _follow_level(self, arguments: tuple[Any, ...], _keywords: Any, _result: Any) -> None:
        self._totals_of(arguments[0]).update(arguments[0])

    def _unqueue(self, resolve: Callable[..., Any]) -> Callable[..., Any]:
        """Older releases count a call as queued while it waits for another call's result."""

        def count(asyncio_router: Any, change: int) -> None:
            try:
                totals = self._totals_of(asyncio_router._metrics_manager)
                totals.resolving += change
                totals.update(asyncio_router._metrics_manager)
            except Exception:
                self._hooks.report_failure("_resolve_request_arguments")

        async def hook(asyncio_router: Any, *arguments: Any, **keywords: Any) -> Any:
            count(asyncio_router, 1)
            try:
                return await resolve(asyncio_router, *arguments, **keywords)
            finally:
                count(asyncio_router, -1)

        return hook


def _add(
    sums: dict[DeploymentKey, HandleTotals], callee: DeploymentKey, more: HandleTotals
) -> None:
    sums[callee] = HandleTotals(*map(add, sums.get(callee, HandleTotals()), more))
