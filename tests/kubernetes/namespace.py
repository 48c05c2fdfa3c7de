"""One namespace of the cluster in KUBECONFIG, for kubectl, Helm and the manual's commands."""

import contextlib
import json
import os
import secrets
import shlex
import subprocess
import sys
from pathlib import Path

import gateway
from tests.support.authority import Authority
from tests.support.manifests import CHART, kubectl, walkthrough
from tests.support.process import ROOT, eventually

HERE = Path(__file__).parent
REGISTRY = os.getenv("REGISTRY", "docker.io/library")
IMAGE, TAG = f"{REGISTRY}/serve-gateway", gateway.__version__
# So that everything fits on one small node.
SMALL = "--set=resources.requests.cpu=20m"
SERVED = {"http OK", "grpc OK"}
REFUSED = {"http 401", "grpc UNAUTHENTICATED"}
PATIENCE = 300


def wait(check):
    return eventually(check, timeout=PATIENCE, interval=1)


def is_ready(pod):
    conditions = pod["status"].get("conditions", ())
    return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)


def name_of(thing):
    return thing["metadata"]["name"]


class Namespace:
    def __init__(self, folder):
        self.name, self.folder = f"gateway-test-{secrets.token_hex(3)}", folder
        config = folder / "kubeconfig"
        config.touch(0o600)
        config.write_text(kubectl("config", "view", "--raw", "--minify", "--flatten"))
        self._env = os.environ | {"KUBECONFIG": str(config), "REGISTRY": REGISTRY}
        for name in ("deploy", "examples"):
            (folder / name).symlink_to(ROOT / name)
        self._authority = Authority(folder)
        self._authority.issue("tls")
        self.kubectl("config", "set-context", "--current", f"--namespace={self.name}")
        self.kubectl("create", "namespace", self.name)
        wait(lambda: self.get("serviceaccounts"))

    def run(self, *command, input=None):
        options = {"env": self._env, "cwd": self.folder, "text": True, "capture_output": True}
        result = subprocess.run([*map(str, command)], input=input, timeout=900, **options)
        if result.returncode:
            raise ValueError(result.stdout + result.stderr)
        return result.stdout

    def start(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(command, env=self._env, text=True, **pipes)

    def kubectl(self, *arguments, input=None):
        return self.run("kubectl", *arguments, input=input)

    def get(self, kind, selector=""):
        return json.loads(self.kubectl("get", kind, f"--selector={selector}", "-o=json"))["items"]

    def one(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "-o=json"))

    def apply(self, *objects, options=()):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return self.kubectl("apply", *options, "-f", "-", input=text)

    def upgrade(self, *arguments, release="gateway", chart=CHART, **values):
        """Installs or upgrades a release, and keeps the values that it has."""
        given = [f"--set-json={name}={json.dumps(value)}" for name, value in values.items()]
        usual = ["--install", "--reset-then-reuse-values", f"--set=image.repository={IMAGE}", SMALL]
        return self.run("helm", "upgrade", release, chart, *usual, *given, *arguments)

    def follow(self, heading, number):
        """Runs one block of commands of the manual, as it is written but for the CPU request."""
        prelude = f"""
            python() {{ {shlex.quote(sys.executable)} "$@"; }}
            helm() {{ [ "$1" = test ] || set -- "$@" {SMALL}; command helm "$@"; }}
        """
        return self.run("bash", "-euo", "pipefail", "-c", prelude + walkthrough(heading)[number])

    def pods(self, selector):
        """Those that have not been told to stop."""
        return [p for p in self.get("pods", selector) if "deletionTimestamp" not in p["metadata"]]

    def wait_for_ready(self, selector, count):
        wait(lambda: sum(map(is_ready, self.pods(selector))) == count)

    def start_client(self):
        container = {"name": "client", "image": f"{IMAGE}:{TAG}", "command": ["sleep", "7200"]}
        spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
        metadata = {"name": "client", "labels": {"app": "client"}}
        self.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        self.wait_for_ready("app=client", 1)

    @contextlib.contextmanager
    def load(self, host, key="", tls=False):
        """Yields a dictionary, which has the count of each outcome once the block has ended."""
        program = ["/opt/gateway/bin/python", "-c", (HERE / "client.py").read_text()]
        arguments = [host, key, self._authority.ca.read_text() if tls else ""]
        outcomes = {}
        with self.start("kubectl", "exec", "-i", "client", "--", *program, *arguments) as client:
            assert client.stdout.readline() == "begun\n"
            yield outcomes
            client.stdin.close()
            outcomes.update(json.loads(client.stdout.read()))

    def ask(self, host, key="", tls=False):
        """The outcomes of a few requests."""
        with self.load(host, key, tls) as outcomes:
            pass
        return set(outcomes)

    @contextlib.contextmanager
    def no_request_fails(self, host, key="", tls=False):
        with self.load(host, key, tls) as outcomes:
            yield
        print(outcomes)
        assert set(outcomes) == SERVED, outcomes

    @contextlib.contextmanager
    def only_open_requests_fail(self, host, key="", tls=False):
        """Each of the client's three senders has one request open at most."""
        with self.load(host, key, tls) as outcomes:
            yield
        print(outcomes)
        assert sum(n for outcome, n in outcomes.items() if outcome not in SERVED) <= 3, outcomes
        assert self.ask(host, key, tls) == SERVED

    def describe(self):
        """For the report of a failed test."""
        parts = [self.kubectl("get", "pods", "-o=wide")]
        parts.append(self.kubectl("get", "events", "--field-selector=type=Warning")[-3000:])
        for pod in self.get("pods"):
            with contextlib.suppress(ValueError):
                options = ["--all-containers", "--prefix", "--tail=15"]
                parts.append(self.kubectl("logs", name_of(pod), *options))
        return "\n".join(parts)

    def delete(self):
        self.kubectl("delete", "namespace", self.name, "--wait=false")
        self.kubectl("delete", "deployments,pods", "--all", "--grace-period=1", "--wait=false")
