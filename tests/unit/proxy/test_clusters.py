"""Which cluster a worker gives a request. The agents are real, and the tables are made up."""

import contextlib
from collections import Counter

import httpx
import pytest

from gateway.base.request import GRPC
from gateway.control.messages import ClusterState, ClusterStates, TableUpdate
from gateway.control.records import (
    AppRecord,
    ClusterOptions,
    DeploymentRecord,
    DiscoveredModel,
    LlmApp,
    ReplicaRecord,
    ServeProxy,
    Snapshot,
)
from gateway.supervisor.clusters import union
from tests.support.cluster import free_port
from tests.unit.agent.replica import replica_of, until
from tests.unit.filters.test_sessions import MCP, call, issued, notebook
from tests.unit.llm.rig import CHAT, request_for
from tests.unit.rig import Plane, ask, listening, on_uvloop

KEY = ("app", "Model")


def table_of(name, port=1, **deployment):
    """With `port=None` it has no replica."""
    replicas = {name: ReplicaRecord(KEY, "127.0.0.1", port, 1)} if port else {}
    deployments = {KEY: DeploymentRecord(**deployment)}
    return Snapshot(ClusterOptions(), deployments, replicas, {"app": AppRecord("/app", "Model")})


class Fleet(Plane):
    """It is told what a supervisor would tell it. Each cluster has a secret of its own."""

    def __init__(self, weights, tables=None, **config):
        clusters = [{"name": name, "bridges": [f"{name}:1"]} for name in weights]
        super().__init__({"clusters": clusters, "cluster_header": "x-cluster", **config})
        self.tables = {name: table_of(name) for name in weights} | (tables or {})
        self.weigh(weights)
        for name, table in self.tables.items():
            self.update(name, table.changes_since())
        routes = union(self.tables.values())
        routes.replicas = {}
        self.change(routes.changes_since())

    def weigh(self, weights, **states):
        """`states` gives a cluster other values of `connected`, `reachable` and `abandoned`."""
        clusters = [
            ClusterState(name, weight, *states.get(name, (True, True, False)))
            for name, weight in weights.items()
        ]
        self.tell(ClusterStates(clusters, all_lost=False))

    def update(self, name, changes):
        self.tell(TableUpdate(changes, False, [f"secret of {name}"], False, False, True, name))

    def choice(self, headers=None):
        client = ask(self, headers)
        client.stream.on_client_gone()
        return client.status or client.request.info.cluster

    def send(self, headers=None):
        client = ask(self, headers, method="POST")
        client.stream.on_request_body(b"body", True)
        client.stream.start()
        return client


@contextlib.asynccontextmanager
async def replica_in(name, instance=None):
    """It answers with its cluster's name, and then the request's body."""

    async def app(scope, receive, send):
        body = (await receive())["body"]
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"%b %b" % (name.encode(), body)})

    async with replica_of(app, 10, name=name, instance=instance) as replica:
        replica.renew(f"secret of {name}", lease=600)
        yield replica.agent.port


@on_uvloop
async def test_requests_and_sessions_follow_the_weights():
    fleet = Fleet({"a": 70, "b": 20, "c": 10, "spare": 0})
    for headers in (lambda n: None, lambda n: {"x-session-id": f"user-{n}"}):
        counts = Counter(fleet.choice(headers(n)) for n in range(5000))
        assert counts == pytest.approx({"a": 3500, "b": 1000, "c": 500}, abs=170)


@on_uvloop
async def test_a_session_moves_only_to_a_cluster_that_gains_weight():
    def homes(weights):
        fleet = Fleet(weights)
        return [fleet.choice({"x-session-id": str(n)}) for n in range(300)]

    before = homes({"a": 40, "b": 40, "c": 20})
    assert homes({"c": 20, "b": 40, "a": 40}) == before
    after = homes({"a": 40, "b": 40, "c": 60})
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {"c"}


@on_uvloop
async def test_the_header_chooses_and_never_falls_back():
    fleet = Fleet(
        {"a": 1, "spare": 0, "empty": 0}, {"spare": table_of("spare", None), "empty": Snapshot()}
    )
    chosen = [fleet.choice({"x-cluster": name}) for name in ("spare", "empty", "none", "\xff")]
    assert chosen == ["spare", 404, 404, 404]
    assert b"The cluster 'empty' does not have" in ask(fleet, {"x-cluster": "empty"}).body
    assert b"No cluster has the name 'none'" in ask(fleet, {"x-cluster": "none"}).body


