"""Requests that Ray's ingress routers steer, on real links, with a router that a test scripts."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest

from gateway.control.records import (
    REPLICA,
    AppRecord,
    Change,
    ClusterOptions,
    DeploymentRecord,
    ReplicaRecord,
    Snapshot,
)
from gateway.proxy import ingress_router
from tests.unit.agent.replica import replica_of, turns, until
from tests.unit.proxy.test_clusters import Fleet, table_of
from tests.unit.rig import Plane, on_uvloop

MODEL_ID = b"serve_multiplexed_model_id"


def asgi(handle):
    """`handle` gets the headers and the body, and returns a status and a body."""

    async def app(scope, receive, send):
        body, more = b"", True
        while more:
            message = await receive()
            body, more = body + message.get("body", b""), message.get("more_body")
        status, answer = await handle(dict(scope["headers"]), body)
        await send({"type": "http.response.start", "status": status})
        await send({"type": "http.response.body", "body": answer})

    return app


def names(replica, **more):
    return 200, json.dumps({"replica_id": f"SERVE_REPLICA::app#Model#{replica}", **more}).encode()


@contextlib.asynccontextmanager
async def routed(answer, listed="ab", chooses_app=False, **options):
    """The router gives `answer`, or else the next item of it. Replicas a and b have one slot."""
    rig = SimpleNamespace(questions=[], served=[], gate=asyncio.Event(), plane=Plane(), replicas={})
    rig.gate.set()

    async def route(headers, body):
        rig.questions.append((headers, body))
        return (answer.pop(0) if isinstance(answer, list) else answer) or await asyncio.Future()

    def model(name):
        async def serve(headers, body):
            rig.served.append((headers, body))
            await rig.gate.wait()
            return 200, name.encode()

        return asgi(serve)

    def add(name, key=("app", "Model")):
        replica = rig.replicas[name]
        record = ReplicaRecord(key, "127.0.0.1", replica.agent.port, replica.slots.capacity)
        rig.plane.change([Change(REPLICA, name, record)])

    def send(body=b"", headers=(), end=True):
        client = rig.plane.open("/front" if chooses_app else "/app", "POST", headers)
        client.stream.on_request_body(body, end)
        client.stream.start()
        return client

    rig.add, rig.send = add, send
    app = "front" if chooses_app else "app"
    record = AppRecord(f"/{app}", "Router" if chooses_app else "Model", ingress_router="Router")
    table = Snapshot(ClusterOptions(**options), {(app, "Router"): DeploymentRecord()})
    table.apps[app] = record
    rig.plane.change(table.changes_since())
    async with contextlib.AsyncExitStack() as stack:
        for name in "abr":
            code, slots = (asgi(route), 9) if name == "r" else (model(name), 1)
            rig.replicas[name] = await stack.enter_async_context(replica_of(code, slots, name=name))
        stack.push_async_callback(rig.plane.close)
        add("r", (app, "Router"))
        for name in listed:
            add(name)
        yield rig
        await until(lambda: not any(replica.slots.load for replica in rig.replicas.values()))
        links = rig.plane.links.by_replica
        await until(lambda: not any(replica.inflight for replica in links))
        assert not (rig.plane.buffers.request_bytes or rig.plane.recorder.open_requests())


async def outcome(client):
    await asyncio.wait_for(client.ended.wait(), 20)
    return client.status, client.body


@on_uvloop
async def test_a_request_waits_for_the_named_replica_though_another_is_free():
    async with routed(names("a")) as rig:
        rig.gate.clear()
        clients = [rig.send() for _ in range(3)]
        await until(lambda: rig.plane.pool.queue.size == 2)
        rig.gate.set()
        assert [await outcome(client) for client in clients] == [(200, b"a")] * 3


@on_uvloop
async def test_only_the_router_sets_its_headers_and_the_model():
    answer = names("b", request_headers={"X-Serve-Router-Key": "k", MODEL_ID.decode(): "theirs"})
    sent = [(b"x-serve-router-forged", b"1"), (b"serve-multiplexed-model-id", b"mine")]
    async with routed(answer) as rig:
        assert await outcome(rig.send(b"body", sent)) == (200, b"b")
        (question, shown), (request, body) = *rig.questions, *rig.served
        assert (question[MODEL_ID], shown, body) == (b"mine", b"", b"body")
        assert b"x-serve-router-forged" not in question
        assert question[b"x-request-id"] == request.pop(b"x-request-id")
        assert request == {b"x-serve-router-key": b"k", MODEL_ID: b"theirs"}


@on_uvloop
async def test_the_router_is_shown_the_start_of_a_large_body_and_the_replica_all_of_it():
    piece = bytes(range(256)) * 1024
    async with routed(names("a"), router_body=True, router_max_body=3 * len(piece) + 1) as rig:
        client = rig.send(piece, end=False)
        client.request.length = 8 * len(piece)
        for number in range(7):
            assert not (client.paused and number < 3)
            await until(lambda: not client.paused)
            client.stream.on_request_body(piece, number == 6)
        assert await outcome(client) == (200, b"a")
        (question, shown), (_, body) = *rig.questions, *rig.served
        assert (shown, body) == (piece * 3 + b"\0", piece * 8)
        assert question[b"x-body-truncated"] == b"%d/%d" % (len(shown), len(body))


@on_uvloop
async def test_a_body_that_stalls_is_routed_by_what_has_come():
    async with routed(names("a"), router_body=True, router_timeout=0.3) as rig:
        client = rig.send(b"start", end=False)
        await until(lambda: rig.questions)
        client.stream.on_request_body(b" end", True)
        assert (await outcome(client))[0] == 200
        assert (rig.questions[0][1], rig.served[0][1]) == (b"start", b"start end")


FAILURES = [(500, b""), (200, b"[]"), (200, b"\xff"), (200, b" " * 5_000_000), None]


@pytest.mark.parametrize("answer", FAILURES, ids=range(len(FAILURES)))
@on_uvloop
async def test_without_a_decision_the_gateway_chooses(answer, caplog, monkeypatch):
    monkeypatch.setattr(ingress_router.RoutedRequest, "_logged_at", float("-inf"))
    async with routed(answer, router_timeout=20 if answer else 0.05) as rig:
        assert (await outcome(rig.send(b"body", [(MODEL_ID, b"m")])))[0] == 200
        was_refused = answer in FAILURES[:3]
        assert rig.served[0][0].get(MODEL_ID) == (None if was_refused else b"m")
        assert "The router of app failed" in caplog.text


@pytest.mark.parametrize(
    ("answer", "status", "text"),
    [
        (names("b", application="app"), 200, b"b"),
        ((404, b"No such model."), 404, b"No such model."),
        ((200, b"{}"), 503, b"The router of front failed: its answer is no decision"),
        (None, 503, b"The router of front failed: it gave no answer in 0.05 s."),
    ],
)
@on_uvloop
async def test_a_router_application_alone_decides(answer, status, text):
    async with routed(answer, chooses_app=True, router_timeout=20 if answer else 0.05) as rig:
        got, body = await outcome(rig.send(b"body"))
        assert (got, body[: len(text)]) == (status, text)
        assert len(rig.served) == (status == 200)


@on_uvloop
async def test_a_named_replica_that_is_not_in_the_table_yet_is_awaited():
    async with routed(names("b"), listed="a") as rig:
        client = rig.send()
        await until(lambda: rig.questions and not rig.replicas["r"].slots.load)
        await turns()
        rig.add("b")
        assert await outcome(client) == (200, b"b")


@pytest.mark.parametrize("end", ["unlisted", "stopping", "dead"])
@on_uvloop
async def test_the_router_is_asked_again_when_its_replica_is_gone(end):
    async with routed([names("a"), names("a"), names("b")], router_body=True) as rig:
        rig.gate.clear()
        first, a = rig.send(), rig.replicas["a"]
        await until(lambda: rig.served)
        if end == "dead":
            rig.gate.set()
            await outcome(first)
            a.agent._listener.close()
            a.drop_links()
            await until(lambda: not a.agent.peers)
            await asyncio.sleep(0.05)
        second = rig.send(b"body")
        if end != "dead":
            await until(lambda: rig.plane.pool.queue.size)
            a.stop() if end == "stopping" else rig.plane.change([Change(REPLICA, "a", None)])
        await until(lambda: len(rig.served) == 2)
        rig.gate.set()
        assert [await outcome(first), await outcome(second)] == [(200, b"a"), (200, b"b")]
        assert rig.questions[-1][1] == rig.served[-1][1] == b"body"


@on_uvloop
async def test_no_other_replica_stands_in_for_one_that_never_comes(monkeypatch):
    monkeypatch.setattr(ingress_router, "_LOOKUPS", 0)
    monkeypatch.setattr(ingress_router, "_ASK_AGAIN_SECONDS", 0.05)
    async with routed(names("z")) as rig:
        status, body = await outcome(rig.send())
        assert (status, rig.served) == (503, [])
        assert b"names only replicas that the gateway cannot reach" in body


@on_uvloop
async def test_at_zero_replicas_requests_queue_and_are_routed_when_one_comes():
    async with routed(names("b"), listed="") as rig:
        clients = [rig.send() for _ in range(3)]
        assert (rig.plane.pool.queue.size, rig.questions) == (3, [])
        rig.add("a")
        rig.add("b")
        assert [await outcome(client) for client in clients] == [(200, b"b")] * 3


@on_uvloop
async def test_with_several_clusters_each_clusters_own_router_is_asked():
    def table(name):
        made = table_of(name)
        made.apps["app"] = AppRecord("/app", "Model", ingress_router="Router")
        made.deployments["app", "Router"] = DeploymentRecord()
        return made

    fleet = Fleet({"east": 1, "west": 1}, {name: table(name) for name in ("east", "west")})
    for _ in range(8):
        client = fleet.send()
        pools = fleet.clusters.by_name[client.request.info.cluster].table.pools
        assert (pools["app", "Router"].queue.size, pools["app", "Model"].queue.size) == (1, 0)
        client.stream.on_client_gone()
    await fleet.close()


@on_uvloop
async def test_a_client_that_leaves_cancels_the_question():
    async with routed(None, router_timeout=600) as rig:
        client = rig.send(b"x" * 100_000)
        await until(lambda: rig.questions)
        client.stream.on_client_gone()
    assert not rig.served
