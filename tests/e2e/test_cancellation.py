"""What stops when a client leaves or runs out of time, and what does not."""

import contextlib
import time

import pytest

from tests.support.process import eventually, settled
from tests.support.raw import Connection

pytestmark = pytest.mark.usefixtures("api")


@pytest.mark.smoke
def test_a_disconnect_cancels_the_handler(each_engine, counts, tag):
    with Connection(each_engine.port).get(f"/probe?sleep=600&tag={tag}"):
        eventually(lambda: counts()[f"{tag} started"])
    eventually(lambda: counts()[f"{tag} cancelled"])


def test_a_disconnect_stops_a_stream(gateway, counts, tag):
    with Connection(gateway.port).get(f"/probe/stream?count=9999&pause=0.01&tag={tag}") as client:
        client.begin().read1()
    assert settled(lambda: counts()[f"{tag} sent"]) < 9999


def test_a_client_may_ask_to_be_outlived(gateway, counts, http, tag):
    target, header = f"/probe?gate={tag}&tag={tag}", "x-request-disconnect-disabled: ?1"
    with Connection(gateway.port).get(target, header):
        eventually(lambda: counts()[f"{tag} started"])
    time.sleep(0.3)  # Time for a cancellation, which must not come.
    http.get(f"{gateway.url}/probe/open?name={tag}")
    eventually(lambda: counts()[f"{tag} finished"])


def test_a_timeout_cancels_the_handlers_calls_to_other_deployments(gateway, http, counts):
    before = counts("api")["child"]
    timeout = {"x-request-timeout-seconds": "2"}
    assert http.get(f"{gateway.url}/api/child?seconds=600", headers=timeout).status_code == 408
    eventually(lambda: counts("api")["child"]["running"] == 0)
    assert counts("api")["child"]["started"] == before.get("started", 0) + 1


def test_no_child_call_outlives_500_impatient_clients(gateway, counts):
    before = counts("api")["child"]
    for _ in range(25):
        with contextlib.ExitStack() as clients:
            for _ in range(20):
                clients.enter_context(Connection(gateway.port)).get("/api/child?seconds=600")
            time.sleep(0.04)  # The clients' patience. They leave at any step.
    after = settled(lambda: counts("api")["child"], quiet=3)
    assert after["started"] > before.get("started", 0)
    assert after["running"] == 0
    assert after.get("finished") == before.get("finished")


def test_a_background_task_outlives_its_client(gateway, counts, http):
    with Connection(gateway.port) as client:
        assert client.get("/api/background").answer().status == 200
    time.sleep(0.3)  # Time for a cancellation, which must not come.
    http.get(f"{gateway.url}/api/background?end=1")
    eventually(lambda: counts("api")["background finished"])


def test_one_disconnect_does_not_fail_its_batch(gateway, counts):
    clients = [Connection(gateway.port).post("/api/batch", b"%d" % n) for n in range(3)]
    eventually(lambda: counts("api")["batch started"])
    clients[0].close()
    for number in (1, 2):
        with clients[number] as client:
            assert client.answer().json() == {"body": str(number), "batch": 3}


def test_requests_that_share_an_id_stay_apart(gateway, http, counts, tag):
    head = f"POST /probe/echo?gate={tag}&tag={tag} HTTP/1.1\r\nx-request-id: one\r\n"
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Connection(gateway.port)) for _ in range(200)]
        for number, client in enumerate(clients):
            client.send(f"{head}content-length: 3\r\n\r\n{number:03}".encode())
        eventually(lambda: counts()[f"{tag} started"] == 200)
        clients[0].close()
        eventually(lambda: counts()[f"{tag} cancelled"] == 1)
        http.get(f"{gateway.url}/probe/open?name={tag}")
        assert [int(client.answer().body) for client in clients[1:]] == list(range(1, 200))


@pytest.mark.parametrize("length", [2_000, 200_000])
def test_500_half_sent_bodies_leave_the_only_slot_free(gateway, http, length):
    for _ in range(500):
        Connection(gateway.port).post("/single", bytes(length // 2), length).close()
    assert http.get(f"{gateway.url}/single", timeout=20).status_code == 200
