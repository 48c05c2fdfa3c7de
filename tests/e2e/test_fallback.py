"""What cannot take the link goes through Serve's proxy."""

import inspect
import os
from socket import SHUT_RDWR

import grpc
import pytest
from ray import serve
from ray.serve import config as serve_config

from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.apps.probe import deployment, probe
from tests.apps.routers import WithMovedInternals
from tests.e2e.test_grpc import PROBE
from tests.e2e.test_websocket import conversation, open_socket
from tests.support.grpc_client import outcome
from tests.support.process import eventually, settled
from tests.support.raw import Connection
from tests.support.watch import application

pytestmark = pytest.mark.usefixtures("api")


def router(path):
    """The deployment's option for it, on a release that has one."""
    option = {"request_router_class": path}
    if hasattr(serve_config, "RequestRouterConfig"):
        return {"request_router_config": serve_config.RequestRouterConfig(**option)}
    return option if option.keys() <= inspect.signature(serve.deployment).parameters.keys() else {}


@pytest.fixture(scope="module")
def unusual_apps(deploy):
    deploy(
        custom=probe(num_replicas=2, **router("tests.apps.routers:FirstByNameRouter")),
        moved=lambda: deployment(WithMovedInternals, graceful_shutdown_timeout_s=1).bind(""),
    )


@pytest.fixture(scope="module")
def via_proxy(start_module_gateway):
    return start_module_gateway(config={"apps": {"*": {"via": "proxy"}}})


def came_through_the_proxy(answer):
    return "x-forwarded-for" in dict(answer.json()["headers"])


def reason(gateway, app):
    return application(gateway, app)["fallback_reason"]


@pytest.mark.usefixtures("unusual_apps")
def test_a_custom_router_still_decides(cluster, gateway, http):
    first = min(replica["replica_id"] for replica in cluster.replicas("custom"))
    eventually(lambda: http.get(f"{gateway.url}/custom").json()["replica"] == first)
    assert {http.get(f"{gateway.url}/custom").json()["replica"] for _ in range(20)} == {first}
    assert "FirstByNameRouter" in reason(gateway, "custom")


@pytest.mark.usefixtures("unusual_apps")
def test_a_replica_whose_agent_fails_its_check_is_still_served(gateway, http):
    eventually(lambda: "perform_graceful_shutdown" in (reason(gateway, "moved") or ""))
    assert came_through_the_proxy(http.get(f"{gateway.url}/moved"))
    with grpc.insecure_channel(gateway.grpc) as channel:
        note = EchoStub(channel).Unary(Note(text="a"), metadata=[("application", "moved")])
    assert note.text == "a"
    assert not came_through_the_proxy(http.get(f"{gateway.url}/probe"))


def test_http(via_proxy, gateway, http):
    target = "/probe/a%2Fb?x=%20y"
    answer = http.put(via_proxy.url + target, headers={"x-request-id": "mine"})
    assert came_through_the_proxy(answer)
    assert answer.headers.get_list("x-request-id") == ["mine"]
    direct = http.put(gateway.url + target).json()
    for field in ("method", "path", "raw_path", "root_path", "query", "scheme"):
        assert answer.json()[field] == direct[field]
    body = os.urandom(5_000_000)
    assert hash(http.post(f"{via_proxy.url}/probe/echo", content=body).content) == hash(body)
    assert len(http.get(f"{via_proxy.url}/api/cookies").headers.get_list("set-cookie")) == 2
    assert http.head(f"{via_proxy.url}/probe/respond?body=x").status_code == 200
    assert http.get(f"{via_proxy.url}/probe/fail").status_code == 500


def test_streams_flow_and_a_disconnect_cancels(via_proxy, counts, tag):
    with Connection(via_proxy.port).get("/probe/stream?pause=600") as client:
        assert client.begin().read1() == b"data: 0\n\n"
    with Connection(via_proxy.port).get(f"/probe?sleep=600&tag={tag}"):
        settled(lambda: counts()[f"{tag} started"])
    eventually(lambda: counts()[f"{tag} cancelled"])


def test_a_failure_after_a_response_harms_no_other_request(via_proxy, gateway, http, counts, tag):
    assert http.post(f"{via_proxy.url}/probe/fail_later?name={tag}").text == "done"
    with Connection(via_proxy.port).get(f"/probe?gate=next-{tag}&tag={tag}") as client:
        eventually(lambda: counts()[f"{tag} started"])
        http.get(f"{gateway.url}/probe/open?name={tag}")
        settled(lambda: counts()[f"{tag} failed"])
        http.get(f"{gateway.url}/probe/open?name=next-{tag}")
        assert client.begin().status == 200


@pytest.mark.parametrize(("method", "size"), [("GET", 0), ("HEAD", 0), ("POST", 2_000_000)])
def test_a_whole_response_does_not_cancel_its_handler(via_proxy, http, counts, tag, method, size):
    url = f"{via_proxy.url}/probe/end_later?tag={tag}"
    assert http.request(method, url, content=bytes(size)).status_code == 200
    eventually(lambda: counts()[f"{tag} ended"])


def test_a_refusal_during_an_upload_reaches_the_client(via_proxy, http):
    url = f"{via_proxy.url}/probe/respond?status=401"
    assert {http.post(url, content=bytes(8_000_000)).status_code for _ in range(10)} == {401}


def test_websockets(via_proxy, gateway):
    assert conversation(via_proxy.url) == conversation(gateway.url)


@pytest.mark.parametrize(
    "leave",
    [
        lambda s: s.close(4002, "bye"),
        lambda s: s.close(None),
        lambda s: s.socket.shutdown(SHUT_RDWR),
    ],
    ids=["with a code", "with no code", "with no close frame"],
)
def test_a_handler_hears_a_websocket_end_as_from_the_proxy(via_proxy, cluster, counts, tag, leave):
    def heard(url, name):
        with open_socket(url, f"/api/ws?tag={name}") as socket:
            leave(socket)
        return eventually(lambda: counts("api")["closes"].get(name))

    assert heard(via_proxy.url, tag) == heard(cluster.proxy_url, f"{tag}-direct")


@pytest.mark.parametrize(
    ("method", "request_"),
    [
        ("Unary", Note(text="status NOT_FOUND")),
        ("Unary", Note(data=bytes(2_000_000))),
        ("ServerStream", Note(count=3)),
        ("ClientStream", [Note(text="a"), Note(text="b")]),
        ("Bidi", [Note(text="a"), Note(text="b")]),
    ],
)
def test_grpc(via_proxy, cluster, method, request_):
    theirs = outcome(cluster.proxy_grpc, method, request_, PROBE)
    assert outcome(via_proxy.grpc, method, request_, PROBE) == theirs
