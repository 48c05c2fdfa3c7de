import random
from collections import Counter
from types import SimpleNamespace

import pytest

from gateway.control.records import DeploymentRecord, ReplicaRecord
from gateway.proxy.table import Table
from gateway.routing.balancers import least_load_balancer
from gateway.routing.pool import RejectReason
from gateway.routing.replica import Locality, Replica, RoutingContext

KEY = ("app", "Model")


def record(capacity=2, **fields):
    return ReplicaRecord(KEY, "", 0, capacity, **fields)


class Waiter:
    priority, caller_name = 1, ""
    request = SimpleNamespace(model_id="", session_id="", affinity=(), home="")
    outcome = None

    def on_assigned(self, replica, _granted):
        self.outcome = replica.id

    def on_rejected(self, why):
        self.outcome = why


@pytest.fixture
def clock():
    return SimpleNamespace(now=0.0)


@pytest.fixture
def table(clock):
    table = Table(RoutingContext(lambda: clock.now, random.Random(0).random, queue_timeout=60))
    table.apply([("deployment", KEY, DeploymentRecord())])
    return table


def take(balancer, count):
    for _ in range(count):
        replica = balancer.pick()
        if replica:
            replica.inflight += 1
        yield replica and replica.id


def test_among_equally_busy_replicas_the_node_comes_first_then_the_zone():
    places = {"far": ("b", "west"), "zone": ("c", "east"), "node": ("a", "east")}
    replicas = [Replica(name, record(node=n, zone=z)) for name, (n, z) in places.items()]
    picks = take(least_load_balancer(replicas, "a", "east", random.random), 7)
    assert list(picks) == ["node", "zone", "far", "node", "zone", "far", None]


@pytest.mark.parametrize("near", [{"node": "a"}, {"zone": "east"}], ids=["node", "zone"])
@pytest.mark.parametrize(("count", "clients"), [(2, 4), (2, 60), (3, 24), (8, 64)])
def test_a_near_replica_that_never_fills_gets_little_more_than_its_share(near, count, clients):
    replicas = [Replica(str(n), record(10**9, **({} if n else near))) for n in range(count)]
    dice = random.Random(0)
    balancer, running, picks = (
        least_load_balancer(replicas, "a", "east", dice.random),
        [],
        Counter(),
    )
    for _ in range(20_000):
        if len(running) == clients:
            running.pop(dice.randrange(clients)).inflight -= 1
        running.append(balancer.pick())
        running[-1].inflight += 1
        picks[running[-1].id] += 1
    assert 0.95 <= picks["0"] / (20_000 / count) <= 1.25


def test_two_choices_keep_loads_level_and_avoid_a_replica_that_others_use():
    replicas = [Replica(str(number), record(capacity=1000)) for number in range(10)]
    replicas[0].others = 500
    picks = Counter(take(least_load_balancer(replicas, None, None, random.Random(0).random), 900))
    assert "0" not in picks
    assert max(picks.values()) - min(picks.values()) <= 8


def test_a_zone_that_is_learnt_after_its_replica_is_preferred(table):
    table.context.locality = Locality(zone="east")
    table.apply([("replica", name, record()) for name in "abcdefgh"])
    pool = table.pool(*KEY)

    def pick():
        pool.submit(waiter := Waiter())
        pool.release(pool.replicas[waiter.outcome])
        return waiter.outcome

    pick()
    table.apply([("replica", "c", record(zone="east"))])
    assert {pick() for _ in range(20)} == {"c"}


def test_waiting_for_a_first_replica_takes_as_long_as_it_takes(table, clock):
    pool, waiters = table.pool(*KEY), [Waiter(), Waiter()]
    for waiter in waiters:
        pool.submit(waiter)
    clock.now = 10_000
    pool.expire()
    table.apply([("replica", "r", record(capacity=1))])
    clock.now += 59
    pool.expire()
    assert [waiter.outcome for waiter in waiters] == ["r", None]
    clock.now += 2
    pool.expire()
    assert waiters[1].outcome is RejectReason.WAITED_TOO_LONG


def test_pauses_between_dials_grow_but_the_last_replica_is_tried_again_at_once(table):
    table.apply([("replica", "a", record()), ("replica", "b", record())])
    pool = table.pool(*KEY)
    assert [pool.unreachable(pool.replicas["a"]) for _ in range(6)] == [0.5, 1, 2, 4, 8, 8]
    assert pool.unreachable(pool.replicas["b"]) == 0.1