QUIET, GONE = (False, True, True), (False, False, False)


@pytest.mark.parametrize(
    ("table", "state", "expected"),
    [
        (table_of("a"), QUIET, "a"),
        (table_of("a"), GONE, "spare"),
        (table_of("a", None), None, "spare"),
        (table_of("a", None, scales_to_zero=True), None, "a"),
        (table_of("a", None, scales_to_zero=True), QUIET, "spare"),
        (table_of("a", None, scales_to_zero=True, paused=True), None, "spare"),
        (table_of("a", available=False), None, "spare"),
        (Snapshot(ClusterOptions()), None, "spare"),
    ],
    ids=["quiet", "gone", "starting", "asleep", "cannot wake", "paused", "failed", "lacks it"],
)
@on_uvloop
async def test_when_a_cluster_is_passed_over(table, state, expected):
    weights = {"a": 1, "spare": 0}
    fleet = Fleet(weights, {"a": table})
    if state:
        fleet.weigh(weights, a=state)
    assert fleet.choice() == expected


@on_uvloop
async def test_a_request_moves_on_from_a_dead_replica_and_traffic_returns():
    async with replica_in("spare") as spare:
        tables = {"a": table_of("a", free_port()), "spare": table_of("spare", spare)}
        fleet = Fleet({"a": 1, "spare": 0}, tables)
        # The first waits for the dial, and the others in the queue.
        clients = [fleet.send({"x-session-id": "s"}) for _ in range(3)]
        assert {client.request.info.cluster for client in clients} == {"a"}
        await until(lambda: all(client.ended.is_set() for client in clients))
        assert {(c.body, c.request.info.cluster) for c in clients} == {(b"spare body", "spare")}

        async with replica_in("a") as port:
            fleet.update("a", table_of("a", port).changes_since(tables["a"]))
            await until(lambda: fleet.choice() == "a")
            await (client := fleet.send()).ended.wait()
            assert client.body == b"a body"
            await fleet.close()


@on_uvloop
async def test_a_full_queue_passes_requests_on_but_not_sessions():
    tables = {name: table_of(name, None, scales_to_zero=True, max_queued=1) for name in "ab"}
    fleet = Fleet({"a": 1, "b": 0}, tables)
    clients = [fleet.send(headers) for headers in (None, {"x-session-id": "s"}, None, None)]
    outcomes = [client.status or client.request.info.cluster for client in clients]
    assert outcomes == ["a", 503, "b", 503]
    fleet._report()
    assert fleet.reports[-1].queued == {"": [], "a": [(KEY, 1)], "b": [(KEY, 1)]}


@on_uvloop
async def test_the_queue_of_a_removed_cluster_moves():
    async with replica_in("b") as port:
        tables = {"a": table_of("a", None, scales_to_zero=True), "b": table_of("b", port)}
        fleet = Fleet({"a": 1, "b": 0}, tables)
        client = fleet.send()
        fleet.update("a", Snapshot().changes_since(tables["a"]))
        await client.ended.wait()
        assert client.body == b"b body"
        await fleet.close()


@on_uvloop
async def test_a_request_waits_for_a_replica_until_its_cluster_is_abandoned():
    plane = Plane()
    client = ask(plane)
    client.stream.start()
    plane.clusters.review_queues()
    assert client.status is None
    plane.tell(ClusterStates([ClusterState("", 0, *QUIET)], all_lost=False))
    plane.clusters.review_queues()
    assert (client.status, plane.pool.queue.size) == (503, 0)


@on_uvloop
async def test_a_sticky_session_stays_with_its_replica_whatever_the_weights():
    async with replica_in("a") as a, replica_in("b") as b:
        tables = {"a": table_of("a", a), "b": table_of("b", b)}
        fleet = Fleet({"a": 1, "b": 0}, tables, apps={"app": {"sticky": {"cookie": "replica"}}})

        async def answer(headers=None):
            await (client := fleet.send(headers)).ended.wait()
            return client

        cookie = {"cookie": (await answer()).headers[b"set-cookie"].decode().partition(";")[0]}
        fleet.weigh({"b": 1, "a": 0})
        assert [(await answer(h)).body for h in (cookie, None)] == [b"a body", b"b body"]
        fleet.weigh({"b": 1, "a": 0}, a=GONE)
        moved = await answer(cookie)
        assert (moved.body, b"set-cookie" in moved.headers) == (b"b body", True)
        await fleet.close()


