"""What a replica's own life does to the requests that it holds."""

import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import FastAPI, WebSocket
from ray import serve

from tests.apps.probe import deployment
from tests.e2e.test_websocket import open_socket
from tests.support.process import eventually
from tests.support.raw import Connection
from tests.support.watch import application


def _helper():
    os.setsid()
    time.sleep(120)


def _application():
    api = FastAPI()

    @api.get("/")
    async def pid():
        return os.getpid()

    @api.get("/exit")
    async def exit_(marker: str):
        with open(marker, "a") as file:
            print(os.getpid(), file=file)
        os._exit(1)

    @api.post("/fork")
    async def fork():
        helper = multiprocessing.get_context("fork").Process(target=_helper)
        helper.start()
        return helper.pid

    @api.post("/hang")
    async def hang(marker: str):
        open(marker, "w").close()
        time.sleep(120)

    @api.websocket("/socket")
    async def hold(socket: WebSocket):
        await socket.accept()
        await socket.receive()

    return api


def holder(slots):
    def build():
        made = deployment(serve.ingress(_application)(type("Holder", (), {})))
        # Serve replaces a dead replica only after its next health check.
        made = made.options(max_ongoing_requests=slots, health_check_period_s=2)
        made._version = "same"  # so that a new limit reaches the running replica
        return made.bind()

    return build


@pytest.fixture(scope="module")
def url(deploy, gateway):
    deploy(holder=holder(2))
    gateway.wait_for_route("/holder/")
    return f"{gateway.url}/holder/"


def test_a_raised_limit_serves_those_who_wait(cluster, url, gateway, uvloop_gateway, http):
    pid = http.get(url).json()
    with (
        open_socket(gateway.url, "/holder/socket"),
        open_socket(gateway.url, "/holder/socket"),
        ThreadPoolExecutor() as pool,
    ):
        # One gateway knows that the replica is full. The other is refused, and joins its line.
        gateways = (gateway, uvloop_gateway)
        waiting = [pool.submit(http.get, f"{each.url}/holder/") for each in gateways]
        for each in gateways:
            eventually(lambda each=each: application(each, "holder")["deployments"][0]["queued"])
        cluster.deploy(holder=holder(10))
        assert [request.result(20).json() for request in waiting] == [pid, pid]
        assert http.get(f"{cluster.proxy_url}/holder/").json() == pid


def test_a_forked_child_does_not_keep_a_dead_replicas_requests_open(
    url, gateway, uvloop_gateway, http, tmp_path
):
    for each in (gateway, uvloop_gateway):  # Each opens its link before the fork.
        pid = http.get(f"{each.url}/holder/").json()
    helper = http.post(f"{url}fork").json()
    try:
        with (
            open_socket(uvloop_gateway.url, "/holder/socket") as socket,
            Connection(gateway.port).post(f"/holder/hang?marker={tmp_path}/in", b"") as client,
        ):
            eventually((tmp_path / "in").exists)
            os.kill(pid, signal.SIGKILL)
            client.sock.settimeout(20)
            assert client.answer().status == 500
            eventually(lambda: socket.close_code == 1011, 20)
        os.kill(helper, 0)  # It still lives.
    finally:
        os.kill(helper, signal.SIGKILL)


def test_a_get_that_ends_the_only_replica_runs_once(url, each_engine, http, tmp_path):
    url = f"{each_engine.url}/holder/"
    pid = http.get(url).json()
    assert http.get(f"{url}exit?marker={tmp_path}/ended").status_code == 500
    assert http.get(url).json() != pid
    assert (tmp_path / "ended").read_text() == f"{pid}\n"
