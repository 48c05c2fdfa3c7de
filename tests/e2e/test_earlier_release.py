"""A rolling upgrade mixes releases, so each gateway here follows the other release's bridge.

A bridge installs its own release's agent, so the worker and the agent differ as well.
"""

import contextlib
import hashlib
import random
import sys

import grpc
import pytest
from websockets.sync.client import connect

from tests.apps.api import build as build_api
from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.apps.models import Scripted
from tests.apps.probe import deployment, probe
from tests.apps.scripted import PROMPT_TOKENS, text_of
from tests.e2e.test_websocket import close_frame
from tests.support import releases
from tests.support.callers import bearer, key
from tests.support.cluster import Cluster
from tests.support.gateways import Bridge, Gateway
from tests.support.load import Load
from tests.support.openai_client import chat, sdk, text
from tests.support.plugin import skip_unless_required
from tests.support.process import eventually
from tests.support.raw import Connection
from tests.support.watch import metric

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

EARLIER = "ae35e83"
OTHER = {"old": "new", "new": "old"}
# The ports that each release's agents take, which `free_port` never gives out.
LINK_PORTS = {"old": range(20200, 20300), "new": range(20300, 20400)}
RATE = 40
CONFIG = {
    "models": [{"id": "small", "app": "llm", "server": "Scripted"}],
    "keys": [key("fleet", requests_per_second=RATE, burst=5)],
    "apps": {"*": {"auth": "none"}, "keyed": {"auth": "required"}},
}
# Several times a stream's flow-control window.
LARGE = random.Random(0).randbytes(8 * 2**20)


@pytest.fixture(scope="module")
def code(request, tmp_path_factory):
    try:
        return {"old": releases.unpack(EARLIER, tmp_path_factory.mktemp(EARLIER)), "new": {}}
    except releases.NoSuchRevision as error:
        skip_unless_required(request.config, f"this needs a full clone. {error}")


@pytest.fixture(scope="module")
def own_cluster(code):
    """An agent outlives its bridge, so the old one must stay out of the shared cluster.

    Serve's proxy is off, so that no request can get by without an agent.
    """
    with Cluster() as cluster:
        cluster.start_serve("Disabled").deploy(
            probe=probe(max_ongoing_requests=2),
            keyed=probe(),
            api=build_api,
            llm=lambda: deployment(Scripted).bind(),
        )
        yield cluster


@pytest.fixture(scope="module")
def gateways(own_cluster, code):
    """By their own release and their bridge's."""
    with contextlib.ExitStack() as stack:
        bridges, gateways = {}, {}
        for release, ports in LINK_PORTS.items():
            span = f"--link-ports={ports[0]}-{ports[-1]}"
            bridges[release] = stack.enter_context(Bridge(own_cluster, span, **code[release]))
        for release in code:
            for followed, bridge in bridges.items():
                gateway = Gateway(
                    own_cluster.home, bridges=[bridge], config=CONFIG, **code[release]
                )
                gateways[release, followed] = stack.enter_context(gateway)
        for gateway in gateways.values():
            gateway.wait_until_ready().wait_for_route("/probe")
        yield gateways
        for process in (*bridges.values(), *gateways.values()):
            assert "Traceback" not in process.log


@pytest.fixture(params=["old", "new"], ids=["old gateway", "old bridge"])
def release(request):
    return request.param


@pytest.fixture
def mixed(gateways, release):
    return gateways[release, OTHER[release]]


def test_the_worker_and_its_agent_are_of_different_releases(own_cluster, mixed, release):
    def agents_with_the_old_layout(_actor):
        modules = sys.modules.copy()
        old = [modules[name] for name in modules if name.endswith(".cluster.agent.install")]
        return {agent.port for module in old for agent in module._agents.values()}

    (worker,) = mixed.workers()
    assert ("gateway.process.worker" in " ".join(worker.cmdline())) == (release == "old")
    dialled = {each.raddr.port for each in worker.net_connections() if each.raddr}
    assert dialled & set(LINK_PORTS[OTHER[release]])
    assert not dialled & set(LINK_PORTS[release])
    (replica,) = own_cluster.replicas("probe")
    (old_port,) = own_cluster.in_replica(replica, agents_with_the_old_layout)
    assert old_port in LINK_PORTS["old"]
    assert (old_port in dialled) == (release == "new")


def test_http(mixed, http):
    seen = http.put(f"{mixed.url}/probe/a%20b?c=d", content=b"body", headers={"x-e": "f"}).json()
    assert (seen["method"], seen["path"], seen["query"]) == ("PUT", "/probe/a b", "c=d")
    assert (seen["size"], seen["client"][0]) == (4, "127.0.0.1")
    assert ["x-e", "f"] in seen["headers"]
    answer = http.get(f"{mixed.url}/probe/respond?status=201&header=x-g:h&body=made")
    assert (answer.status_code, answer.headers["x-g"], answer.text) == (201, "h", "made")
    assert http.get(f"{mixed.url}/probe/fail").status_code == 500


def test_a_stream(mixed, http):
    answer = http.get(f"{mixed.url}/probe/stream?count=20&pause=0.002")
    assert answer.text == "".join(f"data: {number}\n\n" for number in range(20))


