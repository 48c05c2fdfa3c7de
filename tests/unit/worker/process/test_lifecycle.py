"""Signals, crashes of the gateway's own processes, and its replacement."""

import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx
import pytest

from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.support.gateways import status_of, wait_until_gone
from tests.support.load import Load
from tests.support.process import eventually

ENDLESS = "/probe/stream?count=100000&pause=0.1"
PROBE = [("application", "probe")]


def refuses_connections(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) != 0


def test_sigterm_drains_in_order(start_gateway, gateway, http):
    leaving = start_gateway("--drain-delay", 3, "--workers", 2)
    leaving.wait_for(lambda: "Try " in leaving.log)
    states = []
    with ThreadPoolExecutor() as pool, grpc.insecure_channel(leaving.grpc) as channel:
        channel.subscribe(states.append)
        held = pool.submit(http.post, f"{leaving.url}/probe?gate=drain&tag=drain")
        go_on = pool.submit(held.result)

        def notes():
            yield Note(text="before")
            go_on.result()
            yield Note(text="after")

        call = EchoStub(channel).Bidi(notes(), metadata=PROBE, timeout=60)
        assert next(call).text == "BEFORE"
        eventually(lambda: http.get(f"{gateway.url}/probe/counts").json().get("drain started"))

        signalled_at = time.monotonic()
        leaving.send_signal(signal.SIGTERM)
        eventually(lambda: status_of(f"{leaving.admin_url}/ready") == 503)
        assert status_of(f"{leaving.url}/probe") == 200
        assert status_of(f"{leaving.admin_url}/live") == 200
        eventually(lambda: status_of(f"{leaving.url}/-/healthz") == 503)

        eventually(lambda: refuses_connections(leaving.port))
        assert time.monotonic() - signalled_at >= 3
        # Only GOAWAY takes a channel out of READY while its call goes on.
        eventually(lambda: states[-1] != grpc.ChannelConnectivity.READY)
        assert leaving.running

        http.get(f"{gateway.url}/probe/open?name=drain")
        assert held.result().status_code == 200
        assert [note.text for note in call] == ["AFTER"]
    assert leaving.wait() == 0
    assert "Traceback" not in leaving.log


def test_ctrl_c_skips_the_delay_and_the_deadline_cuts_streams(start_gateway, http):
    leaving = start_gateway("--drain-delay", 600, "--drain-timeout", 1)
    with http.stream("GET", leaving.url + ENDLESS) as response:
        leaving.send_signal(signal.SIGINT)
        with pytest.raises(httpx.TransportError):
            response.read()
    assert leaving.wait() == 0


def test_a_second_signal_stops_at_once(start_gateway, http):
    leaving = start_gateway("--drain-delay", 600, "--drain-timeout", 600)
    children = leaving.descendants()
    with http.stream("GET", leaving.url + ENDLESS):
        leaving.send_signal(signal.SIGTERM)
        eventually(lambda: status_of(f"{leaving.admin_url}/ready") == 503)
        leaving.send_signal(signal.SIGTERM)
        leaving.wait()
    wait_until_gone(children)


def test_a_crashed_worker_is_replaced_with_back_off(start_gateway):
    gateway = start_gateway()
    for pause in ("0.1", "0.2", "0.4"):
        (worker,) = eventually(gateway.workers)
        worker.kill()
        eventually(lambda: f"Starting another in {pause} s" in gateway.log)  # noqa: B023
    # The port stays open meanwhile, so a new client only waits.
    assert httpx.post(f"{gateway.url}/probe", timeout=60, trust_env=False).status_code == 200
    gateway.wait_until_ready()


def test_a_stopped_worker_is_not_ready_and_is_then_replaced(start_gateway, http):
    gateway = start_gateway()
    (worker,) = gateway.workers()
    with httpx.stream("GET", f"{gateway.url}/probe/stream?pause=600", trust_env=False):
        worker.send_signal(signal.SIGSTOP)
        eventually(lambda: status_of(f"{gateway.admin_url}/ready") == 503)
        assert worker.is_running()
        gateway.wait_until_ready()
    assert not worker.is_running()
    assert "has not reported" in gateway.log
    assert http.get(f"{gateway.url}/probe").status_code == 200


def test_no_child_outlives_a_killed_supervisor(start_gateway):
    gateway = start_gateway("--workers", 2)
    eventually(lambda: len(gateway.workers()) == 2)
    children = gateway.descendants()
    gateway.send_signal(signal.SIGKILL)
    wait_until_gone(children)


def test_replacing_a_gateway_loses_nothing(start_gateway, gateway):
    old = start_gateway("--drain-delay", 2)
    with Load(f"{old.url}/probe?sleep=0.05") as load:
        load.wait_for_more()
        old.send_signal(signal.SIGTERM)
        eventually(lambda: status_of(f"{old.admin_url}/ready") == 503)
        load.urls = [f"{gateway.url}/probe"]
        assert old.wait() == 0
        load.wait_for_more()
    assert load.failures == []


def test_files_in_the_working_directory_do_not_hide_modules(start_gateway, tmp_path):
    for name in ("gateway", "random"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    gateway = start_gateway(command=[Path(sys.executable).with_name("gateway")], cwd=tmp_path)
    assert status_of(f"{gateway.url}/probe") == 200
