import pytest

from tests.apps import interpreter
from tests.support.process import eventually


@pytest.fixture(scope="package")
def interpreters(cluster, gateway, uvloop_gateway, http, ray_version):
    if ray_version < (2, 58):
        pytest.skip("this Ray's proxy has no headers for timeouts and disconnects")
    cluster.deploy(interpreter=interpreter.build, plain=interpreter.build_plain)
    for url in (cluster.proxy_url, gateway.url, uvloop_gateway.url):
        for path in ("/plain", "/interpreter/async"):
            target = f"{url}{path}?run=ready&until=paused&patience=0"
            eventually(lambda target=target: http.get(target).status_code == 200)
    yield
    cluster.delete("interpreter", "plain")
