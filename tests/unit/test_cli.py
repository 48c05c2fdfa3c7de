"""Mistakes on the command line: each gets one sentence, with the remedy."""

import asyncio
import logging
import socket
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from click.testing import CliRunner

from gateway import cli
from gateway.base.errors import UserError
from gateway.bridge.main import check_version
from gateway.config.settings import Settings
from gateway.supervisor.main import run_gateway
from tests.support.cluster import free_port
from tests.support.gateways import COMMAND, Gateway, last_words
from tests.support.process import Process
from tests.unit.stand_in import App, StandInCluster

NOWHERE = f"127.0.0.1:{free_port()}"


def test_no_folder_for_temporary_files(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", lambda: ["/proc"])
    with pytest.raises(UserError, match="mount a writable /tmp, or set TMPDIR"):
        asyncio.run(run_gateway(Settings(port=0, grpc_port=0, admin_port=0)))


def test_the_banner_names_the_address_that_it_listens_on(tmp_path):
    with (
        StandInCluster([App("a", "/", None)]) as cluster,
        Gateway(tmp_path, "--host=0.0.0.0", bridges=[cluster]) as gateway,
    ):
        gateway.wait_for(lambda: "HTTP    http://0.0.0.0:" in gateway.log)


@pytest.mark.parametrize("option", ["--port", "--grpc-port", "--admin-port"])
def test_a_port_in_use(tmp_path, option):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert last_words(Gateway(tmp_path, option, port, bridges=[NOWHERE])) == (
            f"127.0.0.1:{port} is in use; stop what listens there, or choose another port with "
            f"{option}."
        )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["run", "--prot", "1"], "--port"),
        (["run", "--bridge", "nowhere"], "is not HOST:PORT"),
        (["run", "--bridge", NOWHERE, "model:app"], "leave out --bridge"),
        (["bridge", "--host", "0.0.0.0"], "set GATEWAY_TOKEN"),
    ],
)
def test_a_wrong_option(tmp_path, arguments, expected):
    assert expected in last_words(Process([*COMMAND, *arguments], tmp_path / "log"))


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("keys: []", "guarded applications admit nobody"),
        ("jwt: []", "guarded applications admit nobody"),
        (f"keys: [{{name: a, sha256: {'ab' * 32}, expires: 2020-01-01}}]", "The key a expired"),
        (f"keys: [{{name: a, sha256: {'ab' * 32}}}]", None),
        ("apps: {}", None),
    ],
)
def test_check_says_who_is_kept_out(tmp_path, text, warning):
    (file := tmp_path / "gateway.yaml").write_text(text)
    result = CliRunner().invoke(cli.check, [str(file)])
    assert (result.exit_code, result.stdout) == (0, f"{file} is valid.\n")
    assert warning in result.stderr if warning else result.stderr == ""


def test_no_cluster_at_the_address(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    gateway = Gateway(tmp_path, "--address", address, "--cluster-timeout", 0.1)
    assert last_words(gateway).startswith(f"No Ray cluster answers at {address}; start one")


def test_a_web_server_at_the_address(tmp_path):
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as dashboard:
        threading.Thread(target=dashboard.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{dashboard.server_port}"
        sentence = last_words(Gateway(tmp_path, "--address", address, "--cluster-timeout", 0.1))
        dashboard.shutdown()
    assert sentence.startswith(f"No Ray cluster answers at {address}")


def test_an_application_that_is_not_there(tmp_path):
    sentence = last_words(Gateway(tmp_path, "nowhere:app", "--address", "local"))
    assert sentence.startswith("Cannot load nowhere:app (No module named 'nowhere'); name a Serve")


def test_a_ray_that_is_too_old():
    with pytest.raises(UserError, match=r"upgrade the cluster to Ray 2\.44"):
        check_version("2.43.0")


@pytest.mark.parametrize(("version", "warns"), [("2.61.9", False), ("3.0.0.dev0", True)])
def test_an_untested_ray_gets_a_warning(caplog, monkeypatch, version, warns):
    monkeypatch.setattr(logging.getLogger("gateway"), "propagate", True)
    check_version(version)
    assert ("newer than this gateway was tested with" in caplog.text) == warns
