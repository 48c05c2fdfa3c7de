"""The Dockerfile's steps in scratch folders, and the Compose file's services run from the result.

An empty environment stands in for the Python image, and this one for the Ray image. pip needs an
index, or PIP_FIND_LINKS and PIP_NO_INDEX.
"""

import contextlib
import json
import re
import secrets
import shutil
import subprocess
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.support.cluster import scratch_environment, scratch_home
from tests.support.gateways import status_of
from tests.support.manifests import Image, stage
from tests.support.network import MULTI_NODE, Network
from tests.support.pods import PATH, Pod, terminate
from tests.support.process import ROOT, environment, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

TARGETS = ("slim", "ray")


def moved(text, root):
    """The images' own paths, under `root`."""
    return re.sub(r"(?<!\S)(?=/(source|dist|opt/gateway|usr/local/bin)\b)", str(root), text)


def copy(source, destination):
    if source.is_dir():
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, destination, ignore=ignore, dirs_exist_ok=True)
    else:
        destination.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, destination)


def build(root, path, *stages):
    """All the stages share `root`, so copies between them are left out. So is apt."""
    let_in = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
    folder = root
    (root / "usr/local/bin").mkdir(parents=True, exist_ok=True)
    for instruction, argument in (step for name in stages for step in stage(name)):
        argument = moved(argument, root)
        if instruction == "WORKDIR":
            folder = Path(argument)
        elif instruction == "COPY" and not argument.startswith("--from"):
            *sources, destination = argument.split()
            for source in sources:
                assert source.startswith(tuple(let_in)), f".dockerignore hides {source}"
                copy(ROOT / source, folder / destination)
        elif instruction == "RUN" and not argument.startswith("apt-get"):
            env = environment(PATH=path, PYTHONPATH="")
            subprocess.run(argument, shell=True, check=True, cwd=folder, env=env)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    pytest.importorskip("tomllib", reason="the Python image is 3.11 or later")
    roots = {target: tmp_path_factory.mktemp(target) for target in TARGETS}
    venv.create(roots["slim"] / "python", with_pip=True)
    paths = {"slim": f"{roots['slim']}/python/bin:{PATH}", "ray": PATH}
    build(roots["slim"], paths["slim"], "wheel")
    copy(roots["slim"] / "dist", roots["ray"] / "dist")
    with ThreadPoolExecutor() as pool:
        for job in [pool.submit(build, roots[t], paths[t], f"{t}-environment", t) for t in TARGETS]:
            job.result()
    return roots


def test_only_the_ray_image_has_ray_and_neither_runs_as_root(images):
    def finds_ray(target):
        code = "import importlib.util; print(bool(importlib.util.find_spec('ray')))"
        return subprocess.check_output([images[target] / "opt/gateway/bin/python", "-Ic", code])

    assert [finds_ray(target) for target in TARGETS] == [b"False\n", b"True\n"]
    assert Image("slim").user == "10001:10001"
    assert Image("ray").user == "${RAY_USER}" and ("ARG", "RAY_USER=1000") in stage("ray")


class Service:
    """Mounts become copies under `folder`, and the paths that the service is given follow them."""

    def __init__(self, spec, pod, images, folder, env):
        self.pod = pod
        self._env = env | spec.get("environment", {})
        command = spec["command"]
        for mount in spec.get("volumes", ()):
            if mount["type"] == "bind":
                source, target = Path(mount["source"]), Path(f"{folder}{mount['target']}")
                target.parent.mkdir(parents=True, exist_ok=True)
                target.symlink_to(source.resolve(strict=True))
                swap = (mount["target"], str(target))
                command = [word.replace(*swap) for word in command]
                self._env = {name: value.replace(*swap) for name, value in self._env.items()}
        if "build" in spec:
            image, root = Image(spec["build"]["target"]), images[spec["build"]["target"]]
            command = image.entrypoint + (command or image.arguments)
            self._env = image.env | self._env | {"PATH": f"{root}/usr/local/bin:{PATH}"}
            self._health_check = [moved(word, root) for word in image.health_check]
        elif spec["image"].startswith("prom/"):
            command = ["prometheus", *command, f"--storage.tsdb.path={folder}/samples"]
        self.process = pod.run(command, self._env)

    def is_healthy(self):
        return self.pod.run(self._health_check, self._env).wait() == 0


@pytest.mark.needs("docker-compose", "ip", "libuv1", "nsenter", "prometheus", "tini")
def test_the_compose_files_services_serve_and_are_scraped(images):
    read = ["docker-compose", "-f", ROOT / "deploy/compose/compose.yaml", "config", "--format=json"]
    tokens = environment(GATEWAY_TOKEN=secrets.token_hex(), RAY_AUTH_TOKEN=secrets.token_hex())
    specs = json.loads(subprocess.check_output(read, env=tokens))["services"]
    # Grafana is not run.
    assert all(Path(mount["source"]).is_file() for mount in specs.pop("grafana")["volumes"])

    with Network() as network, contextlib.ExitStack() as stack:
        folder = stack.enter_context(scratch_home())
        http = stack.enter_context(httpx.Client(trust_env=False, timeout=60))
        env = scratch_environment(folder, PATH=PATH, PYTHONPATH="", **MULTI_NODE)
        pods, services = {}, {}
        for name in (name for name, spec in specs.items() if "network_mode" not in spec):
            pods[name] = stack.enter_context(Pod(network.add_host(), folder))
            network.name(name, pods[name].host)
        for name, spec in specs.items():
            assert (
                spec.get("network_mode") == spec.get("pid") == {"bridge": "service:ray"}.get(name)
            )
            pod = pods.get(name, pods["ray"])
            services[name] = Service(spec, pod, images, folder, env)

        for name in ("gateway-1", "gateway-2"):
            url = f"http://{pods[name].host.ip}:8000/"
            services["ray"].process.wait_for(lambda url=url: status_of(url) == 200, 240)
            assert http.get(url).json() == {"hello": "world"}
            assert "engine is socketify" in services[name].process.log

        def gateways_ready():
            url = f"http://{pods['prometheus'].host.ip}:9090/api/v1/query?query=gateway_ready==1"
            return status_of(url) == 200 and len(http.get(url).json()["data"]["result"])

        eventually(lambda: gateways_ready() == 2, interval=0.5)

        for service in (services["gateway-1"], services["bridge"]):
            assert service.is_healthy()
            terminate(service.process)
            assert service.process.wait() == 0
            assert not service.is_healthy()
