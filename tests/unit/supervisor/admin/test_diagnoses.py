"""Near misses: what looks like a cause of slowness, and is none. tests/e2e provokes the causes."""

import itertools
import random

import pytest

from gateway.supervisor.admin import diagnoses
from gateway.supervisor.admin.traffic import Traffic
from gateway.telemetry.metrics import fold

CALM = {"load": 0.0, "cpu": 0.05, "blocked": 0.0, "starved": 0.0, "node_cpu": 0.1}


def traffic(starts, work, wait=0.0):
    result = Traffic()
    result.intervals = [(start + wait + work, wait + work) for start in starts]
    for name, seconds in (("total", wait + work), ("queue", wait), ("replica", work)):
        phase = result.phases[name]
        phase.add(*fold([seconds] * len(starts), phase.bounds))
    return result


def in_turn(clients, work, wait=0.0):
    turn = (work + wait) * 1.01
    return traffic([n * turn for n in range(int(10 / turn))] * clients, work, wait)


def at_random(rate, work, seed):
    chance = random.Random(seed)
    times = itertools.accumulate(chance.expovariate(rate) for _ in itertools.count())
    return traffic(list(itertools.takewhile(lambda at: at < 10, times)), work)


def kinds(seen, replicas=1, capacity=100, queued=0, dead=0, **vitals):
    replica = {"host": "node", "ongoing": 0, "capacity": capacity, "vitals": CALM | vitals}
    every = [replica | {"link": "open"}] * replicas
    every += [replica | {"link": "unreachable", "vitals": None}] * dead
    deployment = {"name": "Model", "queued": queued, "replicas": every}
    deployment |= {"linked": True, "calls": [], "batches": []}
    app = {"name": "app", "handle_time_share": None, "deployments": [deployment]}
    found = diagnoses.find([app], [], {"app": seen})
    return [finding["kind"] for finding in found]


@pytest.mark.parametrize(("rate", "work"), [(2, 0.1), (10, 0.05), (40, 0.1), (500, 0.002)])
def test_spare_replicas_under_random_arrivals_are_no_fault(rate, work):
    for seed in range(20):
        assert kinds(at_random(rate, work, seed), replicas=20) == []


def test_a_full_node_is_named_once_for_all_its_applications():
    vitals = CALM | {"node_cpu": 1.0, "starved": 0.5}

    def app(name, host):
        replica = {"host": host, "ongoing": 1, "capacity": 5, "vitals": vitals}
        deployment = {"name": "M", "queued": 0, "replicas": [replica], "linked": True, "calls": []}
        return {"name": name, "handle_time_share": None, "deployments": [deployment]}

    found = diagnoses.find([app("a", "one"), app("b", "one"), app("c", "two")], [], {})
    assert [each["message"][:12] for each in found] == ["The node one", "The node two"]


def test_few_clients_matter_only_if_they_are_all_there_is():
    assert kinds(in_turn(3, 0.1), replicas=4, load=0.75) == ["too_few_clients"]
    assert kinds(in_turn(4, 0.1), replicas=4, load=1) == []
    assert kinds(in_turn(3, 0.1), replicas=4, load=5) == []
    assert kinds(in_turn(1, 0.1), replicas=1, load=1) == []
    assert kinds(in_turn(1, 0.1), replicas=1, dead=1, load=1) == []


def test_blocking_matters_only_if_it_is_long_and_others_wait():
    assert kinds(in_turn(4, 0.2), load=4, blocked=0.9) == ["blocked_event_loop"]
    assert kinds(in_turn(1, 0.05), load=1, blocked=0.9) == []
    assert kinds(in_turn(64, 0.02), load=64, blocked=0.9, cpu=1) == []


def test_more_slots_are_advised_only_where_they_would_help():
    waiting = {"seen": in_turn(4, 0.1, wait=0.3), "capacity": 1, "queued": 3}
    assert kinds(**waiting, load=1) == ["max_ongoing_requests"]
    assert kinds(**waiting, load=1, cpu=0.95) == []
    assert kinds(**waiting, load=1, blocked=0.95) == ["blocked_event_loop"]
    # The wait was for a replica to start.
    assert kinds(**waiting, load=0.1) == []


def test_a_full_node_matters_only_if_a_replica_at_work_goes_short():
    assert kinds(in_turn(4, 0.1), node_cpu=1, starved=0.6) == ["node_out_of_cpu"]
    assert kinds(in_turn(4, 0.1), node_cpu=1, starved=0.05) == []
    assert kinds(Traffic(), node_cpu=1, starved=0.6) == []


def test_one_busy_worker_among_idle_ones_needs_connections_and_not_workers():
    def advice(*shares):
        [found] = diagnoses.find([], [{"pid": 1, "busy": share} for share in shares], {})
        return found["message"]

    assert "more connections" in advice(0.99, 0.01)
    assert "--workers" in advice(0.99, 0.8)


def test_a_handler_is_not_blamed_for_a_loop_that_a_full_node_holds_up():
    vitals = CALM | {"node_cpu": 1.0, "starved": 0.5, "blocked": 0.94, "load": 4}
    replica = {"host": "node", "ongoing": 4, "capacity": 32, "vitals": vitals}
    deployment = {"queued": 0, "replicas": [replica], "linked": True, "calls": [], "batches": []}
    deployments = [deployment | {"name": name} for name in ("Front", "Model")]
    app = {"name": "app", "handle_time_share": None, "deployments": deployments}
    found = diagnoses.find([app], [], {"app": in_turn(4, 1.0)})
    assert [finding["kind"] for finding in found] == ["node_out_of_cpu"]
