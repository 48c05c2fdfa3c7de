"""What the API server and its controllers make of the chart and the examples. No container runs."""

import pytest

from tests.kubernetes.namespace import name_of, wait
from tests.support.manifests import CHART, EXAMPLES, VALUES, chart_at, example, groups, render

pytestmark = pytest.mark.kubernetes

EVERYTHING = ["--values", VALUES / "first-release.yaml", "--values", VALUES / "later.yaml"]
CUSTOM_KINDS = {"HTTPRoute", "GRPCRoute", "PodMonitor", "PrometheusRule"}
UNSCHEDULED = ["--no-hooks", "--set=nodeSelector.pool=none"]


def submit(namespace, *objects):
    strictly = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    namespace.apply(*objects, options=strictly)


def as_pod(template):
    metadata = template["metadata"] | {"name": "pod"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def pods_of(namespace, release):
    return {name_of(pod) for pod in namespace.pods(f"app.kubernetes.io/instance={release}")}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_examples_pods_and_other_objects_are_accepted(namespace, name):
    objects = example(name)
    pods = [as_pod(group["template"]) for group in groups(objects.pop("RayService"))]
    submit(namespace, *objects.values(), *pods)


def test_turning_autoscaling_on_keeps_the_pods(namespace):
    namespace.upgrade(*UNSCHEDULED, release="four", replicas=4, **{"autoscaling.enabled": False})
    wait(lambda: len(pods_of(namespace, "four")) == 4)
    pods = pods_of(namespace, "four")
    # The second upgrade finds an autoscaler, and must not drop the number either.
    for _ in range(2):
        namespace.upgrade(*UNSCHEDULED, release="four", **{"autoscaling.enabled": True})
        assert namespace.one("deployment", "four")["spec"]["replicas"] == 4
        assert pods_of(namespace, "four") == pods


def test_a_release_goes_to_zero_and_back(namespace):
    for replicas in (1, 0, 2):
        namespace.upgrade(*UNSCHEDULED, release="zero", replicas=replicas)
        wait(lambda replicas=replicas: len(pods_of(namespace, "zero")) == replicas)


def test_the_files_that_no_pod_uses_are_removed(namespace):
    def files():
        return set(map(name_of, namespace.get("configmaps", "app.kubernetes.io/instance=files")))

    for size in (1, 2):
        namespace.upgrade(*UNSCHEDULED, release="files", **{"config.limits.max_queued": size})
    assert len(files()) == 2
    namespace.kubectl("delete", "deployment", "files", "--cascade=foreground")
    namespace.upgrade(*UNSCHEDULED, release="files")
    assert len(files()) == 1


def test_reusing_the_values_of_the_first_chart_is_refused(namespace, tmp_path, pytestconfig):
    namespace.upgrade(
        *UNSCHEDULED, release="old", chart=chart_at("ae35e83", tmp_path, pytestconfig)
    )
    with pytest.raises(ValueError, match="--reset-then-reuse-values"):
        namespace.run("helm", "upgrade", "old", CHART, "--reuse-values")


@pytest.mark.parametrize("values", [[], EVERYTHING], ids=["default", "everything"])
def test_the_chart_is_accepted_and_its_pods_meet_the_restricted_standard(namespace, values):
    """A custom kind is checked if the cluster has its definition."""
    known = {each["spec"]["names"]["kind"] for each in namespace.get("crd")}
    chart = render(*values, f"--namespace={namespace.name}")
    if "ServiceAccount" in chart:
        namespace.apply(chart["ServiceAccount"])
    restricted = "pod-security.kubernetes.io/enforce=restricted"
    namespace.kubectl("label", "--overwrite", "namespace", namespace.name, restricted)
    pod = as_pod(chart["Deployment"]["spec"]["template"])
    submit(namespace, pod, *(chart[kind] for kind in chart.keys() - (CUSTOM_KINDS - known)))
    del pod["spec"]["containers"][0]["securityContext"]
    with pytest.raises(ValueError, match="violates PodSecurity"):
        submit(namespace, pod)
