"""What KubeRay does in an upgrade: it moves a name to a new cluster, then deletes the old one."""

import contextlib
import time

import httpx
import pytest

from tests.apps.probe import probe
from tests.support.cluster import Cluster
from tests.support.gateways import Bridge, Gateway
from tests.support.load import Load
from tests.support.network import AGENT_PORTS, MULTI_NODE, Network
from tests.support.process import eventually

pytestmark = [pytest.mark.slow, pytest.mark.needs("ip", "nft")]


def versions(successes):
    return {success.version for success in successes}


def test_an_upgrade_fails_no_request_and_lets_old_streams_finish(tmp_path):
    with Network() as network, contextlib.ExitStack() as stack:
        old_host, new_host, gateway_host = (network.add_host() for _ in range(3))

        def start_cluster(version, host):
            cluster = stack.enter_context(Cluster(MULTI_NODE, arguments=AGENT_PORTS, **host.place))
            bridge = stack.enter_context(Bridge(cluster, port=8266, **host.place))
            cluster.start_serve("Disabled", ()).deploy(probe=probe(version))
            return cluster, bridge

        old = start_cluster("old", old_host)
        start_cluster("new", new_host)
        network.name("head-svc", old_host)
        gateway = Gateway(tmp_path, "--workers", 2, bridges=["head-svc:8266"], **gateway_host.place)
        stack.enter_context(gateway).wait_until_ready()
        http = stack.enter_context(httpx.Client(base_url=gateway.url, trust_env=False, timeout=60))

        with Load(f"{gateway.url}/probe", f"{gateway.url}/probe?sleep=0.1") as load:
            load.wait_for_more()

            # The new bridge answers, but a firewall still hides its replicas.
            new_host.firewall(f"ip saddr {gateway_host.ip} tcp dport != 8266 reject with tcp reset")
            network.name("head-svc", new_host)
            gateway.wait_for(lambda: "replicas cannot be reached" in gateway.log)
            load.wait_for_more()
            assert versions(load.successes) == {"old"}

            open_until = time.monotonic() + 12
            with http.stream("GET", "/probe/stream?count=120&pause=0.1") as stream:
                new_host.firewall()
                eventually(lambda: versions(load.wait_for_more()) == {"new"})
                assert time.monotonic() < open_until, "the stream did not span the switch"
                assert stream.read() == b"".join(b"data: %d\n\n" % n for n in range(120))

            for part in reversed(old):
                part.stop()
            assert versions(load.wait_for_more(100)) == {"new"}

        print(f"{len(load.successes)} requests.")
        assert load.failures == []
        assert gateway.log.count("in another cluster") == 1
        assert "Traceback" not in gateway.log
