"""Reads the Dockerfile, the Helm chart and the KubeRay examples."""

import json
import re
import shlex
import subprocess

import yaml

from tests.support.plugin import skip_unless_required
from tests.support.process import ROOT

CHART = ROOT / "deploy/helm/serve-gateway"
KUBERAY = ROOT / "deploy/kuberay"
EXAMPLES = ["sidecar.yaml", "sidecar-tls", "two-bridges.yaml", "two-bridges-tls"]
VALUES = ROOT / "tests/unit/deploy/values"
TARGET_OF = {"serve-gateway": "slim", "serve-gateway-ray": "ray"}


def _output(*command, input=None):
    result = subprocess.run([*map(str, command)], input=input, text=True, capture_output=True)
    if result.returncode:
        raise ValueError(result.stdout + result.stderr)
    return result.stdout


def helm(*arguments, input=None):
    return _output("helm", *arguments, input=input)


def kubectl(*arguments, input=None):
    return _output("kubectl", *arguments, input=input)


def _by_kind(text):
    """The chart's second Ingress is under "Ingress/grpc"."""
    found = {}
    for each in filter(None, yaml.safe_load_all(text)):
        is_second = each["kind"] == "Ingress" and each["metadata"]["name"].endswith("-grpc")
        kind = "Ingress/grpc" if is_second else each["kind"]
        assert kind not in found
        found[kind] = each
    return found


def render(*arguments, chart=CHART, **values):
    """The chart's objects, by kind, without its hooks."""
    for name, value in values.items():
        arguments += ("--set-json", f"{name}={json.dumps(value)}")
    return _by_kind(helm("template", "gateway", chart, "--no-hooks", *arguments))


def chart_at(commit, folder, config):
    """The chart of an earlier commit, from the repository's history."""
    archive = ["git", "-C", ROOT, "archive", "-o", folder / "chart.tar", commit]
    try:
        _output(*archive, CHART.relative_to(ROOT))
    except ValueError as error:
        skip_unless_required(config, f"no history: {error}")
    _output("tar", "-xf", folder / "chart.tar", "-C", folder)
    return folder / CHART.relative_to(ROOT)


def example(name):
    """A KubeRay example's objects, by kind. A folder is a kustomization."""
    path = KUBERAY / name
    if path.is_dir():
        return _by_kind(kubectl("kustomize", "--load-restrictor=LoadRestrictionsNone", path))
    return _by_kind(path.read_text())


def walkthrough(heading):
    """The blocks of commands under a heading of the manual's page on Kubernetes."""
    page = (ROOT / "docs/kubernetes.md").read_text()
    (section,) = re.findall(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", page, re.M | re.S)
    return re.findall(r"^```sh\n(.*?)^```", section, re.M | re.S)


def groups(ray_service):
    """The head's group, then the workers'."""
    cluster = ray_service["spec"]["rayClusterConfig"]
    return [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]


def stage(name):
    """A stage of the Dockerfile, as (instruction, argument) pairs."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    (body,) = re.findall(rf"^FROM \S+ AS {name}\n(.*?)(?=^FROM|\Z)", text, re.M | re.S)
    return re.findall(r"^([A-Z]+) (.*)", body, re.M)


class Image:
    """What a target of the Dockerfile tells a container engine."""

    def __init__(self, target):
        last = dict(stage(target))
        self.user = last["USER"]
        self.env = dict(pair.split("=") for pair in shlex.split(last["ENV"]))
        self.entrypoint = json.loads(last["ENTRYPOINT"])
        self.arguments = json.loads(last["CMD"])
        self.health_check = json.loads(last["HEALTHCHECK"].partition("CMD")[2])

    @classmethod
    def of(cls, container):
        return cls(TARGET_OF[container["image"].partition(":")[0]])
