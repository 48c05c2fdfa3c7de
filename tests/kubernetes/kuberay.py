"""Stands in for KubeRay's operator: turns a RayService into Deployments and Services when asked.

The pods are real, and their containers are the manifest's but for their resources.
"""

import hashlib
import json
import secrets

import yaml

from tests.kubernetes.namespace import HERE, name_of, wait
from tests.support.manifests import KUBERAY, groups

NAME = "quickstart"
SERVE = f"{NAME}-serve-svc"
SERVICER = "ray.serve.generated.serve_pb2_grpc.add_UserDefinedServiceServicer_to_server"
OURS = {"app.kubernetes.io/managed-by": "serve-gateway-tests"}
ANY_FIELDS = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
DEFINITION = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "rayservices.ray.io", "labels": OURS},
    "spec": {
        "group": "ray.io",
        "scope": "Namespaced",
        "names": {"kind": "RayService", "plural": "rayservices"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": ANY_FIELDS}],
    },
}
RAY_VARIABLES = [
    {"name": "RAY_AUTH_MODE", "value": "token"},
    {
        "name": "RAY_AUTH_TOKEN",
        "valueFrom": {"secretKeyRef": {"name": "ray-token", "key": "auth_token"}},
    },
    {"name": "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "value": "120"},  # for a small, busy node
]
# Runs on the head, and ends when KubeRay would move the Services to this cluster.
DEPLOY = """
import pathlib, sys, time, urllib.request, ray
from ray import serve
from ray.serve.scripts import cli

pathlib.Path("/tmp/serve.yaml").write_text(sys.stdin.read())
while not pathlib.Path("/tmp/ray/ray_current_cluster").exists():
    time.sleep(1)
cli(["run", "--address=auto", "--non-blocking", "/tmp/serve.yaml"], standalone_mode=False)
while [app.status for app in serve.status().applications.values()] != ["RUNNING"]:
    time.sleep(1)
while sys.argv[1] == "True":
    try:
        urllib.request.urlopen("http://127.0.0.1:8000/-/healthz")
        break
    except OSError:
        time.sleep(1)
"""


class KubeRay:
    def __init__(self, namespace):
        """Creates the ordinary RayService that a user starts from. No pod runs yet."""
        self._namespace = namespace
        self.cluster = None
        theirs = map(
            name_of, namespace.get("crd", "app.kubernetes.io/managed-by!=serve-gateway-tests")
        )
        assert name_of(DEFINITION) not in theirs, "Use a cluster without KubeRay."
        namespace.apply(DEFINITION, options=["--server-side"])
        namespace.kubectl("wait", "--for=condition=Established", "crd", name_of(DEFINITION))
        namespace.kubectl("create", "configmap", NAME, f"--from-file={NAME}.py={HERE / 'app.py'}")
        token = f"--from-literal=auth_token={secrets.token_hex(32)}"
        namespace.kubectl("create", "secret", "generic", "ray-token", token)
        service = yaml.safe_load((KUBERAY / "rayservice.yaml").read_text())
        service["spec"]["serveConfigV2"] += (
            f"grpc_options: {{grpc_servicer_functions: [{SERVICER}]}}"
        )
        namespace.apply(service)

    def selector(self, group=None):
        return f"ray.io/cluster={self.cluster}" + (f",ray.io/group={group}" if group else "")

    def build(self):
        """Starts a cluster for the RayService as it is now, and moves the Services to it."""
        namespace = self._namespace
        service = namespace.one("rayservice", NAME)
        digest = hashlib.sha256(json.dumps(service["spec"]["rayClusterConfig"]).encode())
        self.cluster = f"{NAME}-{digest.hexdigest()[:5]}"
        head_serves = not service["spec"].get("excludeHeadPodFromServeSvc")
        ports = groups(service)[0]["template"]["spec"]["containers"][0]["ports"]
        deployments = [self._deployment(group, head_serves) for group in groups(service)]
        namespace.apply(self._head_service(f"{self.cluster}-head-svc", ports), *deployments)

        namespace.wait_for_ready(self.selector("head"), 1)
        head = ["exec", "-i", f"deploy/{self.cluster}-head", "-c", "ray", "--"]
        deploy = ["timeout", "400", "python", "-c", DEPLOY, head_serves]
        namespace.kubectl(*head, *deploy, input=service["spec"]["serveConfigV2"])
        namespace.wait_for_ready(self.selector("workers"), 1)

        selector = {"ray.io/cluster": self.cluster, "ray.io/serve": "true"}
        serve_ports = [port for port in ports if port["name"] in ("serve", "serve-grpc")]
        namespace.apply(
            self._head_service(f"{NAME}-head-svc", ports), _service(SERVE, selector, serve_ports)
        )
        wait(lambda: self._serving_clusters() == {self.cluster})

    def delete(self, cluster, outright=False):
        selector = f"--selector=ray.io/cluster={cluster}"
        cascade = "--cascade=orphan" if outright else "--cascade=background"
        for kind in ("deployments", "replicasets"):
            self._namespace.kubectl("delete", kind, selector, cascade)
        self._namespace.kubectl(
            "delete", "pods", selector, f"--grace-period={1 if outright else -1}"
        )

    def _serving_clusters(self):
        slices = self._namespace.get("endpointslices", f"kubernetes.io/service-name={SERVE}")
        endpoints = [each for piece in slices for each in piece["endpoints"] or ()]
        names = [each["targetRef"]["name"] for each in endpoints if each["conditions"]["ready"]]
        return {name[: len(self.cluster)] for name in names}

    def _head_service(self, name, ports):
        selector = {"ray.io/cluster": self.cluster, "ray.io/group": "head"}
        return _service(name, selector, ports, clusterIP="None", publishNotReadyAddresses=True)

    def _deployment(self, group, head_serves):
        name, template = group.get("groupName", "head"), group["template"]
        own = {"ray.io/cluster": self.cluster, "ray.io/group": name}
        serves = str(name != "head" or head_serves).lower()
        labels = template.setdefault("metadata", {}).setdefault("labels", {})
        labels |= own | {"ray.io/is-ray-node": "yes", "ray.io/serve": serves}

        ray = template["spec"]["containers"][0]
        cpus = group["rayStartParams"].get("num-cpus", ray["resources"]["limits"]["cpu"])
        for container in (ray, *template["spec"].get("initContainers", ())):
            container["resources"] = {"requests": {"cpu": "20m"}}
        ray["env"] += RAY_VARIABLES
        start = f"exec ray start --block --num-cpus {cpus} --object-store-memory 100000000"
        if name == "head":
            script = f"{start} --head --include-dashboard false --disable-usage-stats"
        else:
            head = f"{self.cluster}-head-svc"
            script = f"until (: >/dev/tcp/{head}/6379) 2>/dev/null; do sleep 1; done; "
            script += f"{start} --address {head}:6379"
            probe = {"httpGet": {"path": "/-/healthz", "port": 8000}, "timeoutSeconds": 5}
            ray.setdefault("readinessProbe", probe | {"periodSeconds": 2})
        ray["command"] = ["bash", "-c", script]

        metadata = {"name": f"{self.cluster}-{name}", "labels": own}
        spec = {"selector": {"matchLabels": own}, "template": template}
        return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}


def _service(name, selector, ports, **spec):
    ports = [{"name": port["name"], "port": port["containerPort"]} for port in ports]
    spec |= {"selector": selector, "ports": ports}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}
