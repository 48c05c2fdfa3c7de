"""Reads the meters in the replicas of composed applications, at a bounded cost.

Workers have no link to downstream replicas. So the bridge calls a few replicas of each deployment
through Ray: often while the application has traffic, and seldom otherwise.
"""

import asyncio
import heapq
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from gateway.bridge.controller import ClusterView
from gateway.bridge.installer import agent_package
from gateway.control.records import (
    ACTIVITY,
    Activity,
    Change,
    DeploymentKey,
    HandleCalls,
    SampledReplica,
)
from gateway.ray_compat.driver.actor_calls import CallError, RemoteError
from gateway.ray_compat.driver.descriptions import RunningReplica

logger = logging.getLogger(__name__)

SAMPLE_SIZE = 8  # replicas of one deployment
BUSY_READS, IDLE_READS = 40, 8  # replicas in one round, over the whole cluster
_ROUND_SECONDS = 1.0
_BUSY_SECONDS, _IDLE_SECONDS = 2.0, 10.0  # between the readings of one deployment, at least
_ANSWER_SECONDS = 2.0
_READ, _CALLS_OTHERS = "agent.meter:read", "agent.meter:calls_others"

Reading = Mapping[str, Any]  # see `agent/meter.py`
_CARRIED = ""  # Counts are by the reason why the link was not taken. This key is for the others.
_RATES = ("per_second", "carried_per_second", "open", "queued")


class ActivitySum:
    """Adds up one deployment's readings. Its counts only rise, although replicas come and go."""

    def __init__(self) -> None:
        self._counts: defaultdict[DeploymentKey, Counter[str]] = defaultdict(Counter)
        self._counted: dict[str, dict[tuple[DeploymentKey, str], int]] = {}  # by replica id

    def add(self, readings: Sequence[tuple[RunningReplica, Reading]], replicas: int) -> Activity:
        """`replicas` is how many the deployment has, of which these have answered."""
        scale = replicas / len(readings)
        served: defaultdict[str, float] = defaultdict(float)
        calls = defaultdict[DeploymentKey, dict[str, float]](lambda: dict.fromkeys(_RATES, 0.0))
        unreachable: dict[DeploymentKey, str] = {}
        for _, reading in readings:
            for name, rate in reading["served"].items():
                served[name] += rate * scale
            for callee, rates in reading["calls"].items():
                for name in _RATES:
                    calls[callee][name] += rates.get(name, 0) * scale
                if address := rates.get("unreachable"):
                    unreachable[callee] = address
        sample = tuple(
            SampledReplica(replica.id, replica.node_ip, replica.capacity, _rounded(read["stats"]))
            for replica, read in readings
        )
        callees = sorted({*calls, *self._counts})
        return Activity(
            replicas,
            sample,
            calls=tuple(self._calls(c, calls[c], unreachable.get(c, "")) for c in callees),
            **_rounded(served),
        )

    def count(self, readings: Mapping[str, Reading | None], replicas: int) -> None:
        """Call before `add`, with the whole sample by id. A replica that is silent has None."""
        scale = replicas / len(readings)
        self._counted = {id: self._counted[id] for id in readings if id in self._counted}
        for id, reading in readings.items():
            if reading is None:
                continue
            now = {
                (callee, reason): count
                for callee, rates in reading["calls"].items()
                for reason, count in rates.get("counts", {}).items()
            }
            # When a replica joins a partial sample, its earlier calls would look like a burst.
            before = self._counted.get(id, {} if scale == 1 else now)
            self._counted[id] = now
            for (callee, reason), count in now.items():
                added = count - before.get((callee, reason), 0)
                self._counts[callee][reason] += round(added * scale)

    def _calls(
        self, callee: DeploymentKey, rates: Mapping[str, float], unreachable: str
    ) -> HandleCalls:
        counts = dict(self._counts.get(callee, {}))
        carried = counts.pop(_CARRIED, 0)
        return HandleCalls(
            callee, carried=carried, not_carried=counts, unreachable=unreachable, **_rounded(rates)
        )


def _rounded(figures: Mapping[str, float]) -> dict[str, Any]:
    return {name: round(max(figure, 0.0), 5) for name, figure in figures.items()}


@dataclass
class _Deployment:
    sums: ActivitySum = field(default_factory=ActivitySum)
    activity: Activity | None = None
    asked_at: float = -_IDLE_SECONDS
    calls_others: bool = False  # though Serve knows of no handle in it
    task: asyncio.Task[None] | None = None
    # By replica id. One that hangs is not called again until it has answered.
    calls: dict[str, asyncio.Task[Any]] = field(default_factory=dict)

    @property
    def is_busy(self) -> bool:
        activity = self.activity
        return activity is not None and (
            activity.per_second > 0 or any(each.stats["load"] for each in activity.sample)
        )

    @property
    def callees(self) -> list[DeploymentKey]:
        return [calls.callee for calls in self.activity.calls] if self.activity else []


