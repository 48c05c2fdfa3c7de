"""Divides an application's time among its deployments and the handle calls between them.

Every time here is in seconds per second, which is also a mean number of open calls.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gateway.control.observations import Activity, HandleCalls
from gateway.control.records import DeploymentKey

SLOTS_FULL = 0.7
# Longer calls may span the window, so their time is read from the load, and not as they end.
_SHORT_CALL_SECONDS = 0.1


def load_of(activity: Activity) -> float:
    sample = activity.sample
    return sum(each.stats.get("load", 0) for each in sample) * activity.replicas / len(sample)


def time_in(activity: Activity) -> float:
    """With the wait for the deployments that it calls."""
    is_short = 0 < activity.busy < _SHORT_CALL_SECONDS * activity.per_second
    return activity.busy if is_short else load_of(activity)


class CallTime(NamedTuple):
    whole: float  # as the caller sees it
    for_slot: float  # the callee was full, or had no replica
    overhead: float  # neither in the callee nor waiting for it


class TimeShares:
    def __init__(self, activity: Mapping[DeploymentKey, Activity]) -> None:
        self._activity = activity
        self._inbound: defaultdict[DeploymentKey, list[HandleCalls]] = defaultdict(list)
        for each in activity.values():
            for calls in each.calls:
                self._inbound[calls.callee].append(calls)

    def of_calls(self, calls: HandleCalls) -> CallTime:
        callee = self._activity.get(calls.callee)
        if callee is None:
            return CallTime(calls.open, calls.queued, 0.0)
        inbound = self._inbound[calls.callee]
        part = calls.per_second / (sum(each.per_second for each in inbound) or 1)
        # Callers' methods may differ in length, so only their sum can be compared with the callee.
        sent = sum(each.open - each.queued for each in inbound)
        transit = max(sent - time_in(callee), 0.0) * part
        # Serve can be set not to count a handle's running calls.
        whole = calls.open if sent > 0 else calls.queued + time_in(callee) * part
        if any(each.stats.get("load", 0) >= SLOTS_FULL * each.capacity for each in callee.sample):
            return CallTime(whole, calls.queued, transit)
        return CallTime(whole, 0.0, transit + calls.queued)

    def queued_for(self, key: DeploymentKey) -> float:
        """Callers' wait for one of its slots."""
        return sum(self.of_calls(calls).for_slot for calls in self._inbound.get(key, ()))

    def own(self, key: DeploymentKey) -> float:
        """In its own code. Calls that it makes side by side can hide some of that."""
        activity = self._activity.get(key)
        if activity is None:
            return 0.0
        return max(time_in(activity) - sum(self.of_calls(c).whole for c in activity.calls), 0.0)

    def divide(self, keys: Iterable[DeploymentKey]) -> tuple[dict[DeploymentKey, float], float]:
        """The shares of these deployments and their callees, and the share of the handles.

        Empty, and 0, if no time was spent.
        """
        times = {key: self.own(key) + self.queued_for(key) for key in keys}
        foreign: defaultdict[DeploymentKey, float] = defaultdict(float)
        overhead = 0.0
        for key in times.keys() & self._activity.keys():
            for calls in self._activity[key].calls:
                time = self.of_calls(calls)
                overhead += time.overhead
                if calls.callee not in times:
                    foreign[calls.callee] += max(time.whole - time.overhead, 0.0)
        times |= foreign
        whole = sum(times.values()) + overhead
        if whole <= 0:
            return {}, 0.0
        return {key: time / whole for key, time in times.items()}, overhead / whole
