"""Replicas are updated, killed and cut off while requests keep coming."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.apps.fragile import fragile, gaps_between_knocks, let_in, shut_out
from tests.support.load import Load
from tests.support.process import eventually
from tests.support.watch import metric

QUEUED = "ray_serve_deployment_queued_queries"


@pytest.fixture(scope="module")
def url(deploy, gateway):
    deploy(pair=fragile("1", num_replicas=2))
    return f"{gateway.url}/pair"


@pytest.fixture
def replicas(cluster, url, http):
    """Both, once both get traffic."""
    cluster.wait_for_replicas("pair", 2)
    found = cluster.replicas("pair")
    unseen = {replica["replica_id"] for replica in found}
    eventually(lambda: unseen.discard(http.get(url).json()["replica"]) or not unseen)
    return found


@pytest.mark.smoke
def test_a_rolling_update_loses_nothing(cluster, url, replicas):
    with Load(f"{url}?sleep=0.1", clients=8) as load:
        load.wait_for_more()
        cluster.deploy(pair=fragile("2", num_replicas=2))
        eventually(lambda: {success.version for success in load.wait_for_more()} == {"2"})
    assert load.failures == []
    assert load.count("version").keys() == {"1", "2"}


def test_a_handler_that_raises_an_actors_death_stays_in_rotation(gateway, url, replicas, http):
    for _ in range(2):
        assert http.post(f"{url}/bereaved").status_code == 500
    with Load(url) as load:
        load.wait_for_more(60)
    assert load.failures == []
    assert len(load.count("replica")) == 2
    assert not any(replica["replica_id"] in gateway.log for replica in replicas)


def test_a_briefly_empty_replica_list_fails_no_request(cluster, gateway, url, replicas):
    def publish(controller, empty):
        from ray.serve._private.common import DeploymentID, DeploymentTargetInfo
        from ray.serve._private.long_poll import LongPollNamespace

        id = DeploymentID("Fragile", "pair")
        real = controller.deployment_state_manager.get_running_replica_infos()[id]
        targets = DeploymentTargetInfo(True, [] if empty else real)
        controller.long_poll_host.notify_changed(
            {(LongPollNamespace.DEPLOYMENT_TARGETS, id): targets}
        )

    with Load(url) as load:
        cluster.in_controller(publish, True)
        try:
            eventually(lambda: metric(gateway, QUEUED, application="pair"))
        finally:
            cluster.in_controller(publish, False)
        load.wait_for_more()
    assert load.failures == []


def test_a_replica_that_cannot_be_reached_is_ejected_for_a_growing_time(
    cluster, start_gateway, replicas
):
    def gaps(replica):
        return cluster.in_replica(replica, gaps_between_knocks)

    first, last = replicas
    cluster.in_replica(first, shut_out)
    try:
        with Load(f"{start_gateway().url}/pair") as load:
            eventually(lambda: len(gaps(first)) >= 3, interval=0.5)
            assert load.count("replica").keys() == {last["replica_id"]}
            assert all(gap >= 0.5 * 2**number for number, gap in enumerate(gaps(first)))
            cluster.in_replica(first, let_in)
            eventually(lambda: first["replica_id"] in load.count("replica"))
    finally:
        cluster.in_replica(first, let_in)
    assert load.failures == []


def test_the_last_replica_is_never_given_up(cluster, start_gateway, http):
    (only,) = cluster.replicas("probe")
    gateway = start_gateway()
    with ThreadPoolExecutor() as pool:
        cluster.in_replica(only, shut_out)
        try:
            request = pool.submit(http.post, f"{gateway.url}/probe")
            # Growing ejections would need minutes for so many.
            eventually(lambda: len(cluster.in_replica(only, gaps_between_knocks)) > 15, 30, 0.25)
        finally:
            cluster.in_replica(only, let_in)
        assert request.result().status_code == 200


def test_a_killed_replica_costs_only_what_it_had_started(cluster, start_gateway, replicas, http):
    def started(replica, tag):
        def count(actor):
            return actor._replica_impl._user_callable_wrapper.user_callable.counts[f"{tag} started"]

        return cluster.in_replica(replica, count)

    doomed, survivor = replicas
    gateway = start_gateway(config={"apps": {"pair": {"balance": "round-robin"}}})
    url = f"{gateway.url}/pair"
    with ThreadPoolExecutor(24) as pool, contextlib.ExitStack() as stack:
        stack.callback(http.get, f"{url}/open?name=kill")
        streams = {
            tag: stack.enter_context(http.stream("GET", f"{url}/stream?pause=600&tag={tag}"))
            for tag in ("first", "second")
        }
        (broken,) = [stream for tag, stream in streams.items() if started(doomed, tag)]
        posts = [pool.submit(http.post, f"{url}?gate=kill&tag=post") for _ in range(4)]
        eventually(lambda: started(doomed, "post") == started(survivor, "post") == 2)
        gets = [pool.submit(http.get, f"{url}?gate=kill&tag=get") for _ in range(20)]
        eventually(lambda: started(doomed, "get") == started(survivor, "get") == 10)

        os.kill(doomed["pid"], signal.SIGKILL)
        eventually(lambda: sum(post.done() for post in posts) == 2)
        with Load(url) as load:
            load.wait_for_more()
        assert load.failures == []
        assert started(survivor, "post") == 2
        # Of the ten, only as many go again as the budget allows: a fifth of 26, rounded up at most.
        replayed = started(survivor, "get") - 10
        assert 3 <= replayed <= 6

        # A replacement may have started, and would take its turn.
        eventually(lambda: http.get(f"{url}/open?name=kill") and all(get.done() for get in gets))
        assert sorted(post.result().status_code for post in posts) == [200, 200, 500, 500]
        assert sum(get.result().status_code == 200 for get in gets) == 10 + replayed
        with pytest.raises(httpx.TransportError):
            broken.read()
