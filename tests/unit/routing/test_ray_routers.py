"""From a deployment's router to the replica that a worker picks, compared with Ray's own class."""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace

import pytest
from ray.serve._private.common import DeploymentID, ReplicaID
from ray.serve._private.config import DeploymentConfig
from ray.serve._private.request_router.common import PendingRequest
from ray.serve.config import RequestRouterConfig
from ray.serve.experimental import consistent_hash_router
from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter
from ray.serve.experimental.round_robin_router import RoundRobinRouter

from gateway.bridge import table as publish
from gateway.bridge.controller import ClusterView
from gateway.config.schema import Config
from gateway.control.messages import encode
from gateway.control.records import ClusterOptions, DiscoveredModel, LlmApp, parse_changes
from gateway.llm.catalog import ModelServers, problems
from gateway.proxy.router import fallback_reason
from gateway.proxy.table import Table
from gateway.ray_compat.driver import long_poll
from gateway.ray_compat.driver.descriptions import Route, RunningReplica
from gateway.routing.replica import RoutingContext

KEY = ("app", "Model")
ID = DeploymentID("Model", "app")
HASH = "ray.serve.experimental.consistent_hash_router:ConsistentHashRouter"
IN_TURN = "ray.serve.experimental.round_robin_router.RoundRobinRouter"
PREFIX = "ray.serve.llm.request_router.PrefixCacheAffinityRouter"
OWN_BALANCE = Config.model_validate({"apps": {"app": {"balance": "least-load"}}})


class MyHashRouter(ConsistentHashRouter):
    pass


def published(router, ids="abcdef", capacity=1, agentless="", models=None, **options):
    # With a pickled class at hand Ray imports nothing, so the routers that need vLLM work too.
    section = RequestRouterConfig.from_serialized_request_router_cls(
        {"request_router_class": router, "request_router_kwargs": options}, b"unused"
    )
    config = long_poll._config(long_poll._plain(DeploymentConfig(request_router_config=section)))
    replicas = [
        RunningReplica(id, None, "", None, capacity, (models or {}).get(id, ()), False, None)
        for id in ids
    ]
    agents = {id: SimpleNamespace(port=1, error=None) for id in ids if id not in agentless}
    view = ClusterView(configs={KEY: config}, replicas={KEY: replicas})
    part = publish.deployment_part(view, KEY, agents)
    llm = LlmApp((DiscoveredModel("m", "Model", False),), customised=False)
    part.apps["app"] = publish.app_record(Route("/"), "Model", part.deployments[KEY], None, llm)
    return part


def table_of(part):
    table = Table(RoutingContext(lambda: 0.0, random.Random(0).random))
    table.apply(parse_changes(encode(part.changes_since())))
    return table


def pool_of(*arguments, **options):
    return table_of(published(*arguments, **options)).pools[KEY]


class Waiter:
    priority, caller_name = 1, ""
    replica = None

    def __init__(self, pool, session="", model=""):
        self.request = SimpleNamespace(model_id=model, session_id=session, affinity=(), home="")
        pool.submit(self)

    def on_assigned(self, replica, _granted):
        self.replica = replica


def rays_ranks(cls, ids, requests, models=None, **options):
    """For each (session, model), the ids that Ray's router would try, in order."""

    async def choose():
        router = cls(deployment_id=ID, handle_source=SimpleNamespace(value="test"))
        router.initialize_state(**options)
        router._probe_queue_lens = lambda *_: asyncio.sleep(0)
        replicas = [
            SimpleNamespace(
                replica_id=ReplicaID(id, ID), multiplexed_model_ids=(models or {}).get(id, ())
            )
            for id in ids
        ]
        router.update_replicas(replicas)
        for session, model in requests:
            metadata = SimpleNamespace(session_id=session, multiplexed_model_id=model)
            ranks = await router.choose_replicas(replicas, PendingRequest([], {}, metadata))
            found.append([replica.replica_id.unique_id for (replica,) in ranks])

    found = []
    asyncio.run(choose())
    return found


def session_of(replica_id, ids):
    sessions = [(str(number), "") for number in range(50)]
    homes = [ranks[0] for ranks in rays_ranks(ConsistentHashRouter, ids, sessions)]
    return str(homes.index(replica_id))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_fallback_replicas": 0},
        {"num_fallback_replicas": 9},
        {"num_virtual_nodes": 1},
        {"num_virtual_nodes": 333, "num_fallback_replicas": True},
    ],
)
def test_a_session_fills_the_replicas_that_ray_would_and_then_waits(options):
    requests = [(f"usér-{number}", "m" * (number % 2)) for number in range(60)]
    ranks = rays_ranks(ConsistentHashRouter, "abcdef", requests, **options)
    part = published(HASH, capacity=9, **options)
    for request, theirs in zip(requests, ranks, strict=True):
        pool = table_of(part).pools[KEY]
        waiters = [Waiter(pool, *request) for _ in range(9 * len(theirs) + 1)]
        assert [w.replica.id for w in waiters[:-1]] == [id for id in theirs for _ in range(9)]
        assert waiters[-1].replica is None


