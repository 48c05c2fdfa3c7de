"""Bad input that only a running cluster can refuse."""

import pytest

from tests.support.gateways import Bridge, Gateway, last_words
from tests.support.packages import install_elsewhere

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "env",
    [{"RAY_AUTH_TOKEN": "another"}, {"RAY_AUTH_TOKEN": ""}, {"RAY_AUTH_MODE": "disabled"}],
    ids=["wrong", "missing", "off"],
)
def test_a_wrong_ray_token(cluster, env):
    sentence = last_words(Bridge(cluster, env=env))
    assert "wants another token" in sentence
    assert "RAY_AUTH_TOKEN" in sentence


def test_a_wrong_gateway_token(cluster, bridge):
    bridge.wait_until_listening()
    gateway = Gateway(cluster.home, bridges=[bridge], env={"GATEWAY_TOKEN": "another"})
    assert "give both ends the same GATEWAY_TOKEN" in last_words(gateway)


def test_another_ray_version(cluster, tmp_path):
    import ray

    other = "2.55.1" if ray.__version__ == "2.58.2" else "2.58.2"
    install_elsewhere(f"ray=={other}", tmp_path)
    path = f"{tmp_path}:{cluster.env['PYTHONPATH']}"
    sentence = last_words(Gateway(cluster.home, cluster=cluster, env={"PYTHONPATH": path}))
    assert f"The cluster runs Ray {ray.__version__}" in sentence
    assert f"this process Ray {other}" in sentence
    assert "use --bridge" in sentence