class Sampler:
    def __init__(
        self,
        view: ClusterView,
        apps_with_traffic: Callable[[], Collection[str]],
        observe: Callable[[Change], None],
    ) -> None:
        self._view = view
        self._apps_with_traffic = apps_with_traffic
        self._observe = observe
        self._deployments: dict[DeploymentKey, _Deployment] = {}
        self._problem = ""

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            try:
                self.start_round(time.monotonic())
            except Exception as error:
                self._note(repr(error))

    def start_round(self, now: float) -> None:
        known = self._deployments
        for key in known.keys() - self._view.specs.keys():
            self._publish(key, None)
            gone = known.pop(key)
            for task in filter(None, (gone.task, *gone.calls.values())):
                task.cancel()
        for key in self._view.specs.keys() - known.keys():
            known[key] = _Deployment()
        composed = self._composed_apps()
        busy = {*self._apps_with_traffic(), *(key[0] for key, d in known.items() if d.is_busy)}
        busy.update([app for key in known if key[0] in busy for app, _ in known[key].callees])
        often = [key for key in known if key[0] in busy and key[0] in composed]
        # An application of one deployment is only asked whether it has begun to call others.
        seldom = [key for key in known if (key[0] in busy) != (key[0] in composed)]
        self._ask(often, composed, now, _BUSY_SECONDS, BUSY_READS)
        self._ask(seldom, composed, now, _IDLE_SECONDS, IDLE_READS)

    def _composed_apps(self) -> set[str]:
        """The applications with deployments or handle calls that a worker cannot see."""
        apps = self._view.status.apps
        composed = {name for name, app in apps.items() if len(app.deployments) > 1 or not app.route}
        for key, deployment in self._deployments.items():
            status = self._view.status_of(key)
            callees = [*deployment.callees, *(status.callees if status else ())]
            if callees or deployment.calls_others:
                composed.update([key[0], *(app for app, _ in callees)])
        return composed

    def _ask(
        self,
        keys: Iterable[DeploymentKey],
        composed: Collection[str],
        now: float,
        interval: float,
        budget: int,
    ) -> None:
        """Start to read up to `budget` replicas, of the deployments that have waited longest."""
        for key in sorted(keys, key=lambda key: self._deployments[key].asked_at):
            deployment, replicas = self._deployments[key], self._view.replicas.get(key, ())
            if now - deployment.asked_at < interval - _ROUND_SECONDS / 2:
                return
            if not replicas or replicas[0].is_java:
                self._publish(key, None)
            elif deployment.task is None or deployment.task.done():
                size = SAMPLE_SIZE if key[0] in composed else 1
                if (budget := budget - min(size, len(replicas))) < 0:
                    return
                # Ids are random, so the lowest are a fair sample, and one that seldom changes.
                sample = heapq.nsmallest(size, replicas, key=attrgetter("id"))
                read = self._read if key[0] in composed else self._look_for_handles
                deployment.asked_at = now
                deployment.task = asyncio.create_task(read(key, sample))

    async def _read(self, key: DeploymentKey, sample: Sequence[RunningReplica]) -> None:
        answers = await self._call_all(key, sample, _READ)
        replicas = max(len(self._view.replicas.get(key, ())), len(sample))
        sums = self._deployments[key].sums
        sums.count(answers, replicas)
        readings = [(each, answers[each.id]) for each in sample if answers[each.id]]
        self._publish(key, sums.add(readings, replicas) if readings else None)

    async def _look_for_handles(self, key: DeploymentKey, sample: Sequence[RunningReplica]) -> None:
        answers = await self._call_all(key, sample, _CALLS_OTHERS)
        self._deployments[key].calls_others = any(answers.values())

    async def _call_all(
        self, key: DeploymentKey, sample: Sequence[RunningReplica], function: str
    ) -> dict[str, Any]:
        """By replica id, with None for those that do not answer in time."""
        calls = self._deployments[key].calls
        for id in calls.keys() - {replica.id for replica in sample}:
            calls.pop(id).cancel()
        for replica in sample:
            if replica.id not in calls or calls[replica.id].done():
                calls[replica.id] = asyncio.create_task(self._call(replica, function))
        await asyncio.wait(calls.values(), timeout=_ANSWER_SECONDS)
        return {id: call.result() if call.done() else None for id, call in calls.items()}

    async def _call(self, replica: RunningReplica, function: str) -> Any:
        package, sources = agent_package()
        try:
            try:
                return await replica.actor.call_shipped(package, {}, function)
            except RemoteError as error:
                if package not in str(error):
                    raise
                return await replica.actor.call_shipped(package, sources, function)
        except RemoteError as error:
            self._note(str(error))
        except CallError:
            pass  # The replica has died, and is about to leave the view.
        return None

    def _publish(self, key: DeploymentKey, activity: Activity | None) -> None:
        if activity != self._deployments[key].activity:
            self._deployments[key].activity = activity
            self._observe(Change(ACTIVITY, key, activity))

    def _note(self, problem: str) -> None:
        if problem != self._problem:
            self._problem = problem
            logger.warning("Cannot measure downstream replicas for the status: %s", problem)
