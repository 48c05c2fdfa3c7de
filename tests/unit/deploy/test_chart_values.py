"""Each value arrives where Kubernetes reads it, and earlier values files mean what they meant."""

import runpy
import shutil
import subprocess

import pytest
import yaml

from gateway import __version__
from gateway.config.load import load
from tests.support.manifests import CHART, VALUES, chart_at, helm, render
from tests.support.process import ROOT

pytestmark = pytest.mark.needs("helm")

FIRST = ["--values", VALUES / "first-release.yaml"]
BOTH = [*FIRST, "--values", VALUES / "later.yaml"]
ROUTES = ",".join(f"{p}Route.enabled=true,{p}Route.parentRefs[0].name=a" for p in ("http", "grpc"))
INGRESSES = "ingress.enabled=true,grpcIngress.enabled=true"
GIVEN = yaml.safe_load((VALUES / "later.yaml").read_text())


@pytest.fixture(scope="module")
def chart():
    return render(*BOTH)


def pod_of(chart):
    return chart["Deployment"]["spec"]["template"]["spec"]


def limits_of(chart):
    return pod_of(chart)["containers"][0]["resources"].get("limits", {})


def test_the_charts_copies_are_current():
    for name, text in runpy.run_path(CHART.parent / "update_chart.py")["files"]().items():
        is_current = (CHART / name).read_text() == text
        assert is_current, f"{name} is stale; run: python deploy/helm/update_chart.py"


@pytest.mark.parametrize(
    ("commit", "values"),
    [("ae35e83", FIRST), ("ae35e83", ["--set", "resources.limits.memory=1Gi"]), ("6aebddf", BOTH)],
)
def test_an_earlier_charts_values_render_the_same(commit, values, tmp_path, pytestconfig):
    """But for how the file reaches the pods, the rule that admits `helm test`, and new alerts."""
    now = render(*values, reloadConfig=True)
    earlier = chart_at(commit, tmp_path, pytestconfig)
    # The version is in the labels and in the image's default tag.
    about = yaml.safe_load((earlier / "Chart.yaml").read_text()) | {"appVersion": __version__}
    (earlier / "Chart.yaml").write_text(yaml.safe_dump(about))
    then = render(*values, chart=earlier)
    rules = now["NetworkPolicy"]["spec"]["ingress"]
    rules[:] = [rule for rule in rules if "serve-gateway-test" not in str(rule)]
    for chart in (now, then):
        chart.get("PrometheusRule", {}).pop("spec", None)
    assert now == then


def test_a_change_of_the_file_replaces_the_pods_unless_they_reload_it():
    def pod(size, **values):
        return pod_of(render(config={"limits": {"max_queued": size}}, **values))

    assert pod(1) != pod(2)
    assert pod(1, reloadConfig=True) == pod(2, reloadConfig=True)


def test_clusters_take_the_place_of_bridges():
    clusters = [{"name": "a", "bridges": ["a:1", "b:2"]}, {"name": "c", "bridges": ["c:3"]}]
    chart = render(config={"clusters": clusters}, **{"networkPolicy.linkPorts": "10-20"})
    assert "GATEWAY_BRIDGE" not in str(pod_of(chart))
    allowed = chart["NetworkPolicy"]["spec"]["egress"][1]["ports"]
    assert [each["port"] for each in allowed] == [10, 1, 2, 3, 8000, 9000]


def test_a_minimum_of_pods_service_labels_and_no_pods():
    values = {"podDisruptionBudget.minAvailable": "50%", "service.labels": {"lb": "inner"}}
    chart = render(replicas=0, **values)
    assert chart["PodDisruptionBudget"]["spec"]["minAvailable"] == "50%"
    assert "maxUnavailable" not in chart["PodDisruptionBudget"]["spec"]
    assert chart["Service"]["metadata"]["labels"]["lb"] == "inner"
    assert chart["Deployment"]["spec"]["replicas"] == 0
    assert "HorizontalPodAutoscaler" not in chart


