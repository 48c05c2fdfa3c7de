"""Clusters that have TLS of their own, where the gateway must not be the weak spot."""

import asyncio
import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.apps.witness import witness
from tests.support.authority import Authority
from tests.support.callers import PROTOCOLS, Caller, call
from tests.support.cluster import Cluster
from tests.support.gateways import Bridge, Gateway, status_of
from tests.support.peers import replicas_of, to_agent, to_bridge
from tests.support.process import eventually

pytestmark = pytest.mark.slow


def test_a_cluster_with_ray_use_tls_never_gets_a_plaintext_link(tmp_path):
    authority = Authority(tmp_path)
    cert, key = authority.issue("ray")
    env = {
        "RAY_USE_TLS": "1",
        "RAY_TLS_SERVER_CERT": cert,
        "RAY_TLS_SERVER_KEY": key,
        "RAY_TLS_CA_CERT": str(authority.ca),
    }

    async def encrypted(bridge):
        peers = [await to_bridge(bridge), await to_agent((await replicas_of(bridge))["outer"])]
        for peer in peers:
            peer.channel.abort()
        return [peer.encrypted for peer in peers]

    with Cluster(env) as cluster:
        cluster.start_serve("Disabled").deploy(outer=witness("outer"))
        # Neither is asked to encrypt.
        with Bridge(cluster) as bridge, Gateway(tmp_path, bridges=[bridge]) as gateway:
            gateway.wait_until_ready()
            assert [call(gateway, protocol, "outer").status for protocol in PROTOCOLS] == [200] * 3
            assert asyncio.run(encrypted(bridge)) == [True, True]
            ports = listening_ports(cluster)
        # A plaintext link would need a second agent, on a port of its own.
        with Gateway(tmp_path, cluster=cluster) as sidecar:
            assert call(sidecar.wait_until_ready(), "http", "outer").status == 200
            assert listening_ports(cluster) == ports


def listening_ports(cluster):
    (replica,) = cluster.replicas("outer")
    sockets = psutil.Process(replica["pid"]).net_connections()
    return {sock.laddr.port for sock in sockets if sock.status == psutil.CONN_LISTEN}


@pytest.fixture(scope="module")
def https(tmp_path_factory):
    """A bridge to a cluster whose proxy serves HTTPS, and the files that it does that with."""
    folder = tmp_path_factory.mktemp("https")
    authority = Authority(folder)
    cert, key = authority.issue("serve")
    with Cluster(fork_workers=True) as cluster:
        cluster.start_serve(ssl_certfile=cert, ssl_keyfile=key).deploy(outer=witness("outer"))
        with Bridge(cluster) as bridge:
            yield SimpleNamespace(bridge=bridge, authority=authority, folder=folder, key=Path(key))


def scheme_seen(gateway, protocol, authority):
    """None if TLS fails."""
    try:
        with Caller(gateway, protocol, authority) as caller:
            return caller.call("outer").seen["scheme"]
    except OSError:
        return None


@pytest.mark.parametrize("via", ["link", "proxy"])
def test_serves_certificate_is_used_and_renewed(https, via):
    config = {"apps": {"outer": {"via": via}}}
    with Gateway(https.folder, bridges=[https.bridge], config=config) as gateway:
        gateway.wait_until_ready()
        assert eventually(lambda: scheme_seen(gateway, "http", https.authority)) == "https"
        assert scheme_seen(gateway, "websocket", https.authority) == "wss"
        assert status_of(f"{gateway.url}/outer/page") is None
        assert call(gateway, "grpc", "outer").status == 200, "Serve's gRPC port has no TLS"

        https.authority = Authority(https.folder, f"after-{via}")
        https.authority.issue("serve")
        eventually(lambda: scheme_seen(gateway, "http", https.authority))


def test_without_serves_files_plaintext_is_refused_until_asked_for(https):
    hidden = https.key.with_suffix(".elsewhere")
    os.rename(https.key, hidden)
    try:
        with Gateway(https.folder, bridges=[https.bridge], config={}) as gateway:
            gateway.wait_for(lambda: "Serve is set up for HTTPS" in gateway.log)
            assert call(gateway, "http", "outer").status == 503
            gateway.write_config({"tls": False})
            gateway.wait_for_route("/outer/page")
    finally:
        os.rename(hidden, https.key)
