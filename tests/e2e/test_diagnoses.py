"""Each cause of slowness is provoked for real, in front of a gateway that has seen nothing else."""

import contextlib
import os
import socket
import sys
import threading
import time

import pytest

from tests.apps.busy import Busy
from tests.apps.probe import deployment
from tests.support.load import Load
from tests.support.process import Process, eventually
from tests.support.watch import application, metric, status, status_command

_SPIN = "import time\nend = time.monotonic() + 90\nwhile time.monotonic() < end: pass"


@pytest.fixture(scope="module", autouse=True)
def apps(api, deploy):
    deploy(pair=lambda: deployment(Busy, num_replicas=2).bind(""))


def diagnosis(gateway, kind, app=""):
    def only_that():
        now = status(gateway)
        assert [(d["kind"], d["application"]) for d in now["diagnoses"]] == [(kind, app)], now
        return now["diagnoses"][0]["message"]

    return eventually(only_that, interval=0.25)


def test_a_healthy_service_has_no_diagnosis(start_gateway):
    gateway = start_gateway()
    with (
        Load(f"{gateway.url}/pair?sleep=0.2", clients=6, pause=0) as steady,
        Load(f"{gateway.url}/probe", clients=2, pause=0.1),
        Load(f"{gateway.url}/single?block=0.02", clients=1, pause=0.2),
    ):
        # Long enough for every rule to have had all the evidence that it asks for.
        while len(steady.successes) < 200 and not steady.failures:
            assert status(gateway)["diagnoses"] == []
            time.sleep(0.25)
    assert steady.failures == []
    [pair] = application(gateway, "pair")["deployments"]
    assert all(replica["vitals"]["load"] > 1 for replica in pair["replicas"])


def test_too_few_clients(start_gateway):
    gateway = start_gateway()
    with Load(f"{gateway.url}/pair?sleep=0.1", clients=1, pause=0):
        message = diagnosis(gateway, "too_few_clients", "pair")
    assert "one request at a time, so its 2 replicas" in message


def test_queueing_on_max_ongoing_requests(start_gateway):
    gateway = start_gateway()
    with Load(f"{gateway.url}/single?sleep=0.1", clients=4, pause=0):
        assert "max_ongoing_requests is 1," in diagnosis(gateway, "max_ongoing_requests", "single")


def test_a_handler_that_blocks_its_loop(start_gateway):
    gateway = start_gateway()
    with Load(f"{gateway.url}/probe?block=0.05", clients=4, pause=0):
        diagnosis(gateway, "blocked_event_loop", "probe")
        sentence = "The handler of probe blocks its event loop"
        assert f"Slow: {sentence}" in status_command(gateway)
        assert metric(gateway, "gateway_diagnosis", kind="blocked_event_loop") == 1
        eventually(lambda: sentence in gateway.log)
    assert gateway.log.count(sentence) == 1


def test_a_node_out_of_cpu(start_gateway, tmp_path):
    gateway = start_gateway()
    with contextlib.ExitStack() as stack:
        for _ in range(2 * len(os.sched_getaffinity(0))):
            stack.enter_context(Process([sys.executable, "-c", _SPIN], tmp_path / "spin.log"))
        with Load(f"{gateway.url}/pair/compute", clients=4, pause=0):
            message = diagnosis(gateway, "node_out_of_cpu", "pair")
            stack.close()
    assert "The node 127.0.0.1 is out of CPU" in message


def test_a_saturated_worker(start_gateway):
    gateway = start_gateway()
    stop, batch = threading.Event(), 500

    def ask_without_waiting():
        with socket.create_connection(("127.0.0.1", gateway.port), 60) as sock:
            while not stop.is_set():
                sock.sendall(b"GET /-/healthz HTTP/1.1\r\nhost: x\r\n\r\n" * batch)
                answers = b""
                while answers.count(b"success") < batch:
                    answers += (piece := sock.recv(1 << 20))
                    assert piece
                    time.sleep(0.005)

    clients = [threading.Thread(target=ask_without_waiting) for _ in range(4)]
    for client in clients:
        client.start()
    try:
        message = diagnosis(gateway, "gateway_saturated")
    finally:
        stop.set()
        for client in clients:
            client.join()
    assert f"Gateway worker {gateway.workers()[0].pid} is busy" in message
    assert metric(gateway, "gateway_event_loop_lag_seconds_sum") > 0
