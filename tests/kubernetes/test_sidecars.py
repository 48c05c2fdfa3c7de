"""A RayService that is patched to have a gateway in every pod, under load that never retries."""

import base64
import hashlib
import json

import pytest
import yaml

from tests.kubernetes.kuberay import NAME, SERVE, KubeRay
from tests.kubernetes.namespace import REFUSED, SERVED, name_of, wait

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(900)]

SECURE = "Keys and TLS for sidecars"


@pytest.fixture(scope="module", autouse=True)
def kuberay(namespace):
    kuberay = KubeRay(namespace)
    namespace.start_client()
    namespace.follow("Sidecars", 0)
    kuberay.build()
    return kuberay


@pytest.fixture
def key(namespace):
    return base64.b64decode(namespace.one("secret", "gateway-keys")["data"]["TEAM_A_KEY"]).decode()


def change_keys(namespace, *more):
    path = namespace.folder / "gateway.yaml"
    config = yaml.safe_load(path.read_text())
    config["keys"][1:] = more
    path.write_text(yaml.safe_dump(config))
    namespace.follow(SECURE, 1)


def test_the_walkthrough_serves_http_and_grpc(namespace):
    assert "link" in namespace.follow("Sidecars", 1)
    wait(lambda: namespace.ask(SERVE) == SERVED)


def test_an_upgrade_loses_no_request_and_the_old_pods_stop_quietly(namespace, kuberay):
    old = kuberay.cluster
    logs = [
        namespace.start("kubectl", "logs", "--follow", "--tail=0", name_of(pod), "-c", "gateway")
        for pod in namespace.pods(kuberay.selector())
    ]
    note = "/spec/rayClusterConfig/headGroupSpec/template/metadata/labels/version"
    change = json.dumps([{"op": "add", "path": note, "value": "two"}])
    with namespace.no_request_fails(SERVE):
        namespace.kubectl("patch", "rayservice", NAME, "--type=json", "--patch", change)
        kuberay.build()
        kuberay.delete(old)
    for log in logs:
        text, _ = log.communicate(timeout=60)
        assert "Stopping" in text
        assert not any(sign in text for sign in ("ERROR", "Traceback", "Waiting for a Ray")), text


def test_without_ray_nothing_hangs_and_a_new_cluster_serves(namespace, kuberay):
    kuberay.delete(kuberay.cluster, outright=True)
    assert namespace.ask(SERVE) == {"http ConnectionRefusedError", "grpc UNAVAILABLE"}
    # The new cluster has keys and TLS, as the next tests need.
    namespace.follow(SECURE, 0)
    namespace.follow(SECURE, 1)
    kuberay.build()
    wait(lambda: namespace.ask(SERVE, tls=True) == REFUSED)


def test_the_walkthrough_of_keys_and_tls(namespace, key):
    assert namespace.ask(SERVE, key, tls=True) == SERVED
    assert not namespace.ask(SERVE, key) & SERVED


def test_keys_change_without_a_new_cluster_and_a_bad_file_is_refused(namespace, kuberay, key):
    pods = namespace.one("rayservice", NAME)["spec"]
    worker = f"deploy/{kuberay.cluster}-workers"
    with namespace.no_request_fails(SERVE, key, tls=True):
        change_keys(namespace, {"name": "new", "sha256": hashlib.sha256(b"new").hexdigest()})
        wait(lambda: namespace.ask(SERVE, "new", tls=True) == SERVED)
        change_keys(namespace, {"nmae": "misspelt"})
        wait(lambda: "was refused" in namespace.kubectl("logs", worker, "-c", "gateway"))
        change_keys(namespace)
        wait(lambda: namespace.ask(SERVE, "new", tls=True) == REFUSED)
    assert namespace.one("rayservice", NAME)["spec"] == pods


def test_a_new_pod_loses_no_request_and_a_lost_one_only_the_open_ones(namespace, kuberay, key):
    workers = kuberay.selector("workers")
    (first,) = namespace.pods(workers)
    with namespace.no_request_fails(SERVE, key, tls=True):
        namespace.kubectl("scale", f"deploy/{kuberay.cluster}-workers", "--replicas=2")
        namespace.wait_for_ready(workers, 2)
    # This pod has every replica.
    with namespace.only_open_requests_fail(SERVE, key, tls=True):
        namespace.kubectl("delete", "pod", name_of(first))
