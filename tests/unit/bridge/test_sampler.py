"""The bridge's readings of downstream replicas, on a made-up cluster that is too large to run."""

import asyncio
from collections import Counter

from gateway.bridge import sampler
from gateway.bridge.controller import ClusterView
from gateway.bridge.sampler import BUSY_READS, IDLE_READS, SAMPLE_SIZE, Sampler
from gateway.control.records import Snapshot
from gateway.ray_compat.driver.actor_calls import ActorGoneError
from gateway.ray_compat.driver.descriptions import DeploymentSpec, RunningReplica, ServeStatus
from tests.unit.bridge.test_states import HEALTHY, app

FRONT, MODEL = ("app0", "Front"), ("app0", "Model")


class Actor:
    def __init__(self, cluster, key):
        self.cluster, self.key = cluster, key
        self.per_second, self.carried, self.fault = 0, 0, None

    async def call_shipped(self, package, sources, function):
        self.cluster.calls[self.key] += 1
        if self.fault == "hangs":
            await asyncio.Event().wait()
        if self.fault == "dead":
            raise ActorGoneError
        if function.endswith("calls_others"):
            return self.carried > 0
        served = {"per_second": self.per_second, "errors_per_second": 0, "busy": 0}
        calls = {MODEL: {"counts": {"": self.carried}}} if self.carried else {}
        return {"stats": {"load": 0}, "served": served, "calls": calls}


class MadeUp:
    def __init__(self, apps, replicas, names=("Front", "Model")):
        self.calls, self.table, self.view, self.now = Counter(), Snapshot(), ClusterView(), 0
        statuses = {f"app{n}": app(**dict.fromkeys(names, HEALTHY)) for n in range(apps)}
        self.view.status = ServeStatus(statuses, frozenset())
        self.traffic = set(statuses)
        for key in ((name, each) for name in statuses for each in names):
            self.view.specs[key] = DeploymentSpec("1", False)
            self.view.replicas[key] = [self.replica(key, n) for n in range(replicas)]
        self.sampler = Sampler(self.view, lambda: self.traffic, lambda c: self.table.apply([c]))

    def replica(self, key, number):
        return RunningReplica(f"{number:05}", "n", "ip", None, 5, (), False, Actor(self, key))

    def actors(self, key):
        return [replica.actor for replica in self.view.replicas[key]]

    async def run(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.sampler.start_round(self.now)
            await asyncio.gather(*(d.task for d in self.sampler._deployments.values() if d.task))


def test_10000_replicas_cost_a_bounded_number_of_calls_and_each_deployment_gets_its_turn():
    async def scenario():
        cluster = MadeUp(apps=50, replicas=100)
        for actor in cluster.actors(MODEL):
            actor.per_second = 3
        await cluster.run(20)
        assert cluster.calls.total() == 20 * BUSY_READS
        assert len(cluster.table.activity) == 100
        activity = cluster.table.activity[MODEL]
        assert (len(activity.sample), activity.per_second) == (SAMPLE_SIZE, 300)

    asyncio.run(scenario())


def test_idle_applications_cost_less_and_one_that_wakes_is_read_at_once():
    async def scenario():
        cluster = MadeUp(apps=50, replicas=100)
        cluster.traffic = set()
        await cluster.run(5)
        assert cluster.calls.total() == 5 * IDLE_READS
        name = min(cluster.view.status.apps.keys() - {key[0] for key in cluster.calls})
        cluster.traffic = {name}
        await cluster.run(1)
        assert {(name, "Front"), (name, "Model")} <= cluster.table.activity.keys()

    asyncio.run(scenario())


def test_a_lone_deployment_gets_no_meter_until_it_calls_another():
    async def scenario():
        cluster = MadeUp(apps=1, replicas=3, names=["Front"])
        await cluster.run(15)
        assert (cluster.calls.total(), cluster.table.activity) == (2, {})
        cluster.actors(FRONT)[0].carried = 1
        await cluster.run(15)
        assert cluster.table.activity[FRONT].calls[0].callee == MODEL

    asyncio.run(scenario())


def test_replicas_that_hang_or_die_hold_up_no_reading_and_pile_up_no_calls(monkeypatch):
    monkeypatch.setattr(sampler, "_ANSWER_SECONDS", 0.01)

    async def scenario():
        cluster = MadeUp(apps=1, replicas=3)
        hanging, dead, well = cluster.actors(MODEL)
        hanging.fault, hanging.key, dead.fault, well.per_second = "hangs", "hanging", "dead", 1
        await cluster.run(10)
        assert cluster.calls["hanging"] == 1
        assert [each.id for each in cluster.table.activity[MODEL].sample] == ["00002"]

        cluster.view.replicas[MODEL] = []
        await cluster.run(2)
        assert cluster.table.activity.keys() == {FRONT}
        cluster.view.specs = {}
        await cluster.run(1)
        assert cluster.table.activity == {}

    asyncio.run(scenario())


def test_counts_only_rise_while_replicas_come_and_go():
    async def scenario():
        cluster = MadeUp(apps=1, replicas=2)

        async def counted(*carried):
            for actor, count in zip(cluster.actors(FRONT), carried, strict=True):
                actor.carried, actor.fault = count or actor.carried, None if count else "dead"
            await cluster.run(2)
            return cluster.table.activity[FRONT].calls[0].carried

        assert await counted(10, 20) == 30
        assert await counted(11, None) == 31
        assert await counted(11, 22) == 33
        cluster.view.replicas[FRONT][0] = cluster.replica(FRONT, 7)
        assert await counted(1, 22) == 34

    asyncio.run(scenario())
