"""A real kube-apiserver, on loopback, accepts the chart and the examples. No pod runs.

It knows the custom kinds only if KUBERNETES_CRDS names a folder that holds their definitions.
"""

import json
import os
import secrets

import httpx
import pytest

from tests.support.authority import Authority
from tests.support.cluster import free_port
from tests.support.manifests import (
    CHART,
    EXAMPLES,
    VALUES,
    example,
    first_chart,
    groups,
    helm,
    kubectl,
    render,
)
from tests.support.process import Process

pytestmark = [pytest.mark.slow, pytest.mark.needs("helm", "kubectl", "kube-apiserver", "etcd")]

FIRST = ["--values", VALUES / "first-release.yaml"]
EVERYTHING = [*FIRST, "--values", VALUES / "later.yaml"]
CUSTOM_KINDS = {
    "HTTPRoute": "httpRoute",
    "GRPCRoute": "grpcRoute",
    "PodMonitor": "podMonitor",
    "PrometheusRule": "prometheusRule",
}
BUILT_IN_ONLY = [f"--set={value}.enabled=false" for value in CUSTOM_KINDS.values()]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The argument that points helm or kubectl at it."""
    folder = tmp_path_factory.mktemp("kubernetes")
    authority, token = Authority(folder), secrets.token_hex(16)
    cert, key = authority.issue("server")
    (folder / "tokens").write_text(f"{token},test,1,system:masters\n")
    store, peer, port = f"http://127.0.0.1:{free_port()}", free_port(), free_port()
    url = f"https://127.0.0.1:{port}"
    etcd = ["etcd", f"--data-dir={folder}/etcd", f"--listen-peer-urls=http://127.0.0.1:{peer}"]
    etcd += [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    options = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "tls-cert-file": cert,
        "tls-private-key-file": key,
        "token-auth-file": folder / "tokens",
        "service-account-issuer": url,
        "service-account-key-file": cert,
        "service-account-signing-key-file": key,
        "service-cluster-ip-range": "10.96.0.0/24",
        # No controller runs that would make a namespace's default account.
        "disable-admission-plugins": "ServiceAccount",
    }
    command = ["kube-apiserver", *(f"--{name}={value}" for name, value in options.items())]
    cluster = {"server": url, "certificate-authority": str(authority.ca)}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))
    here = f"--kubeconfig={folder}/config"
    headers = {"authorization": f"Bearer {token}"}

    with (
        Process(etcd, folder / "etcd.log"),
        Process(command, folder / "server.log") as process,
        httpx.Client(verify=authority.client_context(), headers=headers, trust_env=False) as http,
        pytest.MonkeyPatch.context() as patch,
    ):

        def is_ready():
            try:
                return http.get(f"{url}/readyz").status_code == 200
            except httpx.TransportError:
                return False

        patch.setenv("KUBECACHEDIR", str(folder / "cache"))
        process.wait_for(is_ready)
        if definitions := os.getenv("KUBERNETES_CRDS"):
            kubectl(here, "create", "-f", definitions)
            kubectl(here, "wait", "--for=condition=Established", "crd", "--all")
        yield here


def submit(server, *objects, namespace="default"):
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    strictly = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    kubectl(server, "create", *strictly, f"--namespace={namespace}", "-f", "-", input=text)


def as_pod(template):
    metadata = template["metadata"] | {"name": "pod"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


@pytest.mark.parametrize("values", [[], EVERYTHING], ids=["default", "everything"])
def test_the_chart_is_accepted_and_its_pods_meet_the_restricted_standard(server, values):
    chart = render(*values, *BUILT_IN_ONLY)
    submit(server, *chart.values())

    name = f"restricted-{secrets.token_hex(4)}"
    kubectl(server, "create", "namespace", name)
    kubectl(server, "label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
    pod = as_pod(chart["Deployment"]["spec"]["template"])
    submit(server, pod, namespace=name)
    del pod["spec"]["containers"][0]["securityContext"]
    with pytest.raises(ValueError, match="violates PodSecurity"):
        submit(server, pod, namespace=name)


def test_a_release_of_the_first_chart_upgrades_in_place(server, tmp_path, pytestconfig):
    def deployment():
        return kubectl(server, "get", "deployment/old", "-o=jsonpath={.metadata.uid}{.spec}")

    helm(server, "install", "old", first_chart(tmp_path, pytestconfig), *FIRST, BUILT_IN_ONLY[2])
    before = deployment()
    with pytest.raises(ValueError, match="--reset-then-reuse-values"):
        helm(server, "upgrade", "old", CHART, "--reuse-values")
    helm(server, "upgrade", "old", CHART, "--reset-then-reuse-values")
    assert deployment() == before
    helm(server, "uninstall", "old")


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_examples_pods_and_other_objects_are_accepted(server, name):
    objects = example(name)
    pods = [as_pod(group["template"]) for group in groups(objects.pop("RayService"))]
    submit(server, *objects.values(), *pods)


@pytest.mark.parametrize("kind", [*CUSTOM_KINDS, "RayService"])
def test_a_custom_kind_fits_its_definition(server, kind):
    if kind not in kubectl(server, "get", "crd", "-o=jsonpath={..spec.names.kind}").split():
        pytest.skip(f"KUBERNETES_CRDS has no definition of {kind}")
    sources = map(example, EXAMPLES) if kind == "RayService" else [render(*EVERYTHING)]
    objects = [source[kind] for source in sources]
    submit(server, *objects)
    objects[0]["spec"]["misspelt"] = True
    with pytest.raises(ValueError, match="unknown field"):
        submit(server, objects[0])
