"""A rolling upgrade across a change of the protocol version."""

import socket
import struct

import httpx

from gateway.wire import handshake
from tests.support.gateways import Gateway, status_of
from tests.support.load import Load
from tests.support.process import eventually
from tests.unit.stand_in import App, StandInCluster
from tests.unit.worker.process.conftest import ProbeWithoutServe

OURS = handshake.VERSION
APPS = [App("probe", "/probe", ProbeWithoutServe(version="").asgi)]


def test_a_refused_gateway_waits_for_a_matching_bridge(tmp_path, monkeypatch):
    monkeypatch.setattr(handshake, "VERSION", OURS - 1)
    with StandInCluster(APPS) as cluster, Gateway(tmp_path, bridges=[cluster]) as gateway:
        both = f"speaks protocol version {OURS - 1}, and this end version {OURS}"
        gateway.wait_for(lambda: both in gateway.log)
        eventually(lambda: both in httpx.get(f"{gateway.admin_url}/status").text)
        assert status_of(f"{gateway.admin_url}/live") == 200
        assert status_of(f"{gateway.admin_url}/ready") == 503

        monkeypatch.undo()
        gateway.wait_until_ready()
        assert status_of(f"{gateway.url}/probe") == 200
        assert both not in httpx.get(f"{gateway.admin_url}/status").text


def test_a_gateway_keeps_serving_when_its_bridge_is_upgraded_first(tmp_path, monkeypatch):
    with StandInCluster(APPS) as cluster, Gateway(tmp_path, bridges=[cluster]) as gateway:
        gateway.wait_until_ready()
        with Load(f"{gateway.url}/probe") as load:
            load.wait_for_more()
            monkeypatch.setattr(handshake, "VERSION", OURS + 1)
            cluster.drop_gateways()
            gateway.wait_for(lambda: f"speaks protocol version {OURS + 1}" in gateway.log)
            load.wait_for_more()
        assert load.failures == []
        assert status_of(f"{gateway.admin_url}/ready") == 200


def test_a_bridge_names_both_versions_once_and_sends_nothing(caplog):
    with StandInCluster([]) as cluster:
        for _ in range(3):
            with socket.create_connection(cluster.address.split(":"), timeout=10) as sock:
                sock.recv(22, socket.MSG_WAITALL)
                sock.sendall(struct.pack(">B80x", OURS - 1))
                assert sock.recv(1) == b""
    assert caplog.text.count(f"protocol version {OURS - 1}, and this end version {OURS}") == 1
