"""The chart in front of a patched RayService, under load that never retries."""

import base64
import hashlib

import pytest

from tests.kubernetes.kuberay import SERVE, KubeRay
from tests.kubernetes.namespace import REFUSED, SERVED, TAG, is_ready, name_of, wait
from tests.support.manifests import chart_at

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(900)]

GATEWAYS = "app.kubernetes.io/name=serve-gateway,app.kubernetes.io/instance=gateway"
URL = f"http://{SERVE}:8000"
KEY = "stays"  # the load's own, which every configuration here accepts


def keys(*secrets):
    return [{"name": s, "sha256": hashlib.sha256(s.encode()).hexdigest()} for s in secrets]


def addresses(namespace, selector=GATEWAYS):
    """Those of stopping pods too."""
    return [ip for pod in namespace.get("pods", selector) if (ip := pod["status"].get("podIP"))]


@pytest.fixture(scope="module", autouse=True)
def kuberay(namespace):
    kuberay = KubeRay(namespace)
    namespace.start_client()
    namespace.follow("Independent pods", 0)
    kuberay.build()
    assert "gateway serves." in namespace.follow("Independent pods", 1)
    return kuberay


def test_the_walkthrough_serves_http_and_grpc(namespace):
    assert namespace.ask("gateway") == SERVED


def test_kuberays_own_service_still_works(namespace):
    fetch = f"import urllib.request as u; print({{u.urlopen('{URL}').read() for _ in range(20)}})"
    assert namespace.kubectl("exec", "client", "--", "python", "-c", fetch) == "{b'hello'}\n"


def test_scaling_and_rolling_lose_no_request(namespace):
    with namespace.no_request_fails("gateway"):
        for replicas in (3, 2):
            namespace.upgrade(
                "--no-hooks", replicas=replicas, **{"autoscaling.maxReplicas": replicas}
            )
            namespace.wait_for_ready(GATEWAYS, replicas)
        before = set(addresses(namespace))
        namespace.kubectl("rollout", "restart", "deploy/gateway")
        wait(lambda: before.isdisjoint(addresses(namespace)))


def test_when_helm_reports_success_every_pod_enforces_the_new_keys(namespace):
    def check(refused, accepted):
        for address in addresses(namespace):
            assert not namespace.ask(address, refused) & SERVED
        assert namespace.ask("gateway", refused) == REFUSED
        assert namespace.ask("gateway", accepted) == SERVED

    with namespace.no_request_fails("gateway", KEY):
        namespace.upgrade("--wait", **{"config.keys": keys(KEY, "old")})
        check(refused="", accepted="old")
        namespace.upgrade("--wait", **{"config.keys": keys(KEY, "new")})
        check(refused="old", accepted="new")


def test_a_bad_file_fails_the_upgrade_and_old_pods_go_on_after_a_restart(namespace):
    bad = {"config.keys": [{"name": "a", "secret_env": "NOT_SET"}]}
    with namespace.no_request_fails("gateway", KEY):
        with pytest.raises(ValueError, match="UPGRADE FAILED"):
            namespace.upgrade("--wait", "--timeout=15s", **bad)
        (new,) = (pod for pod in namespace.pods(GATEWAYS) if not is_ready(pod))
        wait(lambda: "variable that is unset" in namespace.kubectl("logs", name_of(new)))

        old = next(filter(is_ready, namespace.pods(GATEWAYS)))
        namespace.kubectl("delete", "pod", name_of(old), "--wait=false")
        namespace.wait_for_ready(GATEWAYS, 2)
        namespace.run("helm", "rollback", "gateway", "--wait")


def test_a_release_of_an_earlier_chart_upgrades_with_its_values(namespace, tmp_path, pytestconfig):
    earlier = chart_at("6aebddf", tmp_path, pytestconfig)
    # The cluster has only this version's images, and that chart would ask for its own.
    values = {"replicas": 1, "config.keys": keys(KEY), "image.tag": TAG}
    namespace.upgrade("--wait", release="old", chart=earlier, **values)
    wait(lambda: namespace.ask("old", KEY) == SERVED)
    with namespace.no_request_fails("old", KEY):
        namespace.upgrade("--wait", release="old")
    assert namespace.ask("old") == REFUSED
    namespace.run("helm", "uninstall", "old")


def test_the_loss_of_a_ray_pod_fails_only_open_requests(namespace, kuberay):
    with namespace.only_open_requests_fail("gateway", KEY):
        namespace.kubectl("delete", "pods", "-l", kuberay.selector("workers"), "--grace-period=1")
        namespace.wait_for_ready(kuberay.selector("workers"), 1)


def test_without_ray_the_gateways_refuse_and_then_follow_a_new_cluster(namespace, kuberay):
    before = {name_of(pod) for pod in namespace.pods(GATEWAYS)}
    kuberay.delete(kuberay.cluster, outright=True)
    # The client would report a timeout if these hung.
    address = namespace.pods(GATEWAYS)[0]["status"]["podIP"]
    assert namespace.ask(address, KEY) == {"http 503", "grpc UNAVAILABLE"}
    namespace.wait_for_ready(GATEWAYS, 0)
    with pytest.raises(ValueError, match=r"gateway-test.*(?i:failed)"):
        namespace.run("helm", "test", "gateway")

    # The new cluster's bridges encrypt, as the next test needs.
    namespace.follow("Keys and TLS for independent pods", 0)
    kuberay.build()
    namespace.wait_for_ready(GATEWAYS, 2)
    wait(lambda: namespace.ask("gateway", KEY) == SERVED)
    assert {name_of(pod) for pod in namespace.pods(GATEWAYS)} == before


def test_the_walkthrough_of_keys_and_tls(namespace):
    assert "gateway serves." in namespace.follow("Keys and TLS for independent pods", 1)
    key = base64.b64decode(namespace.one("secret", "gateway-keys")["data"]["TEAM_A_KEY"]).decode()
    assert namespace.ask("gateway", key, tls=True) == SERVED
    assert namespace.ask("gateway", tls=True) == REFUSED
    assert not namespace.ask("gateway", key) & SERVED
