"""A worker stops, or must start again while its certificate's file is broken."""

import signal
from pathlib import Path

import httpx

from tests.support.authority import Authority
from tests.support.gateways import Gateway, status_of
from tests.support.process import eventually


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


def test_a_new_worker_starts_with_the_last_good_certificate(cluster, tmp_path):
    authority = Authority(tmp_path)
    cert, key = authority.issue("server")
    with Gateway(tmp_path, cluster=cluster, config={"tls": {"cert": cert, "key": key}}) as gateway:
        (worker,) = gateway.wait_until_ready().workers()
        Path(cert).write_bytes(Path(cert).read_bytes()[:100])
        gateway.wait_for(lambda: "needs a PEM certificate" in gateway.log)
        worker.kill()
        eventually(lambda: [new for new in gateway.workers() if new.pid != worker.pid])
        gateway.wait_until_ready()
        assert status_of(f"{gateway.url}/probe") == 200
