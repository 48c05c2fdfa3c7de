"""What a load balancer in front of several gateways relies on."""

import grpc
import pytest

from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub


@pytest.mark.parametrize(("age", "reconnects"), [("1s", True), ("5m", False)])
def test_grpc_clients_reconnect_at_the_maximum_age_and_lose_no_call(start_gateway, age, reconnects):
    gateway = start_gateway(config={"limits": {"grpc_connection_age": age}})
    (worker,) = gateway.workers()
    options = {"metadata": [("application", "probe")], "timeout": 60}
    clients = set()

    with grpc.insecure_channel(gateway.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        echo = EchoStub(channel)
        outlasts_the_age = echo.Unary.future(Note(text="sleep", count=2500), **options)
        while not outlasts_the_age.done():
            assert echo.Unary(Note(text="sleep", count=50), **options).count == 50
            connections = worker.net_connections()
            clients |= {c.raddr for c in connections if c.laddr.port == gateway.grpc_port}
        assert outlasts_the_age.result().count == 2500

    assert (len(clients - {()}) > 1) == reconnects
