"""Requests that wait in the replica: real workers' links against a real agent."""

import pytest

from gateway.agent import admission
from gateway.routing.pool import PoolConfig
from tests.unit.agent.replica import on_a_loop, turns, until
from tests.unit.wire.test_link import CAPACITY, World

PLACES = 2 * CAPACITY


@pytest.fixture(autouse=True)
def lasting_standby(monkeypatch):
    monkeypatch.setattr(admission, "_SHORT_SECONDS", 600)
    monkeypatch.setattr(admission, "_LONGEST_WAIT", 600)


async def after_a_short_call(world):
    """Returns the replica, with the first worker on its offer. Later reviews change nothing."""
    replica, worker = await world.add_replica(), world.workers[0]
    world.send(worker, "POST")
    await world.drain()
    replica.agent.standby.review()
    replica.agent.standby.review = lambda: None
    await until(lambda: worker.pool.replicas[replica.name].standby == PLACES)
    return replica, worker


async def fill(world, replica, worker, extra=0):
    clients = [world.send(worker, "POST") for _ in range(CAPACITY + PLACES + extra)]
    await until(lambda: len(replica.agent.standby.waiting) == PLACES)
    await until(lambda: len(world.running()) == CAPACITY)
    return clients


@on_a_loop
async def test_a_few_wait_without_a_slot_and_start_in_order():
    async with World(0) as world:
        replica, worker = await after_a_short_call(world)
        clients = await fill(world, replica, worker, extra=3)
        assert (replica.slots.load, replica.metrics.ongoing) == (CAPACITY, CAPACITY)
        assert worker.pool.queue.size == 3
        for number, client in enumerate(clients[:-CAPACITY]):
            client.verdict.set_result("answer")
            expected = clients[number + 1 : number + 1 + CAPACITY]
            await until(lambda expected=expected: world.running() == expected)
        await world.drain()
        assert not worker.retries and not world.overfull


@on_a_loop
async def test_they_return_to_the_queue_when_calls_turn_slow(monkeypatch):
    async with World(0) as world:
        replica, worker = await after_a_short_call(world)
        monkeypatch.setattr(admission, "_LONGEST_WAIT", 0.01)
        clients = [world.send(worker, "POST") for _ in range(CAPACITY + PLACES)]
        await until(lambda: worker.pool.queue.size == PLACES)
        assert list(worker.pool.queue) == [client.upstream for client in clients[CAPACITY:]]
        assert worker.pool.replicas[replica.name].standby == 0
        await world.drain()
        assert [(c.runs, c.endings) for c in clients] == [(1, ["answered"])] * len(clients)


@on_a_loop
async def test_they_go_elsewhere_when_the_replica_stops():
    async with World(0) as world:
        replica, worker = await after_a_short_call(world)
        clients = await fill(world, replica, worker)
        replica.stop()
        successor = await world.add_replica()
        await until(lambda: world.handlers[successor] == clients[CAPACITY : 2 * CAPACITY])
        await world.drain()
        assert [(c.runs, c.endings) for c in clients] == [(1, ["answered"])] * len(clients)


@on_a_loop
async def test_one_that_is_cancelled_never_runs():
    async with World(0) as world:
        replica, worker = await after_a_short_call(world)
        last = (await fill(world, replica, worker))[-1]
        last.cancel()
        await until(lambda: replica.agent.standby.waiting[-1][0].client_left)
        await world.drain()
        assert last.runs == 0


@on_a_loop
async def test_a_worker_in_line_gets_the_next_slot():
    async with World(0) as world:
        replica, worker = await after_a_short_call(world)
        clients = await fill(world, replica, worker, extra=10)
        other = world.workers[1]
        other.pool.configure(PoolConfig(max_queued=5))
        late = world.send(other, "POST")
        await until(lambda: other.retries["refused"])
        clients[0].verdict.set_result("answer")
        await until(lambda: late in world.running())
        assert world.running() == [clients[1], late]
        await world.drain()


@on_a_loop
async def test_serves_router_gets_its_turn():
    async with World(0) as world:
        replica, worker = await after_a_short_call(world)
        clients = await fill(world, replica, worker)
        replica.slots.watcher.on_router_waiting(600)
        clients[0].verdict.set_result("answer")
        await until(lambda: worker.pool.queue.size == PLACES)
        await turns()
        assert world.running() == [clients[1]]
        replica.slots.watcher.on_router_admitted()
        await world.drain()


@pytest.mark.parametrize("why", ["limit", "priorities"])
@on_a_loop
async def test_none_waits_outside_a_queue_whose_order_or_limit_matters(why):
    async with World(0) as world:
        replica, worker = await after_a_short_call(world)
        if why == "limit":
            worker.pool.configure(PoolConfig(max_queued=10))
        for number in range(CAPACITY + 3):
            world.send(worker, "POST", priority=number % 2 if why == "priorities" else None)
        assert worker.pool.queue.size == 3
        await world.drain()
        assert not replica.agent.standby.waiting


@pytest.mark.parametrize("seed", range(20))
@on_a_loop
async def test_every_request_ends_once_and_every_slot_comes_back(seed, monkeypatch):
    monkeypatch.setattr(admission, "_LONGEST_WAIT", 0.05)
    async with World(seed) as world:
        await after_a_short_call(world)
        for _ in range(150):
            await world.step()
        await world.drain()
        assert not any(replica.agent.standby.waiting for replica in world.replicas)
    assert not world.overfull
    for client in world.clients:
        assert len(client.endings) == (0 if client.cancelled else 1)
        assert client.runs <= (2 if client.method == "GET" else 1)
