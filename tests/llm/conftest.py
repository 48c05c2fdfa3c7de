"""One cluster for the tests against the real ray.serve.llm."""

import pytest

from tests.apps import ray_llm
from tests.llm.bucket import bucket
from tests.support.cluster import Cluster
from tests.support.fork_server import PRELOAD_VARIABLE
from tests.support.gateways import Bridge, Gateway


def llm_cluster(env):
    """Importing ray.serve.llm takes 15 s of CPU, so replicas are forks of a process that has."""
    from huggingface_hub.constants import HF_HUB_CACHE

    forks = {
        "HF_HUB_CACHE": HF_HUB_CACHE,  # It is read on import, so no runtime environment can set it.
        PRELOAD_VARIABLE: f"ray.serve.llm ray.serve.llm.ingress {ray_llm.ENGINES}",
        "RAY_worker_register_timeout_seconds": "600",
    }
    return Cluster(ray_llm.OFFLINE | forks | env, arguments=["--num-cpus=32"], fork_workers=True)


@pytest.fixture(scope="session")
def cluster():
    with bucket() as storage, llm_cluster(storage) as cluster:
        yield cluster.start_serve()


@pytest.fixture(scope="session")
def bridge(cluster):
    with Bridge(cluster) as bridge:
        yield bridge
        assert "Traceback" not in bridge.log


@pytest.fixture(scope="session")
def gateway(cluster, bridge):
    """Starts before the applications, so it has to notice them."""
    with Gateway(cluster.home, bridges=[bridge]) as gateway:
        builders = {n: getattr(ray_llm, n) for n in ("plain", "lora", "split", "guarded")}
        cluster.call(_deploy, builders, timeout=900)
        gateway.wait_until_ready().wait_for_apps(builders)
        yield gateway
        assert "Traceback" not in gateway.log


def _deploy(builders):
    from ray import serve

    serve.run_many([serve.RunTarget(build(), name, f"/{name}") for name, build in builders.items()])
