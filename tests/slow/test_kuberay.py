"""The KubeRay examples and the chart, unchanged, with namespaces for pods.

The test plays the operator: it starts containers in the kubelet's order, waits for the probes that
KubeRay waits for, and only then submits the Serve configuration to the dashboard.
"""

import contextlib
import secrets

import httpx
import pytest
import yaml

from tests.support.cluster import scratch_environment, scratch_home
from tests.support.gateways import status_of
from tests.support.manifests import KUBERAY, Image, example, groups, render
from tests.support.network import AGENT_PORTS, MULTI_NODE, Network
from tests.support.pods import PATH, Pod, command_of, passes, secret, terminate, variables
from tests.support.process import ROOT, eventually

pytestmark = [pytest.mark.slow, pytest.mark.needs("helm", "ip", "nsenter", "tini")]

ZONE = {"topology.kubernetes.io/zone": "east"}


class Operator:
    def __init__(self, network, folder, stack):
        self.network, self._folder, self._stack = network, folder, stack
        self.http = stack.enter_context(httpx.Client(trust_env=False, timeout=120))
        self._env = scratch_environment(folder, PATH=PATH, **MULTI_NODE)
        self._ray_token = secrets.token_hex(32)
        app = {"quickstart.py": (ROOT / "examples/quickstart.py").read_text()}
        self.objects = [
            secret("gateway-token", "token", secrets.token_hex(32)),
            secret("ray-token", "auth_token", self._ray_token),
            {"kind": "ConfigMap", "metadata": {"name": "quickstart"}, "data": app},
        ]

    def start_pod(self, spec, ray_arguments=()):
        pod = self._stack.enter_context(Pod(self.network.add_host(), self._folder))
        # The examples' /tmp/ray. Nodes that share one, and start at once, pick the same socket.
        pod.mount_empty_dir(self._folder / "ray")
        pod.specs, pod.processes = {}, {}
        for container in (*spec.get("initContainers", ()), *spec["containers"]):
            env = variables(container, spec, self.objects, self._folder, ZONE)
            if container["image"].startswith("rayproject/"):
                command = ["ray", "start", "--block", f"--num-cpus={cpus(container)}"]
                command += ["--object-store-memory=200000000", *AGENT_PORTS, *ray_arguments]
                env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self._ray_token}
            else:
                command, env = command_of(container), Image.of(container).env | env
            pod.specs[container["name"]] = container
            pod.processes[container["name"]] = pod.run(command, self._env | env)
        return pod

    def start_ray_service(self, service):
        """Returns the head's pod, then one pod of each worker group."""

        def start(group, *arguments):
            own = [f"--{name}={value}" for name, value in group["rayStartParams"].items()]
            return self.start_pod(group["template"]["spec"], [*arguments, *own])

        head_group, *worker_groups = groups(service)
        head = start(head_group, "--head", "--dashboard-host=0.0.0.0")
        name = f"{service['metadata']['name']}-head-svc"
        self.network.name(name, head.host)
        ray = head.processes["ray-head"]
        ray.wait_for(lambda: "Ray runtime started" in ray.log, timeout=200)
        workers = [start(group, f"--address={name}:6379") for group in worker_groups]
        wait_for_probes(head)

        self.http.put(
            f"http://{head.host.ip}:8265/api/serve/applications/",
            json=yaml.safe_load(service["spec"]["serveConfigV2"]),
            headers={"authorization": f"Bearer {self._ray_token}"},
        ).raise_for_status()
        for worker in workers:
            wait_for_probes(worker)
        return head, *workers

    def assert_serves(self, pod, port=8000):
        url = f"http://{pod.host.ip}:{port}"
        eventually(lambda: status_of(url) == 200, timeout=120)
        assert self.http.get(f"{url}/-/healthz").text == "success"
        assert self.http.get(f"{url}/?name=pod").json() == {"hello": "pod"}

    def status(self, pod):
        return self.http.get(f"http://{pod.host.ip}:9901/status").json()


def cpus(container):
    return container["resources"]["limits"]["cpu"]


def wait_for_probes(pod):
    for name, container in pod.specs.items():
        for probe in container.keys() & {"startupProbe", "livenessProbe", "readinessProbe"}:
            pod.processes[name].wait_for(
                lambda c=container, p=probe: passes(c, p, pod.host.ip), 200
            )


@pytest.fixture
def operator():
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(scratch_home())
        yield Operator(stack.enter_context(Network()), folder, stack)


def test_the_sidecar_example_serves_from_every_pod(operator):
    head, worker = operator.start_ray_service(example("sidecar.yaml")["RayService"])
    for pod in (head, worker):
        operator.assert_serves(pod)
        assert [app["via"] for app in operator.status(pod)["applications"]] == ["link"]
    operator.assert_serves(head, port=8001)

    # The kubelet stops a native sidecar last.
    terminate(worker.processes["ray-worker"])
    worker.processes["ray-worker"].wait()
    terminate(worker.processes["gateway"])
    assert worker.processes["gateway"].wait() == 0


def test_the_charts_pod_follows_the_two_bridges_example(operator):
    objects = example("two-bridges.yaml")
    chart = render("--values", KUBERAY / "two-bridges.values.yaml", zone="auto")
    operator.objects.append(chart["ConfigMap"])
    gateway = operator.start_pod(chart["Deployment"]["spec"]["template"]["spec"])
    head, _, standby = operator.start_ray_service(objects["RayService"])
    operator.network.name(objects["Service"]["metadata"]["name"], standby.host)

    wait_for_probes(gateway)
    operator.assert_serves(gateway)
    operator.assert_serves(head)
    eventually(lambda: operator.status(gateway)["bridge"] == f"{head.host.ip}:8266")

    terminate(head.processes["bridge"])
    assert head.processes["bridge"].wait() == 0
    eventually(lambda: operator.status(gateway)["bridge"] == f"{standby.host.ip}:8266")
    operator.assert_serves(gateway)
    assert [app["via"] for app in operator.status(gateway)["applications"]] == ["link"]
