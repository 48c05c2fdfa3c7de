"""The manifests' containers as processes. Only their addresses are moved, to free loopback ports.

tests/slow/test_kuberay.py runs them unchanged, in namespaces.
"""

import signal
import subprocess
import sys

import grpc
import psutil
import pytest

from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.support.cluster import free_port
from tests.support.gateways import TOKEN, status_of
from tests.support.manifests import example, groups, render
from tests.support.pods import PATH, command_of, passes, secret, variables
from tests.support.process import ROOT, Process, environment, eventually

HOST = "127.0.0.1"
PORT_VARIABLES = {
    8000: "GATEWAY_PORT",
    8266: "GATEWAY_PORT",
    9000: "GATEWAY_GRPC_PORT",
    9901: "GATEWAY_ADMIN_PORT",
}


class Container(Process):
    def __init__(self, spec, pod, objects, folder, ports, env):
        self._spec = spec
        self.ports = {port: free_port() for port in ports}
        self.env = env | variables(spec, pod, objects, folder) | {"PATH": PATH}
        self.env |= {PORT_VARIABLES[port]: str(moved) for port, moved in self.ports.items()}
        command = command_of(spec)
        without_init = command[command.index("--") + 1 :]
        super().__init__(without_init, folder / f"{spec['name']}.log", self.env)

    def passes(self, probe):
        return passes(self._spec, probe, HOST, self.ports)

    def url(self, path):
        return f"http://{HOST}:{self.ports[8000]}{path}"

    def is_healthy(self):
        check = [sys.executable, ROOT / "deploy/docker/healthcheck.py"]
        return subprocess.run(check, env=self.env, capture_output=True).returncode == 0


def start_sidecar(name, group, cluster, folder, ports):
    pod = groups(example(name)["RayService"])[group]["template"]["spec"]
    objects = [
        secret("gateway-token", token=TOKEN),
        secret("ray-token", auth_token=cluster.env["RAY_AUTH_TOKEN"]),
        {"kind": "ConfigMap", "metadata": {"name": "quickstart"}, "data": {}},
    ]
    env = {name: value for name, value in cluster.env.items() if not name.startswith("RAY_AUTH")}
    env["GATEWAY_ADDRESS"] = cluster.address
    return Container(pod["initContainers"][0], pod, objects, folder, ports, env)


@pytest.mark.needs("helm")
def test_the_charts_pod_serves_through_the_examples_bridge_and_drains(cluster, http, tmp_path):
    with start_sidecar("two-bridges.yaml", 0, cluster, tmp_path, [8266]) as bridge:
        bridge.wait_for(lambda: bridge.passes("livenessProbe"))
        chart = render(bridges=[f"{HOST}:{bridge.ports[8266]}"], **{"token.value": TOKEN})
        pod = chart["Deployment"]["spec"]["template"]["spec"]
        objects, ports = [chart["Secret"], chart["ConfigMap"]], [8000, 9000, 9901]
        with Container(pod["containers"][0], pod, objects, tmp_path, ports, environment()) as pod:
            pod.wait_for(lambda: pod.passes("readinessProbe"))
            assert pod.passes("startupProbe") and pod.passes("livenessProbe") and pod.is_healthy()
            replica = http.get(pod.url("/probe")).json()["pid"]

            first, last = map(int, bridge.env["GATEWAY_LINK_PORTS"].split("-"))
            (worker,) = pod.descendants("gateway.worker.main")
            dialled = {each.raddr.port for each in worker.net_connections() if each.raddr}
            offered = psutil.Process(replica).net_connections()
            (link,) = dialled & {each.laddr.port for each in offered if not each.raddr}
            assert first <= link <= last

            pod.send_signal(signal.SIGTERM)
            eventually(lambda: not pod.passes("readinessProbe"))
            assert status_of(pod.url("/probe")) == 200
            assert pod.passes("livenessProbe")
            assert pod.wait() == 0
            assert not pod.is_healthy()


def test_the_examples_sidecar_passes_its_own_probes_and_kuberays(cluster, http, tmp_path):
    with start_sidecar("sidecar.yaml", 1, cluster, tmp_path, [8000, 9000, 9901]) as sidecar:
        sidecar.wait_for(lambda: sidecar.passes("readinessProbe"))
        assert sidecar.passes("livenessProbe")
        assert http.get(sidecar.url("/-/healthz")).text == "success"
        assert http.get(sidecar.url("/probe")).json()["app"] == "probe"


@pytest.mark.parametrize(("age", "reconnects"), [("1s", True), ("5m", False)])
def test_grpc_clients_reconnect_at_the_maximum_age_and_lose_no_call(start_gateway, age, reconnects):
    gateway = start_gateway(config={"limits": {"grpc_connection_age": age}})
    (worker,) = gateway.workers()
    options = {"metadata": [("application", "probe")], "timeout": 60}
    clients = set()

    with grpc.insecure_channel(gateway.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        echo = EchoStub(channel)
        outlasts_the_age = echo.Unary.future(Note(text="sleep", count=2500), **options)
        while not outlasts_the_age.done():
            assert echo.Unary(Note(text="sleep", count=50), **options).count == 50
            connections = worker.net_connections()
            clients |= {c.raddr for c in connections if c.laddr.port == gateway.grpc_port}
        assert outlasts_the_age.result().count == 2500

    assert (len(clients - {()}) > 1) == reconnects
