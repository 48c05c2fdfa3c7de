"""Reads the Dockerfile, the Helm chart and the KubeRay examples."""

import json
import re
import shlex
import subprocess

import yaml

from tests.support.process import ROOT

CHART = ROOT / "deploy/helm/serve-gateway"
KUBERAY = ROOT / "deploy/kuberay"
TARGET_OF = {"serve-gateway": "slim", "serve-gateway-ray": "ray"}


def helm(*arguments):
    result = subprocess.run(["helm", *map(str, arguments)], text=True, capture_output=True)
    if result.returncode:
        raise ValueError(result.stdout + result.stderr)
    return result.stdout


def render(*arguments, **values):
    """The chart's objects, by kind."""
    for name, value in values.items():
        arguments += ("--set-json", f"{name}={json.dumps(value)}")
    text = helm("template", "gateway", CHART, *arguments)
    return {each["kind"]: each for each in yaml.safe_load_all(text) if each}


def example(name):
    """A KubeRay example's objects, by kind."""
    return {each["kind"]: each for each in yaml.safe_load_all((KUBERAY / name).read_text())}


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