class Answers:
    def __init__(self, cluster):
        self._cluster = cluster

    async def chat(self, body):
        yield {"cluster": self._cluster}


@on_uvloop
async def test_models_are_the_union_and_each_goes_to_a_cluster_that_has_it():
    def with_models(name, port, server, *ids):
        models = tuple(DiscoveredModel(id, server, False, {"id": id}) for id in ids)
        table = table_of(name, None)
        table.apps["app"] = AppRecord("/app", "Model", llm=LlmApp(models, customised=False))
        table.deployments["app", server] = DeploymentRecord()
        table.replicas[name] = ReplicaRecord(("app", server), "127.0.0.1", port, 5)
        return table

    async with replica_in("a", Answers("a")) as a, replica_in("b", Answers("b")) as b:
        tables = {
            "a": with_models("a", a, "LLMDeployment", "small"),
            "b": with_models("b", b, "LLMServer", "small", "large"),
        }
        fleet = Fleet({"a": 1, "b": 0}, tables)
        async with (
            listening(fleet, "uvloop") as (target, _),
            httpx.AsyncClient(base_url=f"http://127.0.0.1:{target.port}") as http,
        ):

            async def served_by(model):
                return (await http.post(CHAT, json=request_for(CHAT, model))).json()["cluster"]

            listing = (await http.get("/v1/models")).json()["data"]
            assert sorted(card["id"] for card in listing) == ["large", "small"]
            assert [await served_by("small"), await served_by("large")] == ["a", "b"]
            fleet.weigh({"b": 1, "a": 0})
            assert await served_by("small") == "b"
        await fleet.close()


@on_uvloop
async def test_an_idle_stream_holds_no_slot_in_one_of_several_clusters():
    async with replica_of(notebook("a", MCP, []), 1, name="a") as replica:
        replica.renew("secret of a", lease=600)
        fleet = Fleet({"a": 1, "b": 0}, {"a": table_of("a", replica.agent.port)})
        session = issued(await call(fleet))
        await call(fleet, "/app/listen", "GET", mcp_session_id=session)
        assert (await call(fleet, mcp_session_id=session)).status == 200
        await fleet.close()


@on_uvloop
async def test_the_queue_of_a_replaced_cluster_moves_to_its_successor():
    async with replica_in("b") as port:
        old = table_of("a", None, scales_to_zero=True)
        fleet = Fleet({"a": 1}, {"a": old})
        client = fleet.send()
        fleet.weigh({"b": 1, "a": 0})
        fleet.update("b", table_of("b", port).changes_since())
        fleet.update("a", Snapshot().changes_since(old))
        await client.ended.wait()
        assert client.body == b"b body"
        await fleet.close()


@on_uvloop
async def test_a_grpc_method_goes_to_the_cluster_that_has_it():
    tables = {name: table_of(name) for name in "ab"}
    for name, methods in (("a", ("/s/Old",)), ("b", ("/s/New", "/s/Old"))):
        tables[name].apps["app"] = AppRecord("/app", "Model", grpc_methods=methods)
    fleet = Fleet({"a": 1, "b": 0}, tables)
    assert fleet.table.apps_with("/s/New") == ["app"]
    for method, cluster in (("/s/Old", "a"), ("/s/New", "b")):
        client = fleet.open(method, method, (), GRPC)
        client.stream.on_client_gone()
        assert client.request.info.cluster == cluster


@on_uvloop
async def test_a_proxy_that_has_another_route_is_passed_over():
    other = table_of("b")
    other.options = ClusterOptions(proxy=ServeProxy(("127.0.0.1",), http_port=1))
    other.apps["app"] = AppRecord("/other", "Model", fallback="it has no agent")
    fleet = Fleet({"a": 2, "b": 1}, {"b": other})
    assert {fleet.choice() for _ in range(100)} == {"a"}
