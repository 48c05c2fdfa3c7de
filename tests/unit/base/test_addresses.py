import itertools
import socket

from gateway.base import addresses


def test_free_ports_differ_and_are_above_those_that_linux_gives_out():
    ports = [addresses.free_port() for _ in range(200)]
    assert len(set(ports)) == 200
    assert min(ports) > 60999


def test_a_port_in_use_is_passed_over(monkeypatch):
    taken, free = addresses.free_port(), addresses.free_port()
    monkeypatch.setattr(addresses, "_spare_ports", itertools.cycle([taken, free]))
    with socket.create_server(("127.0.0.1", taken)):
        assert addresses.free_port() == free
