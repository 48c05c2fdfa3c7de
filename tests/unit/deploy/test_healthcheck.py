"""The images' health check reads its variables as the gateway does, and waits for a bridge."""

import runpy
import socket
import threading

import pytest

from tests.support.cluster import free_port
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


def test_a_bridge_is_healthy_only_once_it_greets(monkeypatch):
    def check():
        with pytest.raises(SystemExit) as ending:
            runpy.run_path(ROOT / "deploy/docker/healthcheck.py")
        return ending.value.code

    def answer(greeting):
        with listener.accept()[0] as connection:
            connection.sendall(greeting)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("GATEWAY_ADMIN_PORT", str(free_port()))
        monkeypatch.setenv("GATEWAY_PORT", str(listener.getsockname()[1]))
        for greeting, fails in ((b"", True), (b"hello", False)):
            threading.Thread(target=answer, args=[greeting]).start()
            assert check() == fails
