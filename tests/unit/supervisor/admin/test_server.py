"""The admin port itself, in a process with the usual limit on descriptors."""

import contextlib
import resource
import socket
import sys

import httpx
import pytest

from gateway.supervisor.admin import status_command
from tests.support.cluster import free_port
from tests.support.gateways import status_of
from tests.support.process import Process, environment

SERVER = r"""
import asyncio, resource, sys
import yaml
from gateway.supervisor.admin.status import Overview
from gateway.supervisor.admin.server import Admin
from gateway.base import addresses
from gateway.control.records import Snapshot

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
names = yaml.safe_load(r'["whole \ud83d\ude00", "half \ud83d"]')

async def overview():
    return Overview("id", True, False, None, None, Snapshot(), {}, names, 0, [])

async def main():
    await Admin(lambda: True, overview).start(addresses.listen("127.0.0.1", int(sys.argv[1]), ""))
    await asyncio.sleep(120)

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    port, log = free_port(), tmp_path_factory.mktemp("admin") / "log"
    with Process([sys.executable, "-c", SERVER, port], log, environment()) as server:
        server.wait_for(lambda: status_of(f"http://127.0.0.1:{port}/live") == 200)
        yield port
        assert server.log == ""


@pytest.fixture
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize(
    "sent",
    [b"", b"GET /ready HTTP/1.1\r\nhost", b"GET / HTTP/1.1\r\nhost: x\r\n\r\n"],
    ids=["silent", "half a head", "never reads"],
)
def test_1100_idle_connections_keep_no_probe_out(port, many_descriptors, sent):
    with contextlib.ExitStack() as idle:
        for _ in range(1100):
            idle.enter_context(socket.create_connection(("127.0.0.1", port), 30)).sendall(sent)
        ready = httpx.get(f"http://127.0.0.1:{port}/ready", trust_env=False, timeout=30)
        assert ready.text == "ready"


def test_an_escaped_emoji_in_a_name_is_shown(port, capsys):
    answer = httpx.get(f"http://127.0.0.1:{port}/status", trust_env=False, timeout=30)
    assert answer.json()["warnings"] == ["whole \N{GRINNING FACE}", "half \ud83d"]
    assert status_of(f"http://127.0.0.1:{port}/metrics") == 200
    status_command.show("127.0.0.1", port, as_json=False)
    assert "whole \N{GRINNING FACE}\nWarning: half \\ud83d\n" in capsys.readouterr().out
