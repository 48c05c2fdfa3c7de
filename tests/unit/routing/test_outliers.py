"""A real pool on a simulated clock, whose replicas fail as often as the test says."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from gateway.routing.pool import Pool, PoolConfig
from gateway.routing.replica import Endpoint, RoutingContext

BALANCERS = ["least-load", "round-robin", "session", "prefix"]


class World:
    def __init__(self, *failure_rates, balance="least-load"):
        self.now, self.dice, self.events = 0.0, random.Random(0), []
        self.failure_rates = dict(zip("abcdefgh", failure_rates, strict=False))
        context = RoutingContext(lambda: self.now, self.dice.random, on_outlier=self._note)
        self.pool = Pool("app", "Model", context, set())
        self.pool.configure(PoolConfig(balance=balance))
        for name in self.failure_rates:
            self.pool.put_replica(name, Endpoint("", 0, capacity=5))

    def run(self, seconds, sessions=1000):
        """100 requests a second. Returns how many each replica got."""
        picks = Counter()
        for _ in range(int(2 * seconds)):
            picks.update(self._request(sessions) for _ in range(50))
            self.now += 0.5
            self.pool.review_outliers()
        return picks

    def ejected(self):
        return {name: r.ejected for name, r in self.pool.replicas.items() if r.ejected}

    def _request(self, sessions):
        session, chosen = str(self.dice.randrange(sessions)), []
        hints = SimpleNamespace(model_id="", session_id=session, affinity=(), home="")
        self.pool.submit(
            SimpleNamespace(request=hints, priority=1, on_assigned=lambda r, _: chosen.append(r))
        )
        (replica,) = chosen
        self.pool.outliers.record(replica, self.dice.random() < self.failure_rates[replica.id])
        self.pool.release(replica)
        return replica.id

    def _note(self, _app, _deployment, replica):
        self.events.append((self.now, replica.ejected))


@pytest.mark.parametrize("balance", BALANCERS)
def test_a_failing_replica_leaves_the_rotation(balance):
    world = World(1, 0, 0.02, balance=balance)
    world.run(2)
    assert world.ejected() == {"a": "failing"}
    assert set(world.run(5)) == {"b", "c"}


@pytest.mark.parametrize("balance", BALANCERS)
def test_a_silent_replica_is_out_for_as_long_as_it_is_silent(balance):
    world = World(0, 0, 0, balance=balance)
    world.pool.replicas["a"].silent = True
    world.run(0.5)
    assert world.ejected() == {"a": "silent"}
    assert set(world.run(60)) == {"b", "c"}
    world.pool.replicas["a"].silent = False
    assert set(world.run(1)) == {"a", "b", "c"}


def test_ejections_grow_until_the_replica_has_been_healthy():
    def lengths(world):
        pairs = zip(world.events[::2], world.events[1::2], strict=False)
        return [back - out for (out, _), (back, _) in pairs]

    world = World(1, 0)
    world.run(80)
    assert lengths(world) == [10, 20, 40]
    world.failure_rates["a"] = 0
    world.run(100)
    world.failure_rates["a"], world.events = 1, []
    world.run(15)
    assert lengths(world) == [10]


@pytest.mark.parametrize("rates", [(1,), (1, 1, 1), (0.5, 0.5, 0.5), (0.3, 0.3), (1, 1, 0)])
def test_errors_that_most_replicas_share_eject_none(rates):
    world = World(*rates)
    world.run(120)
    assert world.events == []


def test_peers_that_have_answered_nothing_are_no_evidence():
    world = World(1, 1, 1, balance="session")
    world.run(10, sessions=1)
    assert world.events == []


def test_silence_that_most_replicas_share_ejects_none():
    world = World(0, 0, 0)
    world.pool.replicas["a"].silent = world.pool.replicas["b"].silent = True
    world.run(5)
    assert world.events == []


def test_half_of_the_replicas_always_stay():
    world = World(1, 1, 0, 0, 0)
    world.pool.replicas["c"].silent = True
    world.run(5)
    assert len(world.ejected()) == 2


def test_an_outlier_returns_when_its_peers_have_gone():
    world = World(1, 0)
    world.run(2)
    assert world.ejected()
    world.pool.drop_replica("b")
    world.pool.review_outliers()
    assert set(world.run(1)) == {"a"}
