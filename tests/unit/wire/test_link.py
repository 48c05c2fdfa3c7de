"""Two workers' real links against real agents, over loopback sockets.

Each seed is one order of requests, cancels, answers, errors, stopping replicas and lost links.
The workers compete for few slots, so refusals and grants happen throughout.
"""

import asyncio
import contextlib
import random
from collections import Counter

import pytest

from gateway.agent import peer
from gateway.base.errors import HANDLER_FAILED, REPLICA_LOST
from gateway.base.request import HTTP, Request
from gateway.config.schema import Limits
from gateway.routing.pool import Pool
from gateway.routing.replica import Endpoint, RoutingContext
from gateway.transport.link_request import UpstreamContext, UpstreamRequest
from gateway.transport.memory import BufferAccount
from gateway.wire.frames import BULK_PIECE, WINDOW
from gateway.wire.link import Links
from tests.unit.agent.replica import SECRET, on_a_loop, read_body, replica_of, respond, turns, until

CAPACITY = 2


class Client:
    """One request: what its client saw, and what replicas did with it."""

    def __init__(self, method, body):
        self.method, self.body = method, body
        self.received = b""
        self.endings = []
        self.cancelled = False
        self.runs = 0
        self.verdict = asyncio.get_running_loop().create_future()  # "answer" or "raise"

    @property
    def is_open(self):
        return not self.endings and not self.cancelled

    def cancel(self):
        self.cancelled = True
        self.upstream.cancel()

    def on_response_head(self, status, headers, data, end_stream):
        self.on_response_body(data, end_stream)

    def on_response_body(self, data, end_stream):
        self.received += data
        if end_stream or not self.is_open:  # Anything after the end counts as a second one.
            self.endings.append("answered")

    def on_failure(self, failure):
        self.endings.append(failure)

    def is_writable(self):
        return True


class EagerPool(Pool):
    def unreachable(self, replica):
        return min(super().unreachable(replica), 0.002)  # dial again at once


class Worker:
    def __init__(self, seed):
        # The clock stands still, so no request leaves the queue for having waited.
        context = RoutingContext(lambda: 0.0, random.Random(seed).random)
        self.pool = EagerPool("app", "Model", context, set())
        self.links = Links()
        self.links.secrets = [SECRET]
        self.buffers = BufferAccount(Limits())
        self.retries = Counter()
        self.upstreams = UpstreamContext(
            self.links, self.buffers, lambda: 0, lambda _, why: self.retries.update([why])
        )

    def add(self, replica):
        self.pool.put_replica(replica.name, Endpoint("127.0.0.1", replica.agent.port, CAPACITY))

    def send(self, number, client, priority):
        query = b"%d" % number
        request = Request(HTTP, client.method, b"/", query, [], "1.1", "http", None, None)
        request.priority = request.priority if priority is None else priority
        client.upstream = UpstreamRequest(self.upstreams, self.pool, request, client)
        client.upstream.on_request_body(client.body, end_stream=True)
        client.upstream.start()

    def channels(self):
        return [link.channel for link in self.links.by_replica.values() if link.channel]

    def is_idle(self):
        holds_slots = any(replica.inflight for replica in self.pool.replicas.values())
        return not (holds_slots or self.pool.queue.size or self.buffers.queued_bytes)