@pytest.mark.parametrize(
    ("values", "collide"),
    [
        (ROUTES, True),
        (f"{ROUTES},httpRoute.hostnames={{a}}", True),
        (f"{ROUTES},httpRoute.hostnames={{a}},grpcRoute.hostnames={{b}}", False),
        (INGRESSES, True),
        (f"{INGRESSES},grpcIngress.paths={{/shop.Orders}}", False),
        (f"{INGRESSES},grpcIngress.hosts={{b}}", False),
    ],
)
def test_the_notes_say_when_http_and_grpc_collide(values, collide):
    output = helm("install", "gateway", CHART, "--dry-run=client", "--set", values)
    assert ("Give each its own" in output) == collide


@pytest.mark.parametrize(
    "config",
    [
        {"tls": "Off"},
        {"tls": False},
        {"keys": [{"name": 7, "sha256": "a" * 64, "burst": "10", "requests_per_second": "1e3"}]},
        {"apps": {"a": {"cors": {"origins": ["https://example.com"], "credentials": "yes"}}}},
    ],
)
def test_the_chart_takes_the_spellings_that_the_gateway_takes(config, tmp_path):
    path = tmp_path / "gateway.yaml"
    path.write_text(render(config=config)["ConfigMap"]["data"]["gateway.yaml"])
    assert yaml.safe_load(path.read_text()) == config
    load(path)


@pytest.mark.parametrize(
    "path", ["examples/gateway.yaml", "tests/unit/config/data/gateway-v1.yaml"]
)
def test_the_chart_takes_the_sample_configurations(path):
    config = yaml.safe_load((ROOT / path).read_text())
    assert yaml.safe_load(render(config=config)["ConfigMap"]["data"]["gateway.yaml"]) == config


def test_a_disabled_chart_is_empty():
    assert render(*BOTH, enabled=False) == {}


def test_a_parent_chart_can_have_it_twice_and_switch_one_off(tmp_path):
    shutil.copytree(CHART, tmp_path / "charts/serve-gateway")
    ours = {"name": "serve-gateway", "version": "*"}
    uses = [ours | {"alias": name, "condition": f"{name}.enabled"} for name in ("a", "b")]
    parent = {"apiVersion": "v2", "name": "parent", "version": "1.0.0", "dependencies": uses}
    (tmp_path / "Chart.yaml").write_text(yaml.safe_dump(parent))

    def deployments(settings):
        objects = yaml.safe_load_all(helm("template", "ml", tmp_path, "--set", settings))
        return [each["metadata"]["name"] for each in objects if each["kind"] == "Deployment"]

    assert deployments("a.nameOverride=a,b.nameOverride=b") == ["ml-a", "ml-b"]
    assert deployments("a.enabled=false") == ["ml"]


