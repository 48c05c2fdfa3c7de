"""The chart and the KubeRay examples are valid, and agree with each other and with the code."""

import kubernetes_validate
import pytest
import yaml

from gateway import __version__, cli
from gateway.config.settings import TOKEN_VARIABLES, Settings
from gateway.supervisor.children import STOP_SECONDS
from gateway.supervisor.main import _EXIT_SECONDS
from tests.support.manifests import (
    CHART,
    EXAMPLES,
    KUBERAY,
    VALUES,
    Image,
    example,
    groups,
    helm,
    render,
)

pytestmark = pytest.mark.needs("helm", "kubectl")

OLDEST_KUBERNETES = "1.29"
EVERYTHING = ["--values", VALUES / "first-release.yaml", "--values", VALUES / "later.yaml"]
CUSTOM_KINDS = {"PodMonitor", "PrometheusRule", "HTTPRoute", "GRPCRoute"}


@pytest.fixture(scope="module")
def default():
    return render()


@pytest.fixture(scope="module")
def everything():
    # The first release's values name that release's image.
    return render(*EVERYTHING, f"--set=image.tag={__version__}")


def pod_of(chart):
    return chart["Deployment"]["spec"]["template"]


def env_of(container):
    return {each["name"]: each.get("value") or each["valueFrom"] for each in container["env"]}


def ports_of(container):
    return {port["name"]: port["containerPort"] for port in container["ports"]}


def validate(manifest):
    kubernetes_validate.validate(manifest, OLDEST_KUBERNETES, strict=True)


def assert_is_understood(container):
    """Nothing complains of a misspelt variable when a pod runs."""
    (command,) = container["args"]
    known = {option.envvar for option in cli.commands.commands[command].params}
    ours = {name for name in env_of(container) if name.startswith("GATEWAY_")}
    assert ours <= {*known, *TOKEN_VARIABLES}
    assert container["image"].partition("@")[0].endswith(f":{__version__}")


def test_helm_lint_passes():
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART)


def test_the_chart_is_valid_kubernetes(default, everything):
    assert set(everything) - set(default) == {
        "Secret",
        "ServiceAccount",
        "Ingress",
        "Ingress/grpc",
        *CUSTOM_KINDS,
    }
    for chart in (default, everything):
        for kind in chart.keys() - CUSTOM_KINDS:
            validate(chart[kind])
        assert_is_understood(pod_of(chart)["spec"]["containers"][0])


def test_every_selector_finds_the_pods_and_every_port_exists(everything):
    pod = pod_of(everything)
    selectors = [
        everything["Service"]["spec"]["selector"],
        everything["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"],
        *(
            everything[kind]["spec"]["selector"]["matchLabels"]
            for kind in ("Deployment", "PodDisruptionBudget", "PodMonitor")
        ),
    ]
    for selector in selectors:
        assert selector and selector.items() <= pod["metadata"]["labels"].items()

    defaults = {option.name: option.default for option in cli.run.params}
    ports = {"http": "port", "grpc": "grpc_port", "admin": "admin_port"}
    assert ports_of(pod["spec"]["containers"][0]) == {k: defaults[v] for k, v in ports.items()}
    assert [p["targetPort"] for p in everything["Service"]["spec"]["ports"]] == ["http", "grpc"]
    assert everything["PodMonitor"]["spec"]["podMetricsEndpoints"][0]["port"] == "admin"
    assert everything["PodMonitor"]["metadata"]["labels"]["release"] == "prometheus"


def test_the_grace_period_outlasts_the_drain(everything):
    assert pod_of(everything)["spec"]["terminationGracePeriodSeconds"] == 45 + 600 + 10


def test_the_configuration_arrives_unchanged(everything):
    text = everything["ConfigMap"]["data"]["gateway.yaml"]
    assert yaml.safe_load(text) == yaml.safe_load(EVERYTHING[1].read_text())["config"]


def test_the_pod_runs_as_the_images_user_and_gets_no_service_variables(default):
    pod = pod_of(default)["spec"]
    assert "{runAsUser}:{runAsGroup}".format(**pod["securityContext"]) == Image("slim").user
    assert pod["enableServiceLinks"] is False


