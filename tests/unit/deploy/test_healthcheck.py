"""The images' health check reads its variables as the gateway does."""

import runpy
import socket

import pytest

from tests.support.process import ROOT


@pytest.mark.parametrize(
    ("admin", "bridge", "expected"),
    [
        ("tcp://10.0.0.1:80", "tcp://10.0.0.1:80", [9901, 8266]),
        ("udp://10.0.0.1:80", "", [9901, 8266]),
        ("1234", "5678", [1234, 5678]),
    ],
)
def test_a_services_url_is_not_a_port(admin, bridge, expected, monkeypatch):
    dialled = []

    # Nothing is dialled in truth: the default ports may be someone else's on this machine.
    def refuse(address, *_):
        dialled.append(address)
        raise ConnectionRefusedError

    monkeypatch.setattr(socket, "create_connection", refuse)
    monkeypatch.setenv("GATEWAY_ADMIN_PORT", admin)
    monkeypatch.setenv("GATEWAY_PORT", bridge)
    with pytest.raises(SystemExit, match="Neither a gateway nor a bridge answers"):
        runpy.run_path(ROOT / "deploy/docker/healthcheck.py")
    assert dialled == [("127.0.0.1", port) for port in expected]
