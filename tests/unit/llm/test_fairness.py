"""`max_per_replica`, callers that take turns, and sessions that stay on their replica."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest

from gateway.config.schema import Config
from gateway.control.messages import ConfigUpdate
from gateway.control.records import (
    AppRecord,
    ClusterOptions,
    DeploymentRecord,
    ReplicaRecord,
    Snapshot,
)
from gateway.llm.catalog import problems
from gateway.routing.queue import NORMAL, WaitQueue
from tests.apps import scripted
from tests.unit.agent.replica import replica_of, until
from tests.unit.llm.rig import CHAT, MESSAGES, RESPONSES, Server, key, request_for, serving
from tests.unit.llm.test_root import found
from tests.unit.rig import Plane, add_replica, on_uvloop

BILLION = 10**9
CAPPED = {"one": {"max_per_replica": 2}}


def send(plane, caller=""):
    client = plane.open(CHAT, "POST", [(b"x-api-key", caller.encode())])
    client.stream.on_request_body(
        json.dumps(request_for(CHAT, "small", user=caller)).encode(), True
    )
    client.stream.start()
    return client


def one_at_a_time(rig):
    """Each release of the semaphore lets one request finish."""
    finishes = asyncio.Semaphore(0)

    async def chat(body):
        await finishes.acquire()
        async for item in scripted.generate("chat", body):
            yield item

    rig.scripts["small"] = chat
    return finishes


@pytest.mark.parametrize(("priority", "place"), [("normal", 3), ("high", 2)])
@on_uvloop
async def test_a_backlog_of_1000_delays_another_caller_by_one_turn(priority, place):
    keys = [key("bulk"), key("other", priority=priority)]
    async with serving(capacity=BILLION, apps=CAPPED, keys=keys) as rig:
        finishes = one_at_a_time(rig)
        clients = [send(rig.plane, "bulk") for _ in range(1000)] + [send(rig.plane, "other")]
        await until(lambda: len(rig.bodies) == 2 and rig.plane.pool.queue.size == 999)
        for started in (3, 4):
            finishes.release()
            await until(lambda started=started: len(rig.bodies) == started)
        assert [body["user"] for body in rig.bodies].index("other") == place
        for client in reversed(clients):
            client.stream.on_client_gone()


@on_uvloop
async def test_the_limit_holds_across_workers_and_follows_a_reload():
    async with serving(capacity=BILLION, apps=CAPPED) as rig:
        config = {"models": [{"id": "small", "app": "one", "server": "Model"}], "apps": CAPPED}
        second, finishes, slots = (
            Plane(config, ["one"]),
            one_at_a_time(rig),
            rig.replicas["one"].slots,
        )
        add_replica(second, rig.replicas["one"], "one")
        clients = [send(plane) for plane in (rig.plane, second) for _ in range(6)]
        for started in range(2, 8):
            await until(lambda: rig.plane.pool.queue.size + second.pool.queue.size == 12 - started)  # noqa: B023
            await until(lambda: len(rig.bodies) >= started)  # noqa: B023
            assert (len(rig.bodies), slots.load) == (started, 2)
            finishes.release()
        for plane in (rig.plane, second):
            plane.tell(ConfigUpdate({**config, "apps": {}}, {}))
        await until(lambda: len(rig.bodies) == 12)
        for _ in range(6):
            finishes.release()
        await asyncio.gather(*(client.ended.wait() for client in clients))
        assert {client.status for client in clients} == {200}
        await second.close()


def test_a_full_queue_drops_from_the_longest_backlog_and_a_refusal_costs_no_turn():
    def waiter(arrival, name):
        return SimpleNamespace(arrival=arrival, priority=NORMAL, caller_name=name)

    queue = WaitQueue()
    for arrival, name in enumerate("aaaab", 1):
        queue.add(waiter(arrival, name))
    assert queue.displace_for(waiter(6, "a")) is None
    assert queue.displace_for(waiter(6, "b")).arrival == 4
    assert queue.pop().arrival == 1
    queue.add(queue.pop())
    assert [queue.pop().arrival for _ in range(queue.size)] == [5, 2, 3]


@pytest.mark.parametrize(
    ("slots", "priority", "policy", "expected"),
    [
        (BILLION, "high", {}, "set `apps.chat.max_per_replica`"),
        (BILLION, "high", {"max_per_replica": 64, "via": "proxy"}, "through Serve's proxy"),
        (BILLION, "high", {"max_per_replica": 64}, None),
        (BILLION, "normal", {}, None),
        (64, "high", {}, None),
    ],
)
def test_the_status_says_when_priorities_cannot_take_effect(slots, priority, policy, expected):
    table = Snapshot(
        ClusterOptions(),
        apps={"chat": AppRecord("/chat", "Ingress", llm=found("m"))},
        deployments={("chat", "Model"): DeploymentRecord()},
        replicas={"r": ReplicaRecord(("chat", "Model"), "", 0, slots)},
    )
    config = {"keys": [key("a"), key("b", priority=priority)], "apps": {"chat": policy}}
    warnings = problems(Config.model_validate(config), table)
    assert [expected in warning for warning in warnings] == [True] * bool(expected)


@pytest.mark.parametrize("policy", [{}, {"balance": "prefix"}, {"balance": "session"}])
@pytest.mark.parametrize(
    ("api", "place"),
    [(RESPONSES, "session-id"), (MESSAGES, "x-claude-code-session-id"), (RESPONSES, "body")],
)
@on_uvloop
async def test_an_agents_session_stays_on_a_replica_and_like_sessions_spread(api, place, policy):
    async with (
        serving({"one": ["small"]}, absent=["one"], apps={"one": policy}) as rig,
        contextlib.AsyncExitStack() as stack,
    ):
        for name in "abcd":
            replica = replica_of(None, BILLION, instance=Server(rig, name), name=name)
            add_replica(rig.plane, await stack.enter_async_context(replica), "one")
        homes = []
        for session in map(str, range(6)):
            for turn in range(4):
                id = (
                    {"prompt_cache_key": session}
                    if place == "body"
                    else {"headers": {place: session}}
                )
                said = [{"role": "user", "content": "The same folder." + "x" * 400 * turn}]
                prompt = {"input" if api == RESPONSES else "messages": said}
                assert (await rig.ask("small", api, **prompt, **id)).is_success
            (home,) = {replica for replica, _ in rig.calls[-4:]}
            homes.append(home)
        assert len(set(homes)) > 1
