"""The gateway under an engine, or a whole server, that is not its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import httpx
import pytest

from tests.e2e.test_websocket import conversation
from tests.support.cluster import free_port
from tests.support.gateways import TOKEN, status_of
from tests.support.process import ROOT, Process, environment, eventually
from tests.support.raw import Connection

pytestmark = pytest.mark.usefixtures("api")

SERVERS = {
    "uvicorn": "uvicorn gateway.asgi:app --port {port}",
    "granian": "granian gateway.asgi:app --interface asgi --port {port}",
    "gunicorn": "gunicorn gateway.wsgi:app --threads 4 --bind 127.0.0.1:{port}",
}

PLUG_IN = """
import asyncio

class CountingEngine:
    def __init__(self):
        self.tasks = []

    def attach(self, sock, protocol):
        print("the plug-in has a connection", flush=True)
        attaching = asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, sock)
        self.tasks.append(asyncio.create_task(attaching))
"""


@pytest.fixture(scope="module")
def serve_under(cluster, bridge):
    env = environment(GATEWAY_BRIDGE=bridge.address, GATEWAY_TOKEN=TOKEN, HOME=str(cluster.home))
    servers = {}

    def start(name):
        if name not in servers:
            port = free_port()
            command = [sys.executable, "-m", *SERVERS[name].format(port=port).split()]
            server = servers[name] = stack.enter_context(
                Process(command, cluster.home / f"{name}.log", env)
            )
            server.port, server.url = port, f"http://127.0.0.1:{port}"
            server.wait_for(lambda: status_of(f"{server.url}/probe") == 200)
        return servers[name]

    with contextlib.ExitStack() as stack:
        yield start


@pytest.mark.parametrize("name", SERVERS)
def test_http(serve_under, http, name):
    url = serve_under(name).url
    seen = http.delete(f"{url}/probe/caf%C3%A9?a=%20", headers={"x-request-id": "mine"})
    assert seen.headers["x-request-id"] == "mine"
    assert [seen.json()[key] for key in ("method", "path", "query")] == [
        "DELETE",
        "/probe/café",
        "a=%20",
    ]
    body = os.urandom(5_000_000)
    assert hash(http.post(f"{url}/probe/echo", content=body).content) == hash(body)
    assert http.get(f"{url}/nothing").status_code == 404
    assert http.get(f"{url}/-/healthz").text == "success"
    with http.stream("GET", f"{url}/probe/stream?count=2&pause=2") as events:
        assert next(events.iter_raw()) == b"data: 0\n\n"


@pytest.mark.parametrize("name", SERVERS)
def test_a_broken_stream_never_looks_complete(serve_under, http, name):
    with pytest.raises(httpx.TransportError):
        http.get(f"{serve_under(name).url}/probe/stream?pause=0.05&fail=1")


@pytest.mark.parametrize("name", ["uvicorn", "granian"])
def test_a_disconnect_cancels_the_handler(serve_under, counts, tag, name):
    with Connection(serve_under(name).port).get(f"/probe?sleep=600&tag={tag}"):
        eventually(lambda: counts()[f"{tag} started"])
    eventually(lambda: counts()[f"{tag} cancelled"])


def test_websockets_under_uvicorn(serve_under, gateway):
    assert conversation(serve_under("uvicorn").url) == conversation(gateway.url)


@pytest.mark.needs("curl")
def test_http2_under_granian(serve_under):
    url = f"{serve_under('granian').url}/probe"
    command = ["curl", "-sf", "--noproxy", "*", "--http2-prior-knowledge", "-d", "four", url]
    seen = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (seen["http_version"], seen["size"]) == ("2", 4)
    assert "host" in dict(seen["headers"])


@pytest.mark.parametrize("name", SERVERS)
def test_the_server_stops_cleanly(serve_under, name):
    server = serve_under(name)
    server.send_signal(signal.SIGINT)
    assert server.wait() == 0


def test_an_engine_from_another_package(start_gateway, http, tmp_path):
    (tmp_path / "counting.py").write_text(PLUG_IN)
    details = tmp_path / "counting-1.0.dist-info"
    details.mkdir()
    (details / "METADATA").write_text("Metadata-Version: 2.1\nName: counting\nVersion: 1.0\n")
    (details / "entry_points.txt").write_text(
        "[serve_gateway.engines]\ncounting = counting:CountingEngine\n"
    )
    gateway = start_gateway("--engine", "counting", env={"PYTHONPATH": f"{tmp_path}:{ROOT}"})
    assert http.get(f"{gateway.url}/probe/stream").text.count("data:") == 3
    assert "the plug-in has a connection" in gateway.log