def test_todays_agent_keeps_chunks_apart_for_either_gateway(gateways, release):
    with Connection(gateways[release, "new"].port).get("/probe/stream?count=600") as client:
        body = client.begin().fp
        for number in range(600):
            size = int(body.readline(), 16)
            assert body.read(size + 2) == b"data: %d\n\n\r\n" % number


def test_a_large_body_in_each_direction(mixed, http):
    echoed = http.post(f"{mixed.url}/probe/echo", content=LARGE).content
    assert hashlib.sha256(echoed).digest() == hashlib.sha256(LARGE).digest()


def test_a_disconnect_cancels_the_handler(mixed, http, tag):
    def counts():
        return http.get(f"{mixed.url}/probe/counts").json()

    with Connection(mixed.port).get(f"/probe?sleep=600&tag={tag}"):
        eventually(lambda: f"{tag} started" in counts())
    eventually(lambda: f"{tag} cancelled" in counts())


def test_a_full_replica_refuses_and_then_grants(own_cluster, gateways, mixed, release):
    """Another gateway fills the slots, so this one learns of it only from the agent."""

    def handlers_running(actor):
        return actor._replica_impl._user_callable_wrapper.user_callable.running

    other = gateways[release, release]
    (replica,) = own_cluster.replicas("probe")
    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(Connection(other.port)) for _ in range(2)]
        for holder in holders:
            holder.get("/probe?sleep=600")
        eventually(lambda: own_cluster.in_replica(replica, handlers_running) == 2)
        waiting = stack.enter_context(Connection(mixed.port)).get("/probe")
        eventually(lambda: metric(mixed, "ray_serve_deployment_queued_queries") == 1)
        holders[0].close()
        assert waiting.answer().status == 200


def test_a_websocket(mixed):
    address = f"ws://127.0.0.1:{mixed.port}/api/ws"
    with connect(address, proxy=None, subprotocols=["one", "two"]) as socket:
        assert (socket.subprotocol, socket.response.headers["x-greeting"]) == ("two", "hello")
        for message in ("héllo", b"\x00\xff", LARGE[:500_000]):
            socket.send(message)
            assert socket.recv(60) == message
        socket.send("close 4001 all done")
        assert close_frame(socket) == (4001, "all done")


def test_grpc(mixed):
    options = {"metadata": [("application", "probe")], "timeout": 60}
    with grpc.insecure_channel(mixed.grpc) as channel:
        echo = EchoStub(channel)
        assert echo.Unary(Note(text="hello"), **options) == Note(text="hello")
        assert [note.count for note in echo.ServerStream(Note(count=3), **options)] == [0, 1, 2]
        notes = iter([Note(text="a"), Note(text="b")])
        assert [note.text for note in echo.Bidi(notes, **options)] == ["A", "B"]
        with pytest.raises(grpc.RpcError) as raised:
            echo.Unary(Note(text="status ALREADY_EXISTS"), **options)
    error = raised.value
    assert (error.code(), error.details()) == (grpc.StatusCode.ALREADY_EXISTS, "as asked")
    assert ("extra", "trailer") in error.trailing_metadata()


def test_a_model(mixed):
    with sdk(f"{mixed.url}/llm") as client:
        answer = eventually(lambda: client.models.list().data and chat(client, "small"))
        assert answer.choices[0].message.content == text_of(3)
        assert answer.usage.prompt_tokens == PROMPT_TOKENS
        assert text(chat(client, "small", {"tokens": 20}, stream=True)) == text_of(20)


def test_gateways_of_both_releases_share_a_rate_limit(gateways, mixed, release):
    def admits_the_limit_evenly():
        admitted = load.wait_for_more(RATE)
        rate = (len(admitted) - 1) / (admitted[-1].at - admitted[0].at)
        assert rate == pytest.approx(RATE, rel=0.2)
        for url in load.urls:
            share = sum(success.url == url for success in admitted) / len(admitted)
            assert share == pytest.approx(1 / len(load.urls), abs=0.15)
        return True

    peer = gateways[OTHER[release], OTHER[release]]
    urls = [f"{gateway.url}/keyed" for gateway in (mixed, peer)]
    with Load(*urls, headers=bearer("fleet")) as load:
        # Without shares, each would admit the whole limit.
        eventually(admits_the_limit_evenly)
        # More than half comes only from a bridge that understands this gateway's demand.
        load.urls = urls[:1]
        eventually(admits_the_limit_evenly)
    assert {failure.status for failure in load.failures} == {429}


def test_the_table_follows_the_cluster(own_cluster, gateways, http):
    """Both mixes at once, since deploying is slow."""

    def all_answer(expected):
        for release in OTHER:
            answer = http.get(f"{gateways[release, OTHER[release]].url}/late")
            seen = answer.json()["version"] if answer.is_success else answer.status_code
            assert seen == expected
        return True

    all_answer(404)
    for version in ("1", "2"):
        own_cluster.deploy(late=probe(version))
        eventually(lambda version=version: all_answer(version))
    own_cluster.delete("late")
    eventually(lambda: all_answer(404))
