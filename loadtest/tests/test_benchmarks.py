"""The benchmarks still fit the product, and notice wrong answers. No speed is asserted."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace

import pytest

from loadtest.benchmarks import cost, table
from loadtest.harness import idle_links
from loadtest.harness.clients import Http
from loadtest.harness.contenders import Arena

pytestmark = pytest.mark.slow


@pytest.mark.ci
def test_a_change_in_the_simulated_controller_reaches_the_worker_as_one_record():
    costs, (small, large) = asyncio.run(table.measure([(2, 2), (20, 2)], rounds=1))
    assert all(cost > 0 for shape in costs for cost in shape.values())
    assert large["Whole table"] > 4 * small["Whole table"]
    assert large["One new replica"] == small["One new replica"]


@pytest.mark.ci
def test_idle_links_open_and_hear_vitals():
    assert min(asyncio.run(asyncio.wait_for(idle_links.measure(3, 2), 60)).values()) > 0


@pytest.mark.needs("wrk")
def test_wrk_checks_every_answer():
    with ExitStack() as stack:
        server = Arena(stack, {}).uvicorn(["plain"])

        def wrong_share(load):
            sample = server.measure(load, 1)
            return sample.failed / sample.answers

        upload = Http("plain", "/upload", 1, answer=b"123", body=bytes(123))
        assert wrong_share(upload) == 0
        assert wrong_share(replace(upload, answer=b"12")) == 1
        assert wrong_share(replace(upload, answer=b"12", whole_answer=False)) == 0
        assert wrong_share(Http("plain", "/missing", 1, answer=b"no such handler")) == 1


@pytest.mark.needs("wrk")
def test_cost_measures_the_worker_and_the_replica_of_both_sides():
    costs = cost.compare({}, ["latency"], starts=1, rounds=2, seconds=1)
    assert costs.keys() == {("latency", "worker"), ("latency", "replica")}
    for (rounds,) in costs.values():
        assert [min(pair) > 0 for pair in rounds] == [True, True]
