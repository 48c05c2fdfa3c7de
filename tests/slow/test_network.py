"""A Ray cluster of two nodes in two zones, and gateways, each on a host of its own."""

import contextlib
import signal
import time

import pytest

from tests.apps.probe import probe
from tests.support.cluster import Cluster
from tests.support.gateways import Bridge, Gateway, status_of
from tests.support.load import Load
from tests.support.network import AGENT_PORTS, MULTI_NODE, Network
from tests.support.process import eventually

pytestmark = [pytest.mark.slow, pytest.mark.needs("ip", "nft")]

LINK_PORTS = "20000-20009"
SLOTS = 4


@pytest.fixture(scope="module")
def network():
    with Network() as network:
        yield network


@pytest.fixture(scope="module")
def nodes(network):
    return {"east": network.add_host(), "west": network.add_host()}


@pytest.fixture(scope="module")
def cluster(nodes):
    def zone(name):
        return [f"--labels=ray.io/availability-zone={name}", *AGENT_PORTS]

    # Ray must not notice the partition, so that only the gateway's own detection is tested.
    patient = MULTI_NODE | {"RAY_health_check_failure_threshold": "1000"}
    with Cluster(patient, arguments=zone("east"), **nodes["east"].place) as cluster:
        cluster.add_node(arguments=zone("west"), **nodes["west"].place)
        one_each = {"num_replicas": 2, "max_replicas_per_node": 1, "health_check_timeout_s": 600}
        cluster.start_serve("Disabled", ()).deploy(
            probe=probe(max_ongoing_requests=SLOTS, **one_each),
            scaling=probe(
                max_ongoing_requests=1,
                autoscaling_config={
                    "min_replicas": 1,
                    "max_replicas": 4,
                    "target_ongoing_requests": 10,
                    "upscale_delay_s": 0,
                    "look_back_period_s": 2,
                    "metrics_interval_s": 0.5,
                },
            ),
        )
        yield cluster


@pytest.fixture(scope="module")
def replica_in(cluster, nodes):
    by_ip = {replica["node_ip"]: replica["replica_id"] for replica in cluster.replicas("probe")}
    return {zone: by_ip[node.ip] for zone, node in nodes.items()}


@pytest.fixture(scope="module")
def bridge(cluster, nodes):
    with Bridge(cluster, "--link-ports", LINK_PORTS, **nodes["east"].place) as bridge:
        yield bridge


@pytest.fixture
def start_gateway(network, cluster, nodes, bridge):
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            place = network.add_host().place
            gateway = Gateway(cluster.home, *arguments, bridges=[bridge], **place)
            return stack.enter_context(gateway).wait_until_ready()

        for node in nodes.values():
            stack.callback(node.firewall)
        yield start


def replicas_of(successes):
    return {success.replica for success in successes}


def assert_prefers(gateway, near, far):
    with Load(f"{gateway.url}/probe", clients=1, pause=0) as load:
        assert replicas_of(load.wait_for_more(50)) == {near}
    with Load(f"{gateway.url}/probe?sleep=0.2", clients=2 * SLOTS) as overflow:
        eventually(lambda: far in overflow.count("replica"))
    assert load.failures == overflow.failures == []


@pytest.mark.parametrize(("near", "far"), [("east", "west"), ("west", "east")])
def test_a_gateway_prefers_its_zone_until_that_is_full(start_gateway, replica_in, near, far):
    assert_prefers(start_gateway("--zone", near), replica_in[near], replica_in[far])


def test_a_sidecar_prefers_its_node_even_to_its_zone(cluster, nodes, replica_in):
    place = nodes["east"].place
    with Gateway(cluster.home, "--zone", "west", cluster=cluster, **place) as sidecar:
        assert_prefers(sidecar.wait_until_ready(), replica_in["east"], replica_in["west"])


def test_a_firewall_needs_to_open_only_the_link_ports_and_the_bridges(
    start_gateway, nodes, bridge, replica_in
):
    ray = ", ".join(node.ip for node in nodes.values())
    for node in nodes.values():
        node.firewall(
            f"ip saddr {{ 127.0.0.1, {ray} }} accept",
            f"tcp dport {{ {LINK_PORTS}, {bridge.port} }} accept",
            "meta l4proto tcp drop",
        )
    with Load(f"{start_gateway().url}/probe") as load:
        eventually(lambda: set(load.count("replica")) == set(replica_in.values()))
    assert load.failures == []


# The cut is one-way, so answers that are under way go on arriving, with their old ACKs.
@pytest.mark.ci
@pytest.mark.parametrize("target", ["/probe", "/probe?sleep=0.2"])
def test_a_partitioned_node_leaves_the_rotation_and_returns(
    start_gateway, nodes, replica_in, target
):
    gateway = start_gateway()
    west = replica_in["west"]
    clients = 2 * SLOTS
    with Load(gateway.url + target, clients=clients) as load:
        eventually(lambda: west in load.count("replica"))
        nodes["west"].firewall('iif "eth0" drop')
        cut_at = time.monotonic()
        eventually(lambda: load.failures and time.monotonic() > cut_at + 6)
        assert replicas_of(load.wait_for_more(100)) == {replica_in["east"]}

        nodes["west"].firewall()
        eventually(lambda: west in replicas_of(load.wait_for_more()), timeout=30)

    # Only POSTs that were on their way there fail, since they may have started.
    assert len(load.failures) <= SLOTS
    assert {failure.status for failure in load.failures} == {500}
    out_after = max(failure.at for failure in load.failures) - cut_at
    print(f"Out of rotation after {out_after:.1f} s.")
    assert out_after < 5


def test_gateways_come_and_go_under_load_and_their_load_is_summed(cluster, start_gateway):
    def target():
        return sum(len(cluster.replicas("scaling", state)) for state in ("RUNNING", "STARTING"))

    def hold(gateway):
        """Nine requests at a time, nearly all queued in the gateway. Ten need one replica."""
        return Load(f"{gateway.url}/scaling?sleep=0.2", clients=9, pause=0)

    gateways = [start_gateway("--drain-delay", 3) for _ in range(2)]
    with Load(*(f"{gateway.url}/probe" for gateway in gateways)) as load:
        load.wait_for_more()
        gateways.append(start_gateway())
        load.urls = [f"{gateway.url}/probe" for gateway in gateways]
        eventually(lambda: len(load.count("url")) == 3)

        assert target() == 1
        with contextlib.ExitStack() as stack:
            held = [stack.enter_context(hold(gateway)) for gateway in gateways]
            eventually(lambda: len(cluster.replicas("scaling")) == 3, timeout=120)
            assert target() == 3

        # As a load balancer would: it sends traffic until it sees readiness fail.
        leaving = gateways.pop(0)
        leaving.send_signal(signal.SIGTERM)
        eventually(lambda: status_of(f"{leaving.admin_url}/ready") == 503)
        load.wait_for_more(5)
        load.urls = [f"{gateway.url}/probe" for gateway in gateways]
        assert leaving.wait() == 0
        load.wait_for_more()
    print(f"{len(load.successes)} requests.")
    assert [failure for each in (load, *held) for failure in each.failures] == []
