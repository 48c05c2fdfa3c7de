"""Which model and which replica a request goes to."""

from collections import Counter, deque
from unittest.mock import Mock

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.config.schema import Config
from gateway.control.records import AppRecord, DeploymentRecord, DiscoveredModel, LlmApp, Snapshot
from gateway.llm.body import Body, affinity, estimate_tokens
from gateway.llm.catalog import Chooser, ModelCatalog, problems
from gateway.llm.request import MAX_BODY
from gateway.routing.balancers import PrefixAffinity, pick_by_prefix
from gateway.routing.replica import Endpoint, Replica
from gateway.routing.ring import Ring
from tests.unit.agent.replica import on_a_loop
from tests.unit.llm.steps import finish
from tests.unit.rig import Plane

FIELDS = st.sampled_from(["messages", "prompt", "input", "tools", "role", "content"])
JSON = st.recursive(
    st.none() | st.integers(0, 9) | st.sampled_from(["system", "user", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELDS, inner, max_size=3),
)


def keys(system, *turns):
    messages = [{"role": "system", "content": system}]
    messages += [{"role": "user", "content": turn} for turn in turns]
    return affinity({"messages": messages}, len(orjson.dumps(messages)))


def estimate(fields):
    return finish(estimate_tokens(Body(orjson.dumps(fields), fields)))


def test_a_long_system_prompt_is_the_key_until_the_conversation_outgrows_it():
    system = "rules " * 200
    assert keys(system, "a")[0] == keys(system, "b")[0] != keys(system + ".", "a")[0]
    assert keys(system, "a", "x" * 2000)[0] == keys(system, "a")[1] != keys(system, "b")[1]


def test_a_short_system_prompt_does_not_gather_conversations():
    assert keys("Be kind.", "a") == keys("Be kind.", "a", "more") != keys("Be kind.", "b")


def test_plain_prompts_that_start_alike_share_a_key():
    first, second = (affinity({"prompt": "x" * 300 + end}, 320) for end in "ab")
    assert first[0] == second[0] and first[1] != second[1]


@given(st.dictionaries(FIELDS, JSON))
def test_any_body_has_keys_and_an_estimate(body):
    assert len(affinity(body, 10)) in (0, 2)
    assert estimate(body) >= 0


def test_the_estimate_counts_text_and_token_ids_but_not_images():
    parts = [{"type": "text", "text": "x" * 40}, {"image_url": {"url": "x" * 9999}}]
    assert estimate({"messages": [{"role": "user", "content": parts}]}) == 10
    assert estimate({"prompt": [[1, 2, 3], [4]]}) == 4


def replicas(count=8):
    return [Replica(f"r{n}", Endpoint("", 0, capacity=1000)) for n in range(count)]


def test_one_popular_prefix_spreads_within_the_bound():
    ring = Ring(replicas())
    for number in range(800):
        pick_by_prefix(ring, (b"shared", b"%d" % number)).inflight += 1
    assert max(replica.inflight for replica in ring.replicas) <= 116


def test_workers_that_hear_late_of_each_other_do_not_overfill_a_popular_prefixs_home():
    workers = [PrefixAffinity(Ring(replicas())) for _ in range(4)]
    running, served = deque(), Counter()
    for number in range(4000):
        if number % 48 == 0:
            loads = Counter(replica.id for replica in running)
            for replica in (r for worker in workers for r in worker._ring.replicas):
                replica.others = loads[replica.id] - replica.inflight
        running.append(replica := workers[number % 4].pick((b"shared", b"%d" % number)))
        replica.inflight += 1
        served[replica.id] += 1
        if len(running) > 96:
            running.popleft().inflight -= 1
    assert max(served.values()) <= 1.25 * 4000 / 8


def test_a_popular_prefix_keeps_its_home_on_a_quiet_deployment():
    balancer = PrefixAffinity(Ring(replicas()))
    assert len({balancer.pick((b"shared", b"%d" % number)) for number in range(500)}) == 1


def test_workers_agree_and_a_new_replica_moves_only_its_share():
    def homes(members):
        ring = Ring(members)
        return [pick_by_prefix(ring, (b"%d" % number,)).id for number in range(2000)]

    before = homes(replicas())
    assert before == homes(replicas()[::-1])
    moved = Counter(new for old, new in zip(before, homes(replicas(9)), strict=True) if old != new)
    assert moved.keys() == {"r8"} and moved["r8"] < 300


def test_a_replica_with_room_is_found_whenever_there_is_one():
    ring = Ring(replicas(3))
    ring.replicas[0].limit = ring.replicas[1].limit = 0
    ring.replicas[2].inflight = 999
    assert pick_by_prefix(ring, (b"a", b"b")) is ring.replicas[2]
    ring.replicas[2].inflight = 1000
    assert pick_by_prefix(ring, (b"a", b"b")) is None
    assert pick_by_prefix(Ring([]), (b"a", b"b")) is None


def configured(*ids, **fields):
    return Config(models=[{"id": id, "app": "app", "server": "Server"} for id in ids], **fields)


def test_an_id_may_hold_a_colon():
    catalog = ModelCatalog("app", AppRecord("/", "Server"), configured("llama", "llama:8b"))
    found = [catalog.find(name).id for name in ("llama:8b", "llama:8b:poet", "llama:a:b")]
    assert found == ["llama:8b", "llama:8b", "llama"]


def test_a_configured_id_that_is_also_discovered_is_reported():
    llm = LlmApp((DiscoveredModel("m", "Server", has_adapters=False),), customised=False)
    table = Snapshot(
        apps={"app": AppRecord("/", "Server", llm=llm)},
        deployments={("app", "Server"): DeploymentRecord()},
    )
    catalog = ModelCatalog("app", table.apps["app"], configured("m"))
    chooser = Chooser(catalog, {}, Mock(caller=None))
    assert chooser.choose("m").http_status == 500
    (problem,) = problems(configured("m"), table)
    assert problem.startswith("Two models of app have the id m")
    assert not problems(configured("other"), table)


def cold_model(**limits):
    """A model with no replica, so that requests wait."""
    return Plane({"models": [{"id": "m", "app": "app", "server": "Model"}], "limits": limits})


def post(plane, body, end_stream=True):
    client = plane.open("/app/v1/completions", "POST")
    client.stream.start()
    client.stream.on_request_body(body, end_stream)
    return client


@on_a_loop
async def test_no_first_item_in_time_is_a_408(monkeypatch):
    monkeypatch.setattr("gateway.llm.catalog.FIRST_ITEM_SECONDS", 0.01)
    plane = cold_model()
    client = post(plane, b"{}")
    assert plane.pool.queue.size == 1
    await client.ended.wait()
    assert client.status == 408
    assert (plane.pool.queue.size, plane.buffers.queued_bytes) == (0, 0)


@pytest.mark.parametrize(("size", "code"), [(600, 503), (MAX_BODY + 1, 413)])
@on_a_loop
async def test_bodies_that_are_being_read_are_bounded(size, code):
    plane = cold_model(max_queued_bytes=1000)
    first = post(plane, bytes(600), end_stream=False)
    assert post(plane, bytes(size), end_stream=False).status == code
    first.stream.on_client_gone()
    assert plane.buffers.queued_bytes == 0
