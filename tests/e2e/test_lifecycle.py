"""A gateway's own processes, with a real bridge. tests/unit/worker has signals and crashes."""

from pathlib import Path

import psutil
import pytest

from tests.support.authority import Authority
from tests.support.gateways import Gateway, status_of
from tests.support.process import eventually


@pytest.mark.smoke
def test_a_gateway_with_bridges_never_imports_ray(gateway, bridge, http):
    def has_ray(process):
        return "_raylet" in Path(f"/proc/{process.pid}/maps").read_text()

    assert http.get(f"{gateway.url}/probe").status_code == 200
    assert any(map(has_ray, bridge.descendants()))
    assert not any(map(has_ray, [psutil.Process(gateway.pid), *gateway.descendants()]))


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
