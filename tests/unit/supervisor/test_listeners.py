import contextlib
import socket

import pytest

from gateway.config.settings import Settings
from gateway.control.messages import ServeAddresses
from gateway.supervisor.main import Listeners
from tests.support.cluster import free_port


@pytest.fixture
def listeners():
    with contextlib.closing(Listeners(Settings(port=free_port(), grpc_port=free_port()))) as made:
        yield made


def bound(listeners):
    return [sock.getsockname() for sock in listeners.http] + listeners.grpc


@pytest.mark.parametrize(
    ("host", "hosts"),
    [
        ("localhost", ["127.0.0.1"]),
        ("0.0.0.0", ["0.0.0.0"]),
        ("127.0.0.2", ["127.0.0.1", "127.0.0.2"]),
    ],
)
def test_a_files_address_on_the_gateways_own_port(listeners, host, hosts):
    ports = [port for _, port in bound(listeners)]
    listeners.add(ServeAddresses(*((host, port) for port in ports)))
    assert bound(listeners) == [(host, port) for port in ports for host in hosts]


def test_the_banner_shows_a_grpc_port_that_a_file_opened_to_others(listeners):
    port = listeners.grpc[0][1]
    listeners.add(ServeAddresses(grpc=("0.0.0.0", port)))
    assert (listeners.is_local, listeners.describe_grpc()) == (True, f"0.0.0.0:{port}")


def test_an_address_in_use_leaves_the_gateways_own(listeners, caplog):
    before = bound(listeners)
    with socket.create_server(("127.0.0.2", before[0][1])):
        listeners.add(ServeAddresses(http=("0.0.0.0", before[0][1])))
    assert bound(listeners) == before
    assert "is in use" in caplog.text