def test_the_autoscaler_or_the_chart_sets_the_replicas_but_not_both(default):
    assert "replicas" not in default["Deployment"]["spec"]
    off = {f"{name}.enabled": False for name in ("autoscaling", "networkPolicy")}
    fixed = render(replicas=3, **off)
    assert fixed["Deployment"]["spec"]["replicas"] == 3
    assert set(default) - set(fixed) == {"HorizontalPodAutoscaler", "NetworkPolicy"}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"bridges": []}, "bridges"),
        ({"bridges": ["no-port"]}, "bridges"),
        ({"drainDelay": "5s"}, "drainDelay"),
        ({"drainDealy": 5}, "drainDealy"),
        ({"resources.limit.memory": "1Gi"}, "'limit'| limit "),
        ({"replicas": 11}, "maxReplicas"),
        ({"token.alt": "old"}, "token.value"),
        ({"image.digest": "latest"}, "digest"),
        ({"fullnameOverride": "My Gateway"}, "fullnameOverride"),
        ({"ingress.paths": ["v1"]}, "paths"),
        ({"grpcRoute.enabled": True}, "grpcRoute.parentRefs"),
        ({"prometheusRule": {"enabled": True, "skip": ["GatewayDwon"]}}, "no alert GatewayDwon"),
        ({"config.kyes": []}, "kyes"),
        ({"config.keys": [{"name": "a", "secret": "in the open"}]}, "secret"),
        ({"config.keys": [{"name": "a"}]}, "secret_env"),
        ({"podAnnotations": {"scrape": True}}, "podAnnotations"),
        ({"service.loadBalancerSourceRanges": ["10.0.0.0/8"]}, "needs service.type"),
        ({"service.externalTrafficPolicy": "Local"}, "needs service.type"),
        ({"config.apps.a.via": "air"}, "via"),
        ({"config.limits.max_queued": "many"}, "max_queued"),
        ({"config.tls": {"cert": "alone"}}, "tls"),
    ],
)
def test_bad_values_are_refused(values, complaint):
    with pytest.raises(ValueError, match=complaint):
        render(**values)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_examples_pods_and_services_are_valid_kubernetes(name):
    objects = example(name)
    for kind in objects.keys() - {"RayService"}:
        validate(objects[kind])
    closed = objects["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"]
    for group in groups(objects["RayService"]):
        validate({"apiVersion": "v1", "kind": "Pod", **group["template"]})
        assert closed.items() <= group["template"]["metadata"]["labels"].items()


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_sidecar_shares_what_a_ray_driver_needs(name):
    service = example(name)["RayService"]
    pods = [group["template"]["spec"] for group in groups(service)]
    with_sidecar = [pod for pod in pods if "initContainers" in pod]
    assert len(with_sidecar) == 2
    for pod in with_sidecar:
        (ray,), (sidecar,) = pod["containers"], pod["initContainers"]
        assert_is_understood(sidecar)
        assert pod["shareProcessNamespace"] is True
        assert pod["enableServiceLinks"] is False
        assert sidecar["restartPolicy"] == "Always"
        assert "startupProbe" not in sidecar, "Ray would not start until it passed"
        assert all(mount in sidecar["volumeMounts"] for mount in ray["volumeMounts"])
        assert {"/tmp/ray", "/dev/shm"} <= {mount["mountPath"] for mount in ray["volumeMounts"]}
        auth = service["spec"]["rayClusterConfig"]["authOptions"]
        assert env_of(sidecar)["RAY_AUTH_TOKEN"]["secretKeyRef"]["name"] == auth["secretName"]


def test_kuberays_own_service_has_only_endpoints_that_serve():
    """KubeRay lists each ready worker, and by default probes it for one of Serve's proxies."""
    service = example("two-bridges.yaml")["RayService"]
    assert yaml.safe_load(service["spec"]["serveConfigV2"])["proxy_location"] == "EveryNode"
    for group in groups(service):
        assert "readinessProbe" not in group["template"]["spec"]["containers"][0]


def test_sidecars_get_grpc_from_kuberays_service_and_time_to_stop():
    objects = example("sidecar.yaml")
    assert "Service" not in objects, "One of our own would list a pending cluster too."
    needed = Settings.drain_delay + Settings.drain_timeout + _EXIT_SECONDS + STOP_SECONDS
    for group in groups(objects["RayService"]):
        pod = group["template"]["spec"]
        assert ports_of(pod["containers"][0])["serve-grpc"] == 9000
        assert pod["terminationGracePeriodSeconds"] >= needed + 30


def test_the_example_without_kuberay_is_valid_kubernetes():
    head, *others = yaml.safe_load_all((KUBERAY.parent / "without-kuberay.yaml").read_text())
    for each in (head, *others):
        validate(each)
    assert_is_understood(head["spec"]["template"]["spec"]["initContainers"][0])


def test_the_two_bridges_values_fit_their_example():
    objects = example("two-bridges.yaml")
    chart = render("--values", KUBERAY / "two-bridges.values.yaml")
    head, *_, standby = (group["template"] for group in groups(objects["RayService"]))
    service = objects["Service"]["spec"]
    assert service["clusterIP"] == "None"
    assert service["selector"].items() <= standby["metadata"]["labels"].items()
    assert not service["selector"].items() <= head["metadata"]["labels"].items()

    port = ports_of(head["spec"]["containers"][0])["bridge"]
    first, last = env_of(head["spec"]["initContainers"][0])["GATEWAY_LINK_PORTS"].split("-")
    allowed = chart["NetworkPolicy"]["spec"]["egress"][1]["ports"]
    assert {"port": int(first), "endPort": int(last)} in allowed
    assert {"port": port} in allowed
