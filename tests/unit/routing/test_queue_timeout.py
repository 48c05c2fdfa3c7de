"""A real pool on a simulated clock, with four slots and clients that give up."""

import heapq
import itertools
from collections import Counter

import pytest

from gateway.base.request import HTTP, Request
from gateway.proxy.table import Table
from gateway.routing.replica import Endpoint, RoutingContext


class World:
    def __init__(self, handler_seconds):
        self.handler_seconds = handler_seconds
        self.now = 0.0
        self.ends = []
        self.pool = Table(RoutingContext(lambda: self.now, lambda: 0.5)).pool("app", "Model")
        self.pool.put_replica("replica", Endpoint("", 0, capacity=4))
        self._events, self._order = [], itertools.count()

    def at(self, when, action):
        heapq.heappush(self._events, (when, next(self._order), action))

    def arrivals(self, start, count, rate, patience):
        for number in range(count):
            when, client = start + number / rate, Client(self)
            self.at(when, lambda client=client: self.pool.submit(client))
            self.at(when + patience, client.give_up)

    def outcomes(self, start, end):
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            action()
        return Counter(outcome for when, outcome in self.ends if start <= when < end)


class Client:
    request = Request(HTTP, "GET", b"/", b"", [], "1.1", "http", None, None)
    priority, caller_name, replica, outcome = 1, "", None, None

    def __init__(self, world):
        self.world = world

    def on_assigned(self, replica, _granted):
        world = self.world
        self.replica, self.waited = replica, world.now - self.submitted_at
        world.at(world.now + world.handler_seconds, lambda: self.end("served"))

    def on_rejected(self, _why):
        self.end("refused")

    def give_up(self):
        if self.outcome is None and self.replica is not None:
            self.world.pool.adaptive_timeout.abandoned(self.submitted_at, self.waited)
        self.world.pool.withdraw(self)
        self.end("left")

    def end(self, outcome):
        if self.outcome is None:
            self.outcome = outcome
            self.world.ends.append((self.world.now, outcome))
            if self.replica is not None:
                self.world.pool.release(self.replica)


@pytest.mark.parametrize("overload", [1.5, 10])
@pytest.mark.parametrize(("handler", "patience"), [(0.05, 1), (0.7, 1), (2, 30)])
def test_slots_go_on_doing_useful_work_when_clients_give_up(handler, patience, overload):
    world, capacity = World(handler), 4 / handler
    seconds = 60 * patience if handler > 0.1 else 10
    world.arrivals(0, int(overload * capacity * seconds), overload * capacity, patience)
    assert world.outcomes(seconds / 2, seconds)["served"] >= 0.9 * capacity * seconds / 2


def test_a_burst_after_the_overload_may_wait_again():
    world = World(0.05)
    world.arrivals(0, 4000, rate=800, patience=1)
    world.arrivals(10, 500, rate=10_000, patience=60)
    assert world.outcomes(10, 100) == {"served": 500}


def test_clients_that_leave_the_queue_cost_the_patient_ones_nothing():
    world = World(0.05)
    world.arrivals(0, 500, rate=10_000, patience=60)
    world.arrivals(0.1, 1000, rate=200, patience=0.2)
    assert world.outcomes(0, 100) == {"served": 500, "left": 1000}


def test_many_that_leave_in_one_moment_cost_the_others_nothing():
    world = World(handler_seconds=0.1)
    world.arrivals(start=0, count=200, rate=1000, patience=600)
    for _ in range(100):
        world.at(1, lambda: world.pool.adaptive_timeout.abandoned(submitted_at=0, waited=0.9))
    assert world.outcomes(0, 600) == {"served": 200}
