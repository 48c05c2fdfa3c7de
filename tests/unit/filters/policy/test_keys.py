import socket
import threading

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from ray.serve.generated.serve_pb2 import ListApplicationsRequest
from ray.serve.generated.serve_pb2_grpc import RayServeAPIServiceStub

from tests.apps.echo_pb2_grpc import EchoStub
from tests.support.callers import bearer, call, key, secret

NAME = "x-gateway-key-name"
OPEN = {"auth": "none"}


def test_only_a_key_for_the_application_gets_in(door, configure, protocol, via, journal):
    configure([key("ours", apps=["outer"]), key("theirs", apps=["inner"])], via=via)

    def status(headers):
        return call(door, protocol, "outer", headers | journal.headers).status

    assert status({}) == 401
    assert status(bearer("unknown")) == 401
    assert status({"x-api-key": ""}) == 401
    assert status({"x-api-key": key("ours")["sha256"]}) == 401
    assert status({"authorization": f"Basic {secret('ours')}"}) == 401
    assert status({NAME: "ours"}) == 401
    assert status(bearer("theirs")) == 403
    assert journal.entries("outer") == []
    assert status(bearer("ours")) == 200
    assert status({"authorization": f"bearer  {secret('ours')}"}) == 200
    assert status({"x-api-key": secret("ours")}) == 200


def test_a_key_from_a_variable_guards_every_application(door, configure, protocol):
    configure([{"name": "a", "secret_env": "A_KEY"}], {"*": {}, "inner": OPEN})
    assert call(door, protocol, "outer").status == 401
    assert call(door, protocol, "outer", bearer("from-variable")).received(NAME) == ["a"]
    assert call(door, protocol, "inner").status == 200


def test_the_applications_own_credential_is_passed_on(door, configure, protocol):
    configure([key("a")])
    headers = {"x-api-key": secret("a"), "authorization": "Bearer a-users-own"}
    assert call(door, protocol, "outer", headers).received("authorization") == [
        "Bearer a-users-own"
    ]


@pytest.mark.parametrize("expect", ["", "expect: 100-continue\r\n"])
def test_http_is_refused_before_its_body(door, configure, expect):
    configure([key("a")])
    with socket.create_connection((door.host, door.port), 60) as sock:
        sock.sendall(
            f"POST /outer HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n{expect}\r\n".encode()
        )
        response = sock.makefile("rb").read()
    assert response.startswith(b"HTTP/1.1 401")
    assert b"www-authenticate: Bearer" in response


def test_grpc_is_refused_before_its_first_message(door, configure):
    configure([key("a")])
    refused = threading.Event()
    with grpc.insecure_channel(door.grpc) as channel, pytest.raises(grpc.RpcError) as error:
        silence = iter(refused.wait, True)
        EchoStub(channel).ClientStream(silence, 60, [("application", "probe")])
    refused.set()
    assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_listings_show_only_what_the_caller_may_use(door, configure, http):
    configure([key("a", apps=["inner"])], {"outer": OPEN})
    for headers, apps in (
        ({}, {"outer"}),
        (bearer("x"), {"outer"}),
        (bearer("a"), {"outer", "inner"}),
    ):
        assert set(http.get(f"{door.url}/-/routes", headers=headers).json().values()) == apps
        with grpc.insecure_channel(door.grpc) as channel:
            list_them = RayServeAPIServiceStub(channel).ListApplications
            listed = list_them(ListApplicationsRequest(), 60, tuple(headers.items()))
        assert set(listed.application_names) == apps


def test_health_checks_stay_open(door, configure, http):
    configure([key("a")])
    assert http.get(f"{door.url}/-/healthz").status_code == 200
    with grpc.insecure_channel(door.grpc) as channel:
        answer = HealthStub(channel).Check(HealthCheckRequest(), 60)
    assert answer.status == HealthCheckResponse.SERVING