def test_names_and_labels(chart):
    names = {kind: each["metadata"]["name"] for kind, each in chart.items()}
    own = {"Secret": "ours", "ServiceAccount": "caller", "Ingress/grpc": "front-grpc"}
    own["ConfigMap"] = pod_of(chart)["volumes"][0]["configMap"]["name"]
    assert names == dict.fromkeys(chart, "front") | own
    assert own["ConfigMap"].startswith("front-")
    assert chart["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == "front"

    common = {"team": "platform", "cost-centre": "42", "app.kubernetes.io/name": "edge"}
    for each in chart.values():
        assert common.items() <= each["metadata"]["labels"].items()
    on_pods = chart["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert (common | {"team": "ml"}).items() <= on_pods.items()


def test_the_pod(chart):
    pod = pod_of(chart)
    gateway, *others = pod["containers"]
    assert gateway["image"] == f"example.com/serve-gateway:0.1.0@{GIVEN['image']['digest']}"
    assert gateway["envFrom"] == GIVEN["envFrom"]
    assert others == GIVEN["extraContainers"]
    assert pod["initContainers"] == GIVEN["extraInitContainers"]
    assert pod["priorityClassName"] == GIVEN["priorityClassName"]

    ours, theirs = pod["topologySpreadConstraints"]
    assert ours["labelSelector"] == chart["Deployment"]["spec"]["selector"]
    assert theirs == GIVEN["topologySpreadConstraints"][1]


def test_security_contexts_are_merged_with_the_defaults(chart):
    pod = pod_of(chart)
    assert "runAsUser" not in pod["securityContext"]
    assert {"fsGroup": 2000, "runAsNonRoot": True}.items() <= pod["securityContext"].items()
    assert pod["containers"][0]["securityContext"] == {
        "readOnlyRootFilesystem": False,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
    }


def test_the_service_account_is_made_or_borrowed(chart):
    assert chart["ServiceAccount"]["metadata"]["annotations"] == {"role": "reader"}
    assert pod_of(chart)["serviceAccountName"] == "caller"
    assert pod_of(chart)["automountServiceAccountToken"] is True
    assert pod_of(render(serviceAccount={"create": True}))["serviceAccountName"] == "gateway"
    borrowed = render(serviceAccount={"name": "theirs"})
    assert pod_of(borrowed)["serviceAccountName"] == "theirs"
    assert "ServiceAccount" not in borrowed


def test_the_memory_limit_follows_the_workers():
    assert limits_of(render()) == {"memory": "2304Mi"}
    assert limits_of(render(workers=3)) == {"memory": "6400Mi"}
    assert limits_of(render("--set", "resources.limits=null")) == {}


def test_the_service_the_autoscaler_and_the_policy(chart):
    assert GIVEN["service"].items() <= chart["Service"]["spec"].items()
    autoscaler = chart["HorizontalPodAutoscaler"]["spec"]
    assert autoscaler["behavior"] == GIVEN["autoscaling"]["behavior"]
    assert autoscaler["metrics"][0]["containerResource"]["container"] == "gateway"
    assert chart["NetworkPolicy"]["spec"]["ingress"][-1] == {"ports": [{"port": 2020}]}


def test_each_ingress_leads_to_its_port(chart):
    def routes(kind):
        return [
            (rule.get("host"), path["path"], path["backend"]["service"])
            for rule in chart[kind]["spec"]["rules"]
            for path in rule["http"]["paths"]
        ]

    given = GIVEN["ingress"]
    http, grpc = ({"name": "front", "port": {"name": name}} for name in ("http", "grpc"))
    assert routes("Ingress") == [(h, p, http) for h in given["hosts"] for p in given["paths"]]
    assert routes("Ingress/grpc") == [(None, "/", grpc)]
    assert chart["Ingress"]["spec"]["tls"] == given["tls"]
    assert chart["Ingress"]["spec"]["ingressClassName"] == "public"
    assert chart["Ingress/grpc"]["metadata"]["annotations"] == {"note": "grpc"}


def test_each_route_leads_to_its_port(chart):
    given = GIVEN["httpRoute"]
    served, redirected = given["rules"]
    assert chart["HTTPRoute"]["spec"] == {
        "parentRefs": given["parentRefs"],
        "hostnames": given["hostnames"],
        "rules": [served | {"backendRefs": [{"name": "front", "port": 80}]}, redirected],
    }
    assert chart["GRPCRoute"]["spec"]["rules"] == [{"backendRefs": [{"name": "front", "port": 81}]}]


@pytest.mark.needs("promtool")
def test_the_prometheus_rule_has_the_alerts(chart, tmp_path):
    (group,) = yaml.safe_load((ROOT / "deploy/monitoring/alerts.yaml").read_text())["groups"]
    kept = [rule for rule in group["rules"] if rule["alert"] != "GatewayDown"]
    assert chart["PrometheusRule"]["spec"] == {"groups": [group | {"rules": kept}]}
    assert chart["PrometheusRule"]["metadata"]["labels"]["release"] == "prometheus"
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(chart["PrometheusRule"]["spec"]))
    subprocess.run(["promtool", "check", "rules", tmp_path / "rules.yaml"], check=True)
