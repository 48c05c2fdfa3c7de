"""A deployment that only gateway traffic wakes."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.apps.fragile import QUICK_SCALING, fragile
from tests.support.process import eventually


@pytest.mark.smoke
def test_it_wakes_however_slowly_answers_one_and_sleeps_again(
    cluster, deploy, start_gateway, http, tmp_path
):
    loaded = tmp_path / "loaded"
    deploy(sleeper=fragile(needs=loaded, autoscaling_config=QUICK_SCALING))
    gateway = start_gateway(config={"limits": {"queue_timeout": 1}})
    assert cluster.replicas("sleeper", None) == []

    with ThreadPoolExecutor() as pool:
        quitters = [socket.create_connection(("127.0.0.1", gateway.port)) for _ in range(19)]
        for quitter in quitters:
            quitter.sendall(b"GET /sleeper?tag=abandoned HTTP/1.1\r\nhost: test\r\n\r\n")
        patient = pool.submit(http.post, f"{gateway.url}/sleeper?tag=kept")
        (starting,) = eventually(lambda: cluster.replicas("sleeper", "STARTING"), interval=0.2)
        for quitter in quitters:
            quitter.close()
        # Longer than the queue's timeout, and than the autoscaler's window and delay together.
        time.sleep(5)
        assert not patient.done()
        loaded.touch()
        assert patient.result().json()["replica"] == starting["replica_id"]
    assert http.get(f"{gateway.url}/sleeper/counts").json()["order"] == ["kept"]

    cluster.wait_for_replicas("sleeper", 0)
    time.sleep(3)  # Time for stale demand to wake it again, which must not happen.
    assert cluster.replicas("sleeper", None) == []
