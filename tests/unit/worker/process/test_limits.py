"""Each limit gives a prompt, clear refusal."""

import contextlib
import time

import pytest

from tests.support.process import eventually, settled
from tests.support.raw import Connection

MIB = 2**20
STRICT = {
    "limits": {
        "header_timeout": "1s",
        "keep_alive": "1s",
        "stall_timeout": "1s",
        "min_bytes_per_second": 100,
    },
    "apps": {"*": {"max_body": "1MiB"}},
}


@pytest.fixture(scope="module", params=["auto", "uvloop"], ids=["socketify", "uvloop"])
def strict(request, start_module_gateway):
    return start_module_gateway("--engine", request.param, config=STRICT)


@pytest.mark.parametrize(
    "head",
    [
        b"GET /probe HTTP/1.1\r\ncookie: " + b"c" * 66_000 + b"\r\n\r\n",
        b"GET /probe HTTP/1.1\r\ncookie: " + b"never ends " * 100_000,
        b"GET /" + b"p" * 100_000,
        b"GET /probe HTTP/1.1\r\n" + b"a: 1\r\n" * 201 + b"\r\n",
    ],
    ids=["bytes", "endless field", "endless target", "fields"],
)
def test_a_head_over_the_limit_is_431(each_engine, head):
    with Connection(each_engine.port).send(head) as client:
        answer = client.answer()
        assert (answer.status, b"65536 bytes and 200 fields" in answer.body) == (431, True)
        assert client.is_closed_by_peer()


def test_a_declared_body_over_2_gib_is_413_at_once(each_engine):
    with Connection(each_engine.port).post("/probe", b"", length=2**31 + 1) as client:
        assert client.answer().status == 413


def test_a_streamed_body_over_the_limit_is_413(strict, http, counts, tag):
    url = f"{strict.url}/probe?tag={tag}"
    assert http.post(url, content=iter([bytes(MIB), b"x"])).status_code == 413
    assert not counts()[f"{tag} finished"]
    assert http.post(url, content=iter([bytes(MIB)])).status_code == 200


def test_clients_that_keep_a_connection_without_using_it_lose_it(strict, counts, tag):
    with contextlib.ExitStack() as stack:
        silent, idle, slow_head, slow_body, patient = (
            stack.enter_context(Connection(strict.port)) for _ in range(5)
        )
        assert idle.get("/probe").answer().status == 200
        slow_head.send(b"GET /probe HTTP/1.1\r\nx: ")
        slow_body.post(f"/probe?tag={tag}", b"", length=MIB)
        patient.get("/probe?sleep=3.5")
        for _ in range(15):
            slow_head.send(b"x")
            slow_body.send(b"x")
            time.sleep(0.2)
        assert (slow_head.answer().status, slow_body.answer().status) == (408, 408)
        assert all(client.is_closed_by_peer() for client in (silent, idle, slow_head, slow_body))
        assert patient.answer().status == 200
    eventually(lambda: counts()[f"{tag} cancelled"])


def test_a_stalled_reader_loses_the_replicas_slot(strict, http):
    with Connection(strict.port, receive_buffer=4096) as client:
        client.get(f"/single/stream?count=1000&size={MIB}").begin()
        assert http.get(f"{strict.url}/single", timeout=30).status_code == 200


def test_an_ordinary_slow_reader_holds_no_slot(each_engine, http):
    with Connection(each_engine.port, receive_buffer=4096) as client:
        response = client.get(f"/single/stream?count=3&size={MIB}").begin()
        assert http.get(f"{each_engine.url}/single", timeout=20).status_code == 200
        assert len(response.read()) == 3 * MIB


def test_all_responses_share_one_buffer(start_gateway, counts, tag):
    limits = {"response_buffer": "1GiB", "total_response_buffer": "4MiB"}
    with Connection(start_gateway(config={"limits": limits}).port, receive_buffer=4096) as client:
        client.get(f"/probe/stream?count=100&size={MIB}&tag={tag}").begin()
        assert settled(lambda: counts()[f"{tag} sent"]) < 20


def test_connections_over_the_limit_wait_and_are_logged_once(start_gateway):
    gateway = start_gateway(config={"limits": {"max_connections": 2}})
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Connection(gateway.port)).get("/probe") for _ in range(5)]
        assert [client.answer().status for client in clients[:2]] == [200, 200]
        clients[2].sock.settimeout(0.5)
        with pytest.raises(TimeoutError):
            clients[2].sock.recv(1)
        clients[2].sock.settimeout(60)
        for leaving, waiting in zip(clients, clients[2:], strict=False):
            leaving.close()
            assert waiting.answer().status == 200
    assert gateway.log.count("limits.max_connections") == 1
