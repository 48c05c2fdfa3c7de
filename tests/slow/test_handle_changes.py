"""Handle calls on the link, while their callee, the option and the gateways change."""

import asyncio
import contextlib
import re
import sys
from collections import Counter

import httpx
import pytest
import ray

from gateway.ray_compat.version import release_of
from tests.apps.composed import composed, tally
from tests.support.cluster import Cluster, free_port
from tests.support.gateways import Bridge, Gateway
from tests.support.load import Load
from tests.support.process import eventually, settled
from tests.support.programs import FIRST_RAY, run, tally_of, wait_until_carried

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(release_of(ray.__version__) < FIRST_RAY, reason="not carried there"),
]
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

ON, OFF = ("--link-handles", "all"), ("--link-handles", "off")
METRICS_PORT = free_port()


@pytest.fixture(scope="module")
def cluster():
    env = {"RAY_metrics_report_interval_ms": "500"}
    arguments = [f"--metrics-export-port={METRICS_PORT}"]
    with Cluster(env, arguments=arguments, fork_workers=True) as cluster:
        cluster.start_serve().deploy(app=composed())
        yield cluster


@pytest.fixture(scope="module")
def url(cluster):
    """Serve's own proxy, which needs no gateway to stay up."""
    return f"{cluster.proxy_url}/app"


@contextlib.contextmanager
def bridge_with(cluster, *options):
    with Bridge(cluster, *options) as bridge:
        try:
            yield bridge.wait_until_listening()
        finally:
            print(bridge.log)  # shown if the test fails


@pytest.fixture
def linked(cluster, url):
    with bridge_with(cluster, *ON) as bridge:
        yield bridge


@pytest.fixture
def one_leaf(cluster):
    """An earlier test may have left the leaf scaling."""
    cluster.deploy(app=composed("3", max_ongoing_requests=2))
    cluster.wait_for_replicas("app", 3)


def replicas(cluster, deployment, state="RUNNING"):
    return [r for r in cluster.replicas("app", state) if r["deployment"] == deployment]


def in_middle(cluster, function):
    return cluster.in_replica(replicas(cluster, "Middle")[0], function)


def middle_tally(cluster):
    return in_middle(cluster, lambda _: tally())


def wait_until_all_carried(cluster, load):
    def all_carried():
        before = middle_tally(cluster)
        load.wait_for_more(30)
        calls = middle_tally(cluster) - before
        assert calls.keys() == {"carried"}, calls
        return True

    eventually(all_carried, 60)


@pytest.mark.ci
def test_no_call_fails_in_a_rolling_update_or_a_scale_down(cluster, url, linked):
    cluster.deploy(app=composed(num_replicas=2, max_ongoing_requests=2))
    with Load(f"{url}?sleep=0.05", clients=8, pause=0) as load:
        wait_until_all_carried(cluster, load)
        eventually(lambda: len(load.count("replica")) == 2)
        cluster.deploy(app=composed("2", num_replicas=2, max_ongoing_requests=2))
        cluster.wait_for_replicas("app", 4)
        wait_until_all_carried(cluster, load)
        assert {success.version for success in load.wait_for_more()} == {"2"}
        cluster.deploy(app=composed("2", num_replicas=1, max_ongoing_requests=2))
        cluster.wait_for_replicas("app", 3)
        wait_until_all_carried(cluster, load)
    assert load.failures == []


def test_a_callee_scales_from_zero_up_and_back_with_nothing_counted_twice(cluster, url, linked):
    scaling = {
        "min_replicas": 0,
        "max_replicas": 2,
        "target_ongoing_requests": 3,
        "metrics_interval_s": 0.2,
        "look_back_period_s": 1,
        "upscale_delay_s": 0,
        "downscale_delay_s": 2,
    }
    wait_until_carried(url)  # A replica counts its calls only once it has an agent.
    cluster.deploy(app=composed("2", autoscaling_config=scaling, max_ongoing_requests=2))
    eventually(lambda: not replicas(cluster, "Leaf", None), 60)
    before = middle_tally(cluster)
    with Load(f"{url}?sleep=0.5", clients=6, pause=0, timeout=120) as load:
        eventually(lambda: len(load.count("replica")) == 2, 120)
        wait_until_all_carried(cluster, load)
        # Four calls run and two wait. Either kind left out, or counted twice, is far from six.
        demands = []
        for _ in range(10):
            load.wait_for_more(3)
            demands.append(cluster.demand("app", "Leaf"))
        assert 4.5 < sorted(demands)[5] < 7, demands
    assert load.failures == []
    assert (middle_tally(cluster) - before)["no_replica"] > 0
    eventually(lambda: not replicas(cluster, "Leaf", None), 60)