class World(contextlib.AsyncExitStack):
    def __init__(self, seed):
        super().__init__()
        self.random = random.Random(seed)
        self.workers = [Worker(seed), Worker(seed + 1)]
        self.replicas = []
        self.handlers = {}  # by replica: the clients whose handler runs there now
        self.clients = []
        self.overfull = False
        self.lost_a_link = False

    async def add_replica(self):
        running = []

        async def app(scope, receive, send):
            client = self.clients[int(scope["query_string"])]
            client.runs += 1
            running.append(client)
            self.overfull |= len(running) > CAPACITY
            try:
                body = await read_body(receive)
                if await asyncio.shield(client.verdict) == "raise":
                    raise ValueError
                await respond(send, body)
            finally:
                running.remove(client)

        name = f"replica-{len(self.replicas)}"
        replica = await self.enter_async_context(replica_of(app, CAPACITY, name=name))
        self.replicas.append(replica)
        self.handlers[replica] = running
        for worker in self.workers:
            worker.add(replica)
        return replica

    async def __aexit__(self, *error):
        for worker in self.workers:
            worker.links.close()
        return await super().__aexit__(*error)

    def send(self, worker, method, body=b"body", priority=None):
        self.clients.append(client := Client(method, body))
        worker.send(len(self.clients) - 1, client, priority)
        return client

    def serving(self):
        return [replica for replica in self.replicas if not replica.slots.is_stopping]

    def running(self):
        return [client for clients in self.handlers.values() for client in clients]

    def nobody_waits_beside_a_free_slot(self):
        waiting = any(c.is_open and c not in self.running() for c in self.clients)
        return not waiting or all(len(self.handlers[r]) == CAPACITY for r in self.serving())

    async def step(self):
        choose = self.random.choice
        weights = {"send": 36, "answer": 24, "raise": 4, "cancel": 14, "lose": 5, "stop": 2}
        weights["settle"] = 15
        (action,) = self.random.choices(list(weights), list(weights.values()))
        undecided = [client for client in self.running() if not client.verdict.done()]
        open_clients = [client for client in self.clients if client.is_open]
        if action == "send":
            size = choose([0, 10, 10, 10, 10, BULK_PIECE, BULK_PIECE, WINDOW + 10])
            self.send(choose(self.workers), choose(["GET", "POST"]), self.random.randbytes(size))
        elif action in ("answer", "raise") and undecided:
            choose(undecided).verdict.set_result(action)
        elif action == "cancel" and open_clients:
            choose(open_clients).cancel()
        elif action == "lose":
            ends = [channel for worker in self.workers for channel in worker.channels()]
            ends += [peer.channel for replica in self.replicas for peer in replica.agent.peers]
            if ends:
                self.lost_a_link = True
                choose(ends).abort()
        elif action == "stop":
            choose(self.serving()).stop()
            await self.add_replica()
        elif action == "settle":
            await until(self.nobody_waits_beside_a_free_slot)
        await turns(choose([0, 0, 1, 2, 3, 8]))

    async def drain(self):
        for client in self.clients:
            if client.is_open and not client.verdict.done():
                client.verdict.set_result("answer")
        await until(lambda: not any(client.is_open for client in self.clients))
        await until(lambda: all(worker.is_idle() for worker in self.workers))
        await until(lambda: not any(r.slots.load or r.metrics.ongoing for r in self.replicas))


@pytest.fixture(autouse=True)
def lasting_grants(monkeypatch):
    """An expiry would hide a grant that a worker neither uses nor returns."""
    monkeypatch.setattr(peer, "_GRANT_SECONDS", 600)


@pytest.mark.parametrize("seed", range(40))
@on_a_loop
async def test_every_request_ends_once_and_every_slot_comes_back(seed, caplog):
    async with World(seed) as world:
        for _ in range(1 + seed % 2):
            await world.add_replica()
        for _ in range(150):
            await world.step()
        await world.drain()

    assert not world.overfull
    # Handlers that raise are logged by "ray.serve". Any other error is a fault.
    assert [r for r in caplog.records if r.exc_info and r.name != "ray.serve"] == []
    assert [worker.upstreams.replaying for worker in world.workers] == [0, 0]
    for client in world.clients:
        assert len(client.endings) == (0 if client.cancelled else 1)
        assert client.runs <= (2 if client.method == "GET" else 1)
        if client.endings == ["answered"]:
            assert client.received == client.body and client.runs
        elif client.endings == [HANDLER_FAILED]:
            assert client.verdict.result() == "raise"
        elif client.endings:
            assert client.endings == [REPLICA_LOST] and world.lost_a_link


@on_a_loop
async def test_a_refused_request_runs_once_when_the_other_worker_frees_a_slot():
    async with World(0) as world:
        await world.add_replica()
        first, second = world.workers
        holders = [world.send(first, "POST") for _ in range(CAPACITY)]
        await until(lambda: len(world.running()) == CAPACITY)
        refused = world.send(second, "POST", bytes(range(256)) * 8192)
        await until(lambda: second.retries["refused"])
        assert refused.runs == 0
        holders[0].cancel()
        await until(lambda: refused.runs)
        await world.drain()
        assert (refused.runs, refused.received == refused.body) == (1, True)


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
@on_a_loop
async def test_a_lost_link_replays_a_get_and_fails_what_may_change_something(method):
    async with World(0) as world:
        replica = await world.add_replica()
        get, post = (world.send(world.workers[0], each) for each in ("GET", method))
        await until(lambda: get.runs and post.runs)
        replica.drop_links()
        await until(lambda: get.runs == 2)
        await world.drain()
        assert (get.endings, post.endings, post.runs) == (["answered"], [REPLICA_LOST], 1)


@on_a_loop
async def test_a_post_that_crosses_the_stopping_frame_goes_to_another_replica():
    async with World(0) as world:
        old = await world.add_replica()
        started = world.send(world.workers[0], "POST")
        await until(lambda: started.runs)
        crossing = world.send(world.workers[0], "POST")
        old.stop()
        new = await world.add_replica()
        await until(lambda: crossing.runs)
        assert (world.handlers[old], world.handlers[new]) == ([started], [crossing])
        await world.drain()
        assert (started.endings, crossing.endings) == (["answered"], ["answered"])