def test_a_waiting_session_holds_up_no_other():
    pool = pool_of(HASH, "ab", num_fallback_replicas=0)
    of_a, of_b = session_of("a", "ab"), session_of("b", "ab")
    a, b = pool.replicas.values()
    waiters = [Waiter(pool, session) for session in (of_a, of_a, of_b, of_a, of_b, "")]
    assert [w.replica for w in waiters] == [a, None, b, None, None, None]
    pool.release(b)
    assert [w.replica for w in waiters] == [a, None, b, None, b, None]
    pool.release(b)
    pool.release(b)
    assert [w.replica for w in waiters] == [a, None, b, None, b, b]
    pool.release(a)
    assert [w.replica for w in waiters] == [a, a, b, None, b, b]


def test_a_granted_slot_goes_only_to_a_session_of_that_replica():
    pool = pool_of(HASH, "ab", num_fallback_replicas=0)
    a, b = pool.replicas.values()
    pool.refused(a)
    pool.refused(b)
    first, second = Waiter(pool, session_of("a", "ab")), Waiter(pool, session_of("b", "ab"))
    assert pool.granted(b, more_room=False)
    assert not pool.granted(b, more_room=False)
    assert (first.replica, second.replica) == (None, b)


def test_a_session_waits_for_its_replicas_agent_and_moves_when_the_replica_leaves():
    part = published(HASH, "ab", agentless="a", num_fallback_replicas=0)
    table = table_of(part)
    waiter = Waiter(table.pools[KEY], session_of("a", "ab"))
    assert waiter.replica is None
    table.apply(published(HASH, "b", num_fallback_replicas=0).changes_since(part))
    assert waiter.replica.id == "b"


@pytest.mark.parametrize(("router", "is_ejected"), [(HASH, False), (IN_TURN, True)])
def test_errors_move_no_session_off_rays_ring(router, is_ejected):
    pool = pool_of(router, "abc")
    a, b, _ = pool.replicas.values()
    for _ in range(30):
        pool.outliers.record(a, True)
        pool.outliers.record(b, False)
        pool.review_outliers()
    assert bool(a.ejected) == is_ejected


def test_a_configured_balance_replaces_rays_ring():
    pool = pool_of(HASH, "ab", num_fallback_replicas=0)
    waiters = [Waiter(pool, "one"), Waiter(pool, "one")]
    pool.set_balance("session")
    assert {waiter.replica.id for waiter in waiters} == {"a", "b"}


@pytest.mark.parametrize("model", ["", "m"])
def test_round_robin_takes_the_turns_that_ray_would(model):
    models = {"a": ("m",), "c": ("m",), "d": ("m",)}
    ranks = rays_ranks(RoundRobinRouter, "abcd", [("", model)] * 12, models)
    pool, ours = pool_of(IN_TURN, "abcd", models=models), []
    for _ in ranks:
        replica = Waiter(pool, model=model).replica
        ours.append(replica.id)
        pool.release(replica)
    theirs = "".join(rank[0] for rank in ranks)
    assert Counter(ours) == Counter(theirs)
    assert "".join(ours) in theirs * 2


@pytest.mark.parametrize(
    ("router", "options"),
    [
        (HASH, {"option_of_a_later_ray": 1}),
        (HASH, {"num_virtual_nodes": 0}),
        (IN_TURN, {"option_of_a_later_ray": 1}),
        (RequestRouterConfig().request_router_class, {"option_of_a_later_ray": 1}),
    ],
)
def test_ray_decides_with_options_that_we_cannot_copy_unless_a_balance_is_set(router, options):
    app = published(router, **options).apps["app"]
    assert "Router" in fallback_reason("app", app, ClusterOptions(), Config())
    assert fallback_reason("app", app, ClusterOptions(), OWN_BALANCE) is None


def test_ray_decides_once_its_ring_has_changed(monkeypatch):
    assert published(HASH).apps["app"].router_difference is None
    monkeypatch.setattr(consistent_hash_router, "CONSISTENT_HASH_SEED", 1)
    assert "another ring" in published(HASH).apps["app"].router_difference


@pytest.mark.parametrize(
    "router",
    [
        f"{__name__}.MyHashRouter",
        "mine.ConsistentHashRouter",
        "ray.serve.experimental.capacity_queue_router.CapacityQueueRouter",
        "ray.serve.llm.request_router.KVAwareRouter",
    ],
)
def test_any_other_router_always_decides(router):
    app = published(router).apps["app"]
    assert router in fallback_reason("app", app, ClusterOptions(), OWN_BALANCE)


@pytest.mark.parametrize(("config", "ray_decides"), [(Config(), True), (OWN_BALANCE, False)])
def test_rays_prefix_router_decides_for_its_models_unless_a_balance_is_set(config, ray_decides):
    part = published(PREFIX)
    table = table_of(part)
    servers = ModelServers(table.apps["app"], config, table, {})
    assert servers.needs_ingress(servers.catalog.models["m"]) == ray_decides
    assert any("PrefixCache" in problem for problem in problems(config, part)) == ray_decides
    assert fallback_reason("app", part.apps["app"], ClusterOptions(), config) is None
