import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.process import eventually, settled
from tests.support.raw import Connection
from tests.support.watch import metric

pytestmark = pytest.mark.usefixtures("api")

MIB = 2**20
HANDSHAKE = (
    "upgrade: websocket",
    "connection: upgrade",
    "sec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==",
    "sec-websocket-version: 13",
)


def open_socket(url, path="/api/ws", **options):
    address = url.replace("http", "ws") + path
    return connect(address, proxy=None, max_size=None, compression=None, **options)


def close_frame(socket):
    with pytest.raises(ConnectionClosed) as raised:
        while True:
            socket.recv(60)
    frame = raised.value.rcvd
    return frame and (frame.code, frame.reason)


def conversation(url):
    with open_socket(url, subprotocols=["one", "two"]) as socket:
        heard = [socket.subprotocol, socket.response.headers["x-greeting"]]
        for message in ("héllo", b"\x00\xff", "", ["frag", "men", "ts"], [b"a", b"b"]):
            socket.send(message)
            heard.append(socket.recv(60))
        heard.append(socket.ping(b"there?").wait(60))
        socket.send("close 4001 all done")
        return [*heard, close_frame(socket)]


@pytest.mark.smoke
def test_a_conversation_goes_as_through_serves_proxy(cluster, each_engine):
    expected = ["two", "hello", "héllo", b"\x00\xff", "", "fragments", b"ab", True]
    assert conversation(each_engine.url) == [*expected, (4001, "all done")]
    assert conversation(cluster.proxy_url) == [*expected, (4001, "all done")]


@pytest.mark.parametrize(
    ("path", "status"),
    [("/api/ws?refuse=plain", 403), ("/api/nothing", 403), ("/api/ws?refuse=fail", 500)],
)
def test_refusals_go_as_through_serves_proxy(cluster, gateway, path, status):
    for url in (gateway.url, cluster.proxy_url):
        with pytest.raises(InvalidStatus) as raised:
            open_socket(url, path)
        assert raised.value.response.status_code == status


def test_an_unknown_route_is_404(gateway):
    with pytest.raises(InvalidStatus) as raised:
        open_socket(gateway.url, "/nothing")
    assert raised.value.response.status_code == 404


def test_a_handshake_without_a_key_is_400(each_engine):
    with Connection(each_engine.port).get("/api/ws", *HANDSHAKE[:2]) as client:
        assert client.answer().status == 400


def test_the_handler_hears_the_clients_code_and_reason(each_engine, counts, tag):
    with open_socket(each_engine.url, f"/api/ws?tag={tag}") as socket:
        socket.close(4002, "goodbye")
        assert socket.close_code == 4002
    assert eventually(lambda: counts("api")["closes"].get(tag)) == [4002, "goodbye"]


def test_a_handlers_exception_closes_with_1011(gateway):
    with open_socket(gateway.url) as socket:
        socket.send("fail")
        assert close_frame(socket)[0] == 1011


def test_a_message_over_the_limit_closes_with_1009(each_engine):
    with open_socket(each_engine.url) as socket:
        data = os.urandom(16 * MIB)
        socket.send(data)
        assert hash(socket.recv(60)) == hash(data)
        with contextlib.suppress(ConnectionClosed):
            socket.send([data, b"and more"])
        assert close_frame(socket)[0] == 1009


def test_text_that_is_not_utf8_closes_with_1007(gateway):
    with open_socket(gateway.url) as socket:
        socket.send(b"\xff", text=True)
        assert close_frame(socket)[0] == 1007


def test_a_stalled_reader_stops_the_handler(each_engine, counts, tag):
    with open_socket(each_engine.url, f"/api/ws?tag={tag}", max_queue=1) as socket:
        socket.send(f"flood 100 {MIB}")
        assert settled(lambda: counts("api")[f"{tag} sent"]) < 50
        assert sum(len(socket.recv(60)) for _ in range(100)) == 100 * MIB


def test_a_handler_that_does_not_read_stops_the_client(each_engine):
    sent = []
    with open_socket(each_engine.url) as socket, ThreadPoolExecutor() as pool:
        socket.send("deaf 2")
        unanswered = "deaf 0 " + "x" * MIB
        sending = pool.submit(lambda: [sent.append(socket.send(unanswered)) for _ in range(100)])
        held = settled(lambda: len(sent), quiet=0.3)
        sending.result()
        socket.send("still there?")
        assert socket.recv(60) == "still there?"
    assert held < 70


def test_100_clients_that_leave_mid_stream_are_each_counted_once(cluster, gateway, counts, tag):
    def sockets_ended():
        return metric(gateway, "ray_serve_num_http_requests_total", application="api", method="WS")

    def tracebacks():
        logs = cluster.home.glob("ray/session_latest/logs/serve/replica_api_Api_*.log")
        return [log.read_text().count("Traceback") for log in logs]

    ended, logged = settled(lambda: [sockets_ended()], quiet=1)[0], tracebacks()
    for number in range(100):
        with Connection(gateway.port).get(f"/api/ws?tag={tag}", *HANDSHAKE) as client:
            assert client.answer().status == 101
            client.send(b"\x81\x8f\0\0\0\0flood 999999 10")
            client.is_closed_by_peer()
            if number % 2:
                client.send(b"\x88\x82\0\0\0\0\x03\xe8")
    eventually(lambda: counts("api")[f"{tag} left"] == 100)
    eventually(lambda: sockets_ended() == ended + 100)
    assert logged
    assert tracebacks() == logged
