"""The examples' NetworkPolicies close what they should, and nothing that a gateway needs.

A small cluster enforces no policy, so this has network namespaces for pods, and nftables.

The test submits the Serve configuration to the dashboard, from where KubeRay's operator would.
"""

import contextlib
import secrets
import socket
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.authority import Authority
from tests.support.cluster import scratch_environment, scratch_home
from tests.support.gateways import status_of
from tests.support.manifests import KUBERAY, Image, example, groups, render
from tests.support.network import AGENT_PORTS, MULTI_NODE, Network
from tests.support.network_policy import Member, enforce
from tests.support.pods import PATH, Pod, command_of, secret, terminate, variables
from tests.support.process import ROOT, eventually

pytestmark = [
    pytest.mark.slow,
    pytest.mark.needs("helm", "kubectl", "ip", "nft", "ss", "nsenter", "tini"),
]

KEY = secrets.token_hex(32)


class Operator:
    def __init__(self, network, folder, stack):
        self.network, self._folder, self._stack = network, folder, stack
        authority = Authority(folder)
        cert, key = (Path(path).read_text() for path in authority.issue("gateway"))
        trust = authority.client_context()
        trust.check_hostname = False
        # No connection is kept, so each request comes from the host that the thread is on.
        options = {"verify": trust, "limits": httpx.Limits(max_keepalive_connections=0)}
        self.http = stack.enter_context(httpx.Client(trust_env=False, timeout=120, **options))
        self._env = scratch_environment(folder, PATH=PATH, **MULTI_NODE)
        self._ray_token = secrets.token_hex(32)
        app = {"quickstart.py": (ROOT / "examples/quickstart.py").read_text()}
        self.objects = [
            secret("gateway-token", token=secrets.token_hex(32)),
            secret("ray-token", auth_token=self._ray_token),
            secret("gateway-keys", TEAM_A_KEY=KEY),
            secret("gateway-tls", **{"tls.crt": cert, "tls.key": key}),
            {"kind": "ConfigMap", "metadata": {"name": "quickstart"}, "data": app},
        ]
        self.host, self.client = network.add_host(), network.add_host()
        labels = {"app.kubernetes.io/component": "kuberay-operator"}
        self._members = [Member(self.host, labels, "kuberay-system"), Member(self.client, {})]
        self._policy = None

    def start_pod(self, template, ray_arguments=()):
        spec = template["spec"]
        pod = self._stack.enter_context(Pod(self.network.add_host(), self._folder))
        self._members.append(Member(pod.host, template["metadata"]["labels"]))
        enforce(self._policy, self._members, node=self.network.client)
        # The examples' /tmp/ray. Nodes that share one, and start at once, pick the same socket.
        pod.mount_empty_dir(self._folder / "ray")
        pod.processes, pod.config = {}, None
        for container in (*spec.get("initContainers", ()), *spec["containers"]):
            env = variables(container, spec, self.objects, self._folder)
            if container["image"].startswith("rayproject/"):
                command = ["ray", "start", "--block", f"--num-cpus={cpus(container)}"]
                command += ["--object-store-memory=200000000", *AGENT_PORTS, *ray_arguments]
                env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self._ray_token}
            else:
                command, env = command_of(container), Image.of(container).env | env
                pod.config = env.get("GATEWAY_CONFIG")
            pod.processes[container["name"]] = pod.run(command, self._env | env)
        return pod

    def apply(self, objects):
        self._policy = objects["NetworkPolicy"]
        self.objects += [objects["ConfigMap"]] if "ConfigMap" in objects else []

    def start_ray_service(self, service):
        """Returns the head's pod, then one pod of each worker group."""

        def start(group, *arguments):
            own = [f"--{name}={value}" for name, value in group["rayStartParams"].items()]
            return self.start_pod(group["template"], [*arguments, *own])

        head_group, *worker_groups = groups(service)
        head = start(head_group, "--head", "--dashboard-host=0.0.0.0")
        name = f"{service['metadata']['name']}-head-svc"
        self.network.name(name, head.host)
        ray = head.processes["ray-head"]
        ray.wait_for(lambda: "Ray runtime started" in ray.log, timeout=200)
        workers = [start(group, f"--address={name}:6379") for group in worker_groups]

        with self.host.entered():
            self.http.put(
                f"http://{head.host.ip}:8265/api/serve/applications/",
                json=yaml.safe_load(service["spec"]["serveConfigV2"]),
                headers={"authorization": f"Bearer {self._ray_token}"},
            ).raise_for_status()
        return head, *workers

    def assert_serves(self, pod, via="link"):
        url = f"https://{pod.host.ip}:8000"
        key = {"authorization": f"Bearer {KEY}"}
        eventually(lambda: status_of(f"http://{pod.host.ip}:9901/ready") == 200, timeout=120)
        eventually(lambda: [app["via"] for app in self.status(pod)["applications"]] == [via])
        with self.client.entered():
            eventually(lambda: self.http.get(url, headers=key).status_code == 200, timeout=120)
            assert self.http.get(f"{url}/-/healthz").text == "success"
            assert self.http.get(f"{url}/?name=pod", headers=key).json() == {"hello": "pod"}
            assert self.http.get(url).status_code == 401

    def assert_the_fallback_serves(self, pod):
        path = Path(pod.config)
        config = yaml.safe_load(path.read_text()) | {"apps": {"quickstart": {"via": "proxy"}}}
        path.with_suffix(".new").write_text(yaml.safe_dump(config))
        path.with_suffix(".new").replace(path)
        self.assert_serves(pod, via="fallback")

    def open_ports(self, pod):
        """Those of the pod's ports at which an unrelated pod is let in."""
        with pod.host.entered():
            table = subprocess.check_output(["ss", "-Hltn"], text=True)
        listening = {int(row.split()[3].rpartition(":")[2]) for row in table.splitlines()}
        with self.client.entered():
            return {port for port in listening if accepts(pod.host.ip, port)}

    def status(self, pod):
        return self.http.get(f"http://{pod.host.ip}:9901/status").json()


