from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.callers import bearer, call, key
from tests.support.process import eventually


class FullDeployment:
    """`narrow`, with its one slot taken until `drain`."""

    def __init__(self, door, protocol, journal, threads):
        self._door, self._protocol, self._journal, self._threads = door, protocol, journal, threads
        self._sent = []
        self._holder = threads.submit(
            call, door, "http", "narrow", bearer("normal") | journal.holding_in("narrow")
        )
        eventually(lambda: journal.entries("narrow", "holding"))

    def send(self, priority, count, shedding):
        """Returns the priorities of the `shedding` requests that this pushes out."""
        waiting = [pair for pair in self._sent if not pair[1].done()]
        request = (self._door, self._protocol, "narrow", bearer(priority) | self._journal.headers)
        new = [(priority, self._threads.submit(call, *request)) for _ in range(count)]
        self._sent += new
        eventually(lambda: sum(answer.done() for _, answer in waiting + new) >= shedding)
        shed = [(name, answer.result()) for name, answer in waiting + new if answer.done()]
        # gRPC has one code for a full queue and for a rate limit.
        assert {answer.status for _, answer in shed} == {429 if self._protocol == "grpc" else 503}
        return [name for name, _ in shed]

    def drain(self):
        """The priorities of the waiting requests, in the order in which they run."""
        self._journal.release()
        for _, answer in self._sent:
            answer.result()
        served = self._journal.entries("narrow")[1:]
        return [dict(entry["headers"])["x-gateway-key-name"] for entry in served]


@pytest.fixture
def full(door, configure, protocol, journal):
    def start(max_queued):
        keys = [key("high", priority="high"), key("normal"), key("low", priority="low")]
        configure(keys, limits={"max_queued": max_queued})
        return FullDeployment(door, protocol, journal, threads)

    with ThreadPoolExecutor(32) as threads:
        yield start
        journal.release()


def test_low_is_shed_first_and_high_runs_first(full):
    deployment = full(max_queued=6)
    assert deployment.send("low", 7, shedding=1) == ["low"]
    assert deployment.send("normal", 2, shedding=2) == ["low", "low"]
    assert deployment.send("high", 2, shedding=2) == ["low", "low"]
    assert deployment.drain() == ["high", "high", "normal", "normal", "low", "low"]


def test_a_flood_of_high_does_not_starve_low(full):
    deployment = full(max_queued=14)
    assert deployment.send("high", 15, shedding=1) == ["high"]
    assert deployment.send("low", 1, shedding=1) == ["high"]
    assert deployment.send("high", 2, shedding=2) == ["high", "high"]
    assert deployment.drain() == ["high"] * 8 + ["low"] + ["high"] * 5


def test_high_takes_the_place_of_low_in_a_queue_of_one(full):
    deployment = full(max_queued=1)
    assert deployment.send("low", 2, shedding=1) == ["low"]
    assert deployment.send("high", 1, shedding=1) == ["low"]
    assert deployment.drain() == ["high"]
