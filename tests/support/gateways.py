"""`gateway run` and `gateway bridge`, started as a user would start them."""

import contextlib
import itertools
import os
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import yaml

from tests.support.cluster import free_port, scratch_environment
from tests.support.forked import ForkedCommand
from tests.support.process import ROOT, Process, environment, eventually

COMMAND = [sys.executable, "-m", "gateway"]
TOKEN = "a-token-for-tests"
# What a worker's command line contains, today and in earlier releases.
WORKER_MODULES = ("gateway.worker.main", "gateway.process.worker")

_numbers = itertools.count()
_probe = httpx.Client(verify=False, trust_env=False, headers={"connection": "close"})


def status_of(url):
    """None while nothing answers."""
    try:
        return _probe.get(url).status_code
    except httpx.TransportError:
        return None


def last_words(process):
    """The one line with which a process refuses to run. Only its own notes may come before."""
    with process:
        assert process.wait(120) > 0, process.log
    *notes, sentence = process.log.splitlines()
    assert all(" INFO " in note for note in notes), process.log
    return sentence


def wait_until_gone(processes):
    def all_gone():
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                assert process.status() == psutil.STATUS_ZOMBIE, process.cmdline()
        return True

    assert processes
    eventually(all_gone)


def _launcher(command, env, netns, cwd):
    """The tests of `make test` fork the command, unless they need an interpreter set up afresh."""
    is_quick = os.environ.get("PYTEST_CURRENT_TEST", "").startswith(("tests/unit", "tests/e2e"))
    is_plain = command is COMMAND and cwd == ROOT and not netns
    is_read_at_import = any(name.startswith(("PYTHON", "SSL_")) for name in env or ())
    return ForkedCommand if is_quick and is_plain and not is_read_at_import else subprocess.Popen


class Bridge(Process):
    def __init__(
        self, cluster, *arguments, host="127.0.0.1", port=None, env=None, netns=None, cwd=ROOT
    ):
        self.port = port or free_port()
        self.address = f"{host}:{self.port}"
        options = ["--address", cluster.address, "--host", host, "--port", self.port]
        super().__init__(
            [*COMMAND, "bridge", *options, *arguments],
            cluster.home / f"bridge-{next(_numbers)}.log",
            cluster.env | {"GATEWAY_TOKEN": TOKEN} | (env or {}),
            netns,
            cwd,
            _launcher(COMMAND, env, netns, cwd),
        )

    def wait_until_listening(self):
        self.wait_for(lambda: "Listening for gateways" in self.log)
        return self


class Gateway(Process):
    """Follows `bridges`, or joins `cluster` as a sidecar. `config` is a dict, or a file's path.

    With neither it finds or starts Ray by itself, with `folder` as its home.
    """

    def __init__(
        self,
        folder,
        *arguments,
        bridges=(),
        cluster=None,
        config=None,
        env=None,
        host="127.0.0.1",
        port=None,
        netns=None,
        command=COMMAND,
        cwd=ROOT,
    ):
        name = Path(folder) / f"gateway-{next(_numbers)}"
        self.host = host
        self.port, self.grpc_port, self.admin_port = port or free_port(), free_port(), free_port()
        scheme = "https" if isinstance(config, dict) and config.get("tls") else "http"
        self.url = f"{scheme}://{host}:{self.port}"
        self.grpc = f"{host}:{self.grpc_port}"
        self.admin_url = f"http://{host}:{self.admin_port}"
        options = ["--host", host, "--port", self.port, "--grpc-port", self.grpc_port]
        options += ["--admin-host", host, "--admin-port", self.admin_port]
        options += ["--workers", 1, "--drain-delay", 0]
        if cluster is not None:
            options += ["--address", cluster.address]
            variables = cluster.env
        elif not bridges and isinstance(config, dict) and "clusters" in config:
            variables = environment(GATEWAY_TOKEN=TOKEN)
        elif not bridges:
            variables = scratch_environment(Path(folder))
        else:
            options += ["--bridge", ",".join(getattr(b, "address", b) for b in bridges)]
            variables = environment(GATEWAY_TOKEN=TOKEN)
        self.config = config
        if isinstance(config, dict):
            self.config = name.with_suffix(".yaml")
            self.write_config(config)
        if config is not None:
            options += ["--config", self.config]
        super().__init__(
            [*command, "run", *options, *arguments],
            name.with_suffix(".log"),
            variables | (env or {}),
            netns,
            cwd,
            _launcher(command, env, netns, cwd),
        )

    def write_config(self, config):
        draft = self.config.with_suffix(".new")
        draft.write_text(yaml.safe_dump(config))
        os.replace(draft, self.config)

    def wait_until_ready(self):
        self.wait_for(lambda: status_of(f"{self.admin_url}/ready") == 200)
        return self

    def wait_for_route(self, path, status=200):
        eventually(lambda: status_of(self.url + path) == status)

    def wait_for_apps(self, names):
        eventually(lambda: set(names) <= set(_probe.get(f"{self.url}/-/routes").json().values()))

    def workers(self):
        return [worker for module in WORKER_MODULES for worker in self.descendants(module)]
