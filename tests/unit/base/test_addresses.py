import itertools
import socket

from gateway.base import addresses


def test_free_ports_differ_and_are_above_those_that_linux_gives_out():
    ports = list(itertools.islice(addresses.free_ports(), 200))
    assert len(set(ports)) == 200
    assert min(ports) > 60999


def test_a_port_in_use_is_passed_over(monkeypatch):
    taken, free = itertools.islice(addresses.free_ports(), 2)
    monkeypatch.setattr(addresses, "_SPARE_PORTS", [taken, free])
    with socket.create_server(("127.0.0.1", taken)):
        assert {next(addresses.free_ports()) for _ in range(30)} == {free}
