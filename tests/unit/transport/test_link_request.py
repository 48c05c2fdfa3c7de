"""Upstream requests and a pool, under every order of cancel, refuse, finish and table change."""

import random
from types import SimpleNamespace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from gateway.base.request import HTTP, Request
from gateway.config.schema import Limits
from gateway.control.records import DeploymentRecord, ReplicaRecord
from gateway.proxy.table import Table
from gateway.routing.replica import RoutingContext
from gateway.transport.link_request import UpstreamContext, UpstreamRequest
from gateway.transport.memory import BufferAccount
from gateway.wire.frames import Reply

KEY = ("app", "Model")
any_one = st.integers(0, 1000)


class Client:
    def __init__(self):
        self.endings = []

    def on_response_head(self, status, headers, data, end_stream):
        self.endings.append("answered")

    def on_failure(self, failure):
        self.endings.append(failure.reason.name)


class Routing(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.table = Table(
            RoutingContext(
                lambda: self.now, random.Random(0).random, max_queued=4, queue_timeout=60
            )
        )
        self.table.apply([("deployment", KEY, DeploymentRecord())])
        self.pool = self.table.pool(*KEY)
        self.buffers = BufferAccount(Limits(max_queued_bytes=30))
        self.upstreams = UpstreamContext(
            SimpleNamespace(to=self.link_to), self.buffers, lambda: 0, lambda *_: None
        )
        self.clients = {}
        self.streams = []  # (replica, upstream), for those that a replica has not yet ended
        self.replicas = []
        self.runs = {}

    def link_to(self, _pool, replica):
        def open_stream(upstream, granted):
            assert replica.usable or upstream._replayed
            assert granted or replica.inflight <= replica.capacity
            channel = SimpleNamespace(send=lambda _: None, add=lambda _: None, flush=lambda: None)
            if upstream.on_open(channel, 1, granted):
                self.streams.append((replica, upstream))

        return SimpleNamespace(open=open_stream)

    @rule(
        method=st.sampled_from(["GET", "POST"]),
        priority=st.integers(0, 2),
        hints=st.sampled_from([{}, {"model_id": "m"}, {"session_id": "s"}]),
    )
    def request(self, method, priority, hints):
        request = Request(HTTP, method, b"/", b"", [], "1.1", "http", None, None, **hints)
        request.priority = priority
        client = Client()
        upstream = UpstreamRequest(self.upstreams, self.pool, request, client)
        self.clients[upstream] = client
        upstream.on_request_body(bytes(10), True)
        upstream.start()

    @precondition(lambda self: self.clients)
    @rule(which=any_one)
    def cancel(self, which):
        upstream, client = list(self.clients.items())[which % len(self.clients)]
        upstream.cancel()
        client.endings = client.endings or ["cancelled"]

    @precondition(lambda self: self.streams)
    @rule(which=any_one, how=st.sampled_from(["finish", "crash", "refuse", "lose"]))
    def end_a_stream(self, which, how):
        replica, upstream = self.streams.pop(which % len(self.streams))
        if how == "refuse":
            self.pool.refused(replica)
            upstream.on_refused()
            return
        self.runs[upstream] = self.runs.get(upstream, 0) + 1
        if how == "finish":
            upstream.on_reply(Reply(1, (200, ()), b"", (0.0, 0.0, None), None))
        upstream.on_lost() if how == "lose" else upstream.on_end()

    @rule(capacity=st.integers(1, 2))
    def add_a_replica(self, capacity):
        name = f"r{len(self.replicas)}"
        record = ReplicaRecord(KEY, "", 0, capacity)
        self.table.apply([("replica", name, record)])
        self.replicas.append(self.pool.replicas[name])

    @precondition(lambda self: self.replicas)
    @rule(
        which=any_one,
        what=st.sampled_from(["drop", "stopping", "unreachable", "reachable", "grant"]),
    )
    def change_a_replica(self, which, what):
        replica = self.replicas[which % len(self.replicas)]
        if what == "drop":
            self.table.apply([("replica", replica.id, None)])
        elif what != "grant":
            getattr(self.pool, what)(replica)
        elif replica.contended:
            self.pool.granted(replica, more_room=bool(which % 2))

    @rule(
        available=st.booleans(), balance=st.sampled_from(["least-load", "round-robin", "session"])
    )
    def change_the_deployment(self, available, balance):
        self.table.apply([("deployment", KEY, DeploymentRecord(available, balance=balance))])

    @rule()
    def let_time_pass(self):
        self.now += 40
        for pool in self.table.waiting_pools():
            pool.expire()

    @invariant()
    def each_slot_is_held_by_exactly_one_stream(self):
        for replica in self.replicas:
            assert replica.inflight == sum(holder is replica for holder, _ in self.streams)

    @invariant()
    def each_request_waits_or_runs_or_has_ended_once(self):
        waiting, running = list(self.pool.queue), [upstream for _, upstream in self.streams]
        assert len(waiting) == self.pool.queue.size
        assert self.buffers.queued_bytes == 10 * len(waiting)
        for upstream, client in self.clients.items():
            assert len(client.endings) <= 1
            places = waiting.count(upstream) + running.count(upstream)
            assert places == 1 or (places == 0 and client.endings)
            assert not (client.endings and upstream in waiting)

    @invariant()
    def nobody_waits_beside_a_free_slot(self):
        if self.pool.queue.size:
            assert self.pool in self.table.waiting_pools()
            assert all(r.inflight >= r.limit for r in self.pool.replicas.values())

    @invariant()
    def only_idempotent_requests_run_again(self):
        for upstream, runs in self.runs.items():
            assert runs <= (2 if upstream.request.method == "GET" else 1)
        assert 0 <= self.upstreams.replaying <= 3


TestRouting = Routing.TestCase
TestRouting.settings = settings(max_examples=150, stateful_step_count=60)