def cpus(container):
    return container["resources"]["limits"]["cpu"]


def accepts(host, port):
    with contextlib.suppress(ConnectionRefusedError), socket.create_connection((host, port), 30):
        return True
    return False


@pytest.fixture
def operator():
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(scratch_home())
        yield Operator(stack.enter_context(Network()), folder, stack)


def test_only_the_gateways_of_the_sidecar_example_are_open(operator):
    objects = example("sidecar-tls")
    operator.apply(objects)
    head, worker = operator.start_ray_service(objects["RayService"])
    for pod in (head, worker):
        operator.assert_serves(pod)
        assert operator.open_ports(pod) == {8000, 9000}
    # Serve's proxy is there, for the node and the Ray pods alone.
    eventually(lambda: status_of(f"http://{head.host.ip}:8001") == 200)
    assert operator.open_ports(head) == {8000, 9000}
    operator.assert_the_fallback_serves(worker)


def test_only_the_charts_pods_reach_the_two_bridges_example(operator):
    objects = example("two-bridges-tls")
    values = [KUBERAY / "two-bridges.values.yaml", KUBERAY / "two-bridges-tls/values.yaml"]
    chart = render(*(f"--values={path}" for path in values))
    operator.apply(objects | {"ConfigMap": chart["ConfigMap"]})
    gateway = operator.start_pod(chart["Deployment"]["spec"]["template"])
    head, worker, standby = operator.start_ray_service(objects["RayService"])
    operator.network.name(objects["Service"]["metadata"]["name"], standby.host)

    operator.assert_serves(gateway)
    for pod in (head, worker, standby):
        assert operator.open_ports(pod) == set()
    terminate(head.processes["bridge"])
    eventually(lambda: operator.status(gateway)["bridge"] == f"{standby.host.ip}:8266")
    operator.assert_the_fallback_serves(gateway)
