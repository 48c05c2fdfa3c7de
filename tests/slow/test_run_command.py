"""`gateway run` with something to deploy, from a user's own folder."""

import os
import re
import subprocess
import sys

import httpx
import psutil
import pytest
import ray

from tests.support.cluster import scratch_home
from tests.support.gateways import Gateway, wait_until_gone
from tests.support.packages import uv
from tests.support.process import ROOT, eventually

pytestmark = pytest.mark.slow

APPLICATION = """
import logging
from ray import serve

@serve.deployment(ray_actor_options={"num_cpus": 0}, max_constructor_retry_count=1)
class Model:
    def __init__(self, weights):
        print("printed by the model")
        logging.getLogger("ray.serve").info("logged by the model")
        self.answer = 42 // weights

    def __call__(self):
        return self.answer

    def __del__(self):
        open("cleaned-up", "w").close()

app = Model.bind(1)
broken = Model.bind(0)
"""
CONFIG = "applications: [{name: shop, route_prefix: /shop, import_path: 'model:%s'}]"


@pytest.fixture
def home():
    with scratch_home() as home:
        (home / "model.py").write_text(APPLICATION)
        for name in ("app", "broken"):
            (home / f"{name}.yaml").write_text(CONFIG % name)
        yield home


def run(home, target, *arguments, **options):
    # With `auto`, the test would deploy into any Ray that runs here, or that another test starts.
    ray_runs = any(p.info["name"] == "gcs_server" for p in psutil.process_iter(["name"]))
    address = "local" if ray_runs or "PYTEST_XDIST_WORKER" in os.environ else "auto"
    return Gateway(home, target, "--address", address, *arguments, cwd=home, **options)


def test_a_serve_file_is_deployed_and_its_output_shown(home):
    with run(home, "app.yaml") as gateway:
        gateway.wait_for(lambda: f"curl {gateway.url}/shop" in gateway.log)
        assert httpx.get(f"{gateway.url}/shop", trust_env=False).text == "42"
        for line in ("printed by the model", "logged by the model"):
            eventually(lambda: line in gateway.log)  # noqa: B023
        assert not re.search(r"INFO .* (controller|proxy) ", gateway.log), gateway.log

        children = gateway.descendants()
        gateway.popen.kill()
        wait_until_gone(children)


@pytest.mark.parametrize("target", ["model:broken", "broken.yaml"])
def test_a_failing_constructor_shows_its_traceback(home, target):
    with run(home, target) as gateway:
        assert gateway.wait(180) == 1
        assert "self.answer = 42 // weights" in gateway.log
        assert "ZeroDivisionError" in gateway.log
        assert gateway.log.endswith("failed to deploy; correct the error above.\n")


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """An environment with the built wheel and only what it asks for."""
    folder = tmp_path_factory.mktemp("installed")
    uv("build", "--wheel", "--out-dir", folder, ROOT)
    uv("venv", "--seed", "--python", sys.executable, folder / "venv")
    pins = ["--constraint", ROOT / "constraints.txt", f"ray=={ray.__version__}"]
    uv("pip", "install", "--python", folder / "venv", *pins, *folder.glob("*.whl"))
    return folder / "venv/bin"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_gateway_runs_outside_the_checkout(venv, home, source):
    if source == "git":
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        for arguments in (
            ["uninstall", "--yes", "serve-gateway"],
            ["install", f"git+file://{ROOT}"],
        ):
            subprocess.run([venv / "pip", "-q", *arguments], check=True, cwd=home, env=variables)
    outside = {
        "command": [venv / "gateway"],
        "env": {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""},
    }
    with run(home, "model:app", "--address", "local", **outside) as gateway:
        gateway.wait_for(lambda: "curl " in gateway.log, 240)
        assert httpx.get(gateway.url, trust_env=False).text == "42"
        assert "through Serve's proxy" not in gateway.log
        gateway.popen.terminate()
        assert gateway.wait() == 0
        assert (home / "cleaned-up").exists()
