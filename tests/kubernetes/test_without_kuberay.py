"""The chart in front of plain Deployments of Ray."""

import json

import pytest

from tests.kubernetes.namespace import is_ready, name_of, wait

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(900)]


def test_the_walkthrough_serves(namespace):
    assert "gateway serves." in namespace.follow("Without KubeRay", 0)
    fetch = "import urllib.request as u; print(u.urlopen('http://gateway:8000/').read().decode())"
    answer = namespace.kubectl("exec", "deploy/quickstart-workers", "--", "python", "-c", fetch)
    assert json.loads(answer) == {"hello": "world"}


def test_a_bridge_that_cannot_see_the_raylet_is_not_ready_and_says_why(namespace):
    namespace.kubectl("delete", "deployments", "gateway", "quickstart-workers")
    apart = {"spec": {"template": {"spec": {"shareProcessNamespace": False}}}}
    namespace.kubectl("patch", "deploy/quickstart-head", "--patch", json.dumps(apart))

    def running_head():
        pods = namespace.pods("ray.io/node-type=head")
        pods = [pod for pod in pods if not pod["spec"]["shareProcessNamespace"]]
        return next((pod for pod in pods if pod["status"]["phase"] == "Running"), None)

    head = name_of(wait(running_head))
    wait(lambda: "set shareProcessNamespace" in namespace.kubectl("logs", head, "-c", "bridge"))
    probe = running_head()["spec"]["initContainers"][0]["readinessProbe"]["exec"]["command"]
    with pytest.raises(ValueError, match="Neither a gateway nor a bridge answers"):
        namespace.kubectl("exec", head, "-c", "bridge", "--", *probe)
    assert not is_ready(running_head())
