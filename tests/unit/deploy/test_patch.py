"""The patch, on RayServices that users might have. tests/kubernetes runs its results."""

import io
import runpy
import sys

import kubernetes_validate
import pytest
import yaml

from tests.support.manifests import KUBERAY, example, groups, walkthrough

FORMS = ["bridges", "sidecar"]


@pytest.fixture
def patch(monkeypatch, capsys):
    main = runpy.run_path(KUBERAY / "patch.py")["main"]

    def patch(service, *arguments):
        monkeypatch.setattr(sys, "argv", ["patch.py", "--image=ours:1", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(yaml.safe_dump(service)))
        main()
        return {each["kind"]: each for each in yaml.safe_load_all(capsys.readouterr().out)}

    return patch


@pytest.fixture
def service():
    """As kubectl prints one that has its own volumes, init container and second worker group."""
    service = example("rayservice.yaml")["RayService"]
    service["metadata"] = {"name": "shop", "namespace": "ml", "resourceVersion": "7"}
    service["status"] = {"serviceStatus": "Running"}
    cluster = service["spec"]["rayClusterConfig"]
    cluster["authOptions"] = {"mode": "token", "secretName": "theirs"}
    cluster["workerGroupSpecs"].append(cluster["workerGroupSpecs"][0] | {"groupName": "gpu"})
    pod = cluster["headGroupSpec"]["template"]["spec"]  # which every group shares
    pod["initContainers"] = [{"name": "fetch", "image": "fetch:1"}]
    pod["volumes"].append({"name": "logs", "emptyDir": {}})
    pod["containers"][0]["volumeMounts"].append({"name": "logs", "mountPath": "/tmp/ray"})
    pod["containers"][0]["env"].append({"name": "RAY_USE_TLS", "value": "1"})
    return service


def sidecars(service):
    pods = {g.get("groupName", "head"): g["template"]["spec"] for g in groups(service)}
    return {name: pod for name, pod in pods.items() if len(pod["initContainers"]) == 2}


@pytest.mark.parametrize(
    ("form", "expected"),
    [("bridges", {"head", "standby"}), ("sidecar", {"head", "workers", "gpu"})],
)
def test_each_sidecar_gets_what_its_own_ray_has(patch, service, form, expected):
    objects = patch(service, form, "--network-policy")
    assert "quickstart" not in str(objects["NetworkPolicy"])
    assert {each["metadata"]["namespace"] for each in objects.values()} == {"ml"}
    closed = objects["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"]
    for group in groups(objects["RayService"]):
        pod = {"apiVersion": "v1", "kind": "Pod", **group["template"]}
        kubernetes_validate.validate(pod, "1.29", strict=True)
        assert closed.items() <= pod["metadata"]["labels"].items()

    pods = sidecars(objects["RayService"])
    assert set(pods) == expected
    for pod in pods.values():
        theirs, ours = pod["initContainers"]
        assert (theirs["name"], ours["image"], pod["shareProcessNamespace"]) == (
            "fetch",
            "ours:1",
            True,
        )
        assert ours["volumeMounts"] == pod["containers"][0]["volumeMounts"]
        mounts = [(each["name"], each["mountPath"]) for each in ours["volumeMounts"]]
        assert mounts[1:] == [("logs", "/tmp/ray"), ("shared-mem", "/dev/shm")]
        env = {each["name"]: each for each in ours["env"]}
        assert env["RAY_AUTH_TOKEN"]["valueFrom"]["secretKeyRef"]["name"] == "theirs"
        assert "RAY_USE_TLS" in env


@pytest.mark.parametrize("form", FORMS)
def test_patching_again_changes_nothing(patch, service, form):
    once = patch(service, form)
    assert patch(once["RayService"], form) == once
    assert "NetworkPolicy" not in once


def test_bridges_leave_serve_as_it_is(patch, service):
    patched = patch(service, "bridges")["RayService"]
    assert patched["spec"]["serveConfigV2"] == service["spec"]["serveConfigV2"]


def test_a_file_reaches_every_gateway_and_is_not_dropped_unnoticed(patch, service, tmp_path):
    file = tmp_path / "gateway.yaml"
    file.write_text("tls: {cert: tls.crt, key: tls.key}")
    objects = patch(service, "sidecar", "--config", file)
    assert objects["ConfigMap"]["data"] == {"gateway.yaml": file.read_text()}
    for pod in sidecars(objects["RayService"]).values():
        assert "GATEWAY_CONFIG" in str(pod["initContainers"][1]["env"])
    assert patch(objects["RayService"], "sidecar", "--config", file) == objects
    with pytest.raises(SystemExit, match="give it again with --config"):
        patch(objects["RayService"], "sidecar")


def test_what_cannot_work_is_refused(patch, service):
    with pytest.raises(SystemExit, match="one RayService"):
        patch({"kind": "List", "items": [service]}, "bridges")
    service["spec"]["serveConfigV2"] += "http_options: {port: 80}"
    with pytest.raises(SystemExit, match="remove the port from http_options"):
        patch(service, "sidecar")
    del service["spec"]["rayClusterConfig"]["authOptions"]["secretName"]
    with pytest.raises(SystemExit, match=r"authOptions\.secretName"):
        patch(service, "bridges")


def test_the_manual_has_the_walkthroughs_that_the_kubernetes_test_runs():
    for form in ("Independent pods", "Sidecars"):
        assert len(walkthrough(form)) == len(walkthrough(f"Keys and TLS for {form.lower()}")) == 2
    assert len(walkthrough("Without KubeRay")) == 1