def is_on(actor):
    return "_remote" in vars(ray.serve.handle.DeploymentHandle)


@pytest.mark.ci
def test_no_call_fails_when_the_option_changes_or_every_gateway_dies(cluster, url):
    cluster.deploy(app=composed("2", max_ongoing_requests=2))
    with Load(f"{url}?sleep=0.02", clients=8, pause=0) as load:
        for options in (
            ON,
            OFF,
            (*ON, "--encrypt"),
            ("--link-handles", "another"),
        ):
            with bridge_with(cluster, *options):
                if "all" in options:
                    wait_until_all_carried(cluster, load)
                    continue
                everyone = cluster.replicas("app")
                eventually(lambda: not any(cluster.in_replica(r, is_on) for r in everyone), 60)  # noqa: B023
                load.wait_for_more(30)
                before = middle_tally(cluster)
                load.wait_for_more(30)
                assert middle_tally(cluster) == before

        with (
            bridge_with(cluster, *ON) as bridge,
            Gateway(cluster.home, bridges=[bridge]) as gateway,
        ):
            gateway.wait_until_ready()
            wait_until_all_carried(cluster, load)
            for process in (gateway, bridge):
                process.stop()
            wait_until_all_carried(cluster, load)
            # A new replica now gets no agent, so its calls take Serve's router.
            before = middle_tally(cluster)
            cluster.deploy(app=composed("3", max_ongoing_requests=2))
            eventually(lambda: load.count("version")["3"] > 30, 60)
            assert (middle_tally(cluster) - before)["no_agent"] > 0
    assert load.failures == []


def shorten_lease(actor):
    for name, module in list(sys.modules.items()):
        if name.endswith(".agent.install"):
            for agent in module._agents.values():
                agent._lease = 0.1


def test_handles_are_serves_again_when_the_agents_remove_themselves(cluster, url, one_leaf):
    with Load(f"{url}?sleep=0.02", clients=8, pause=0) as load:
        with bridge_with(cluster, *ON):
            wait_until_all_carried(cluster, load)
        for name in ("Leaf", "Middle", "Front"):
            [replica] = replicas(cluster, name)
            cluster.in_replica(replica, shorten_lease)
            eventually(lambda replica=replica: not cluster.in_replica(replica, is_on))
            load.wait_for_more(30)
    assert load.failures == []


def serve_metrics(cluster):
    """Totals for the leaf, by name."""
    token = {"authorization": f"Bearer {cluster.env['RAY_AUTH_TOKEN']}"}
    url = f"http://127.0.0.1:{METRICS_PORT}"
    text = httpx.get(url, headers=token, trust_env=False, timeout=30).raise_for_status().text
    totals = Counter()
    for name, value in re.findall(
        r'^ray_serve_(\w+)\{.*\bdeployment="Leaf".*\} (\S+)$', text, re.M
    ):
        totals[name] += float(value)
    return totals


async def call_many(front):
    before = tally()
    await asyncio.gather(*(front.leaf.echo.remote("", n) for n in range(1000)))
    await asyncio.gather(
        *(front.leaf.fail.remote("", "key") for _ in range(7)), return_exceptions=True
    )
    return tally() - before


def test_serves_metrics_count_carried_calls_once(cluster, url, one_leaf, linked):
    wait_until_carried(url)
    names = [
        "handle_request_counter_total",
        "num_router_requests_total",
        "deployment_request_counter_total",
        "deployment_error_counter_total",
    ]

    def totals():
        now = serve_metrics(cluster)
        return [now[name] for name in names]

    before = settled(totals, 3)
    assert run(url, call_many) == {"carried": 1007}

    def counted():
        now = serve_metrics(cluster)
        assert [now[name] - was for name, was in zip(names, before, strict=True)] == [
            1007,
            1007,
            1000,
            7,
        ]
        assert now["deployment_queued_queries"] == now["num_ongoing_requests_at_replicas"] == 0
        return True

    eventually(counted, 30)


async def kill_the_leaf(front, path):
    try:
        await front.leaf.die.remote(path)
    except ray.exceptions.ActorDiedError:
        return await front.leaf.echo.remote("", "served again")


@pytest.mark.ci
def test_a_call_that_kills_its_replica_raises_and_is_not_replayed(url, linked, tmp_path):
    wait_until_carried(url)
    before = run(url, tally_of)
    assert run(url, kill_the_leaf, str(tmp_path / "journal")) == "served again"
    assert (tmp_path / "journal").read_text() == "ran\n"
    assert (run(url, tally_of) - before)["carried"] >= 1
