"""Times the calls that a replica serves, and those that it makes through handles."""

import functools
import weakref
from collections.abc import Callable
from operator import add
from time import monotonic
from typing import Any, NamedTuple

from ray.serve._private import router

DeploymentKey = tuple[str, str]
Function = Callable[..., Any]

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
    made = getattr(actor._replica_impl, "_dynamically_created_handles", ())
    return bool(made) or router.SingletonThreadRouter._asyncio_loop is not None


class _RouterTotals:
    """One router's calls, and the integrals over time of how many are open: their seconds."""

    __slots__ = (
        *("at", "callee", "calls", "manager", "queued", "queued_seconds"),
        *("resolving", "running", "running_seconds"),
    )

    def __init__(self, manager: Any) -> None:
        self.manager = weakref.ref(manager)
        self.callee = (manager._deployment_id.app_name, manager._deployment_id.name)
        self.calls = self.queued = self.running = self.resolving = 0
        self.at = self.queued_seconds = self.running_seconds = 0.0

    def update(self, manager: Any) -> None:
        # The router's own numbers include the calls that began before we looked.
        running, now = sum(manager.num_requests_sent_to_replicas.values()), monotonic()
        # No call is made from here on, so no other thread sees half of it.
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
        self.served = self.failed = 0
        self.served_seconds = 0.0
        self._attribute = f"_gateway_totals_{id(self)}"  # of a router's metrics manager
        self._routers: set[_RouterTotals] = set()
        self._of_dead_routers: dict[DeploymentKey, HandleTotals] = {}
        manager = router.RouterMetricsManager
        wanted = [
            (actor._replica_impl._metrics_manager, "record_request_metrics", self._count_served),
            (manager, "inc_num_total_requests", self._count_made),
            *((manager, name, self._follow_level) for name in _LEVEL_CHANGES),
        ]
        if not hasattr(router.AsyncioRouter, "_route_and_send_request_once"):
            wanted.append((router.AsyncioRouter, "_resolve_request_arguments", self._unqueue))
        # All are looked up before any is replaced, in case one has moved.
        found = [(owner, name, getattr(owner, name), wrap) for owner, name, wrap in wanted]
        self._hooks = [(owner, name, old, wrap(old)) for owner, name, old, wrap in found]
        for owner, name, _, hook in self._hooks:
            setattr(owner, name, hook)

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
        for owner, name, original, hook in self._hooks:
            # If another has wrapped ours since, ours stays and passes calls on.
            if getattr(owner, name) is hook:
                setattr(owner, name, original)

    def _totals_of(self, manager: Any) -> _RouterTotals:
        totals: _RouterTotals | None = getattr(manager, self._attribute, None)
        if totals is None:
            totals = _RouterTotals(manager)
            setattr(manager, self._attribute, totals)
            self._routers.add(totals)
        return totals

    def _count_served(self, record: Function) -> Function:
        def record_request_metrics(*, latency_ms: float, **others: Any) -> None:
            record(latency_ms=latency_ms, **others)
            self.served += 1
            self.served_seconds += latency_ms / 1000
            if others.get("is_error") or others.get("was_error"):
                self.failed += 1

        # The agent reads the parameters' names.
        return functools.wraps(record)(record_request_metrics)

    def _count_made(self, count: Function) -> Function:
        def hook(manager: Any, *arguments: Any, **keywords: Any) -> None:
            count(manager, *arguments, **keywords)
            self._totals_of(manager).calls += 1

        return hook

    def _follow_level(self, change: Function) -> Function:
        def hook(manager: Any, *arguments: Any, **keywords: Any) -> None:
            change(manager, *arguments, **keywords)
            self._totals_of(manager).update(manager)

        return hook

    def _unqueue(self, resolve: Function) -> Function:
        """Older releases count a call as queued while it waits for another call's result."""

        async def hook(asyncio_router: Any, *arguments: Any, **keywords: Any) -> Any:
            manager = asyncio_router._metrics_manager
            totals = self._totals_of(manager)
            totals.resolving += 1
            totals.update(manager)
            try:
                return await resolve(asyncio_router, *arguments, **keywords)
            finally:
                totals.resolving -= 1
                totals.update(manager)

        return hook


def _add(
    sums: dict[DeploymentKey, HandleTotals], callee: DeploymentKey, more: HandleTotals
) -> None:
    sums[callee] = HandleTotals(*map(add, sums.get(callee, HandleTotals()), more))
