"""The options that `gateway run` shares with `serve run`, and variables that Kubernetes sets."""

import contextlib
import subprocess

import pytest

from gateway import cli
from gateway.base.errors import UserError
from gateway.config.settings import DeploySettings
from gateway.control.messages import ServeAddresses
from gateway.supervisor.main import Listeners
from tests.support.cluster import free_port
from tests.support.gateways import COMMAND, Gateway, last_words
from tests.support.process import ROOT


def deploy(*arguments):
    return cli._settings(dict(cli.run.make_context("run", list(arguments)).params)).cluster.deploy


def test_serve_runs_options(tmp_path):
    (tmp_path / "env.yaml").write_bytes("\ufeffpip: [a]\r\nworking_dir: old\r\n".encode())
    options = ["--runtime-env", str(tmp_path / "env.yaml"), "--working-dir", "new", "-r"]
    environment = {"pip": ["a"], "working_dir": "new"}
    assert deploy("m:build", "a=1", "b=x=y", *options) == DeploySettings(
        "m:build", {"a": "1", "b": "x=y"}, environment, reload=True
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["m:app", "word"], "write KEY=VALUE"),
        (["m:app", "--runtime-env-json", "{'a': 1}"], "--runtime-env-json does not parse"),
        (["m:app", "--runtime-env-json", "[]"], "must be a mapping"),
        (["m:app", "--runtime-env", "nowhere.yaml"], "Cannot read nowhere.yaml"),
        (["m:app", "--runtime-env", "a", "--runtime-env-json", "{}"], "not both"),
        (["--reload"], "name the application"),
    ],
)
def test_a_mistake_in_them(arguments, expected):
    with pytest.raises(UserError, match=expected):
        deploy(*arguments)


@pytest.mark.parametrize(
    ("arguments", "host"),
    [(["m:app"], "127.0.0.2"), (["m:app", "--host", "127.0.0.1"], "127.0.0.1"), ([], "127.0.0.1")],
)
def test_serves_variable_is_the_default_host_for_what_is_deployed(monkeypatch, arguments, host):
    async def listen(settings):
        with contextlib.closing(Listeners(settings)) as listeners:
            listeners.add(ServeAddresses(http=("", free_port())))  # a file that names no host
            hosts.extend(sock.getsockname()[0] for sock in listeners.http)

    hosts = []
    monkeypatch.setenv("RAY_SERVE_DEFAULT_HTTP_HOST", "127.0.0.2")
    monkeypatch.setattr(cli.supervisor, "run_gateway", listen)
    monkeypatch.setattr(cli.logs, "configure", lambda _: None)
    cli.run.main([*arguments, "--port", "0", "--grpc-port", "0"], standalone_mode=False)
    assert hosts == [host, host]


def test_h_is_help():
    assert "--route-prefix" in subprocess.check_output([*COMMAND, "run", "-h"], cwd=ROOT, text=True)


def test_a_services_address_is_no_port(monkeypatch, capsys):
    monkeypatch.setenv("GATEWAY_PORT", "tcp://10.0.0.1:80")
    monkeypatch.setenv("GATEWAY_GRPC_PORT", "9001")
    settings = cli.settings_from_environment()
    assert (settings.port, settings.grpc_port) == (8000, 9001)
    assert capsys.readouterr().err.startswith("Ignoring GATEWAY_PORT=tcp://10.0.0.1:80")


def test_an_error_in_a_builder_keeps_its_traceback(tmp_path):
    (tmp_path / "model.py").write_text("def build(args):\n    raise ValueError(args['why'])\n")
    with Gateway(tmp_path, "model:build", "why=no", "--address", "local", cwd=tmp_path) as gateway:
        assert gateway.wait(120) == 1
    assert "raise ValueError(args['why'])\nValueError: no\n" in gateway.log
    assert gateway.log.endswith("The builder model:build failed; correct the error above.\n")


def test_a_variable_that_is_no_application(tmp_path):
    (tmp_path / "model.py").write_text("app = 5")
    sentence = last_words(Gateway(tmp_path, "model:app", "--address", "local", cwd=tmp_path))
    assert "name a Serve application as MODULE:VARIABLE" in sentence
