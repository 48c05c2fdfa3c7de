"""Serve's variables reach the bridge from the real controller and from each real proxy."""

import asyncio

import pytest

from tests.apps.probe import probe
from tests.support.cluster import Cluster, free_port
from tests.support.process import eventually

pytestmark = pytest.mark.slow


def what_the_bridge_reads():
    from gateway.ray_compat.driver.controller import Controller

    async def read():
        controller = await Controller.find()
        return await controller.describe_cluster(), await controller.list_deployments()

    return asyncio.run(read())


def test_variables_of_the_cluster_of_a_node_and_of_an_ingress():
    ports = (free_port(), free_port())
    own_ports = {
        "RAY_SERVE_WORKER_PROXY_HTTP_PORT": str(ports[0]),
        "RAY_SERVE_WORKER_PROXY_GRPC_PORT": str(ports[1]),
    }
    on_the_worker = {
        "num_cpus": 0,
        "resources": {"worker": 1},
        "runtime_env": {"env_vars": {"RAY_SERVE_LLM_ROUTER_HTTP_TIMEOUT": "12"}},
    }
    with Cluster({"RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0"}) as cluster:
        cluster.add_node("127.0.0.2", arguments=['--resources={"worker": 1}'], env=own_ports)
        cluster.start_serve("EveryNode").deploy(probe=probe(ray_actor_options=on_the_worker))
        eventually(lambda: cluster.call(what_the_bridge_reads)[0].proxies.moved, 120, 0.5)
        description, specs = cluster.call(what_the_bridge_reads)
    assert description.proxies.moved == {"127.0.0.2": ports}
    assert (description.options["prefer_node"], description.options["prefer_zone"]) == (False, True)
    assert specs["probe", "Probe"].llm_timeout == 12
