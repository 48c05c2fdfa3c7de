"""The bridge's table, fed with a made-up cluster that is too large to run."""

import asyncio
import sys

import pytest
from ray.serve._private.common import (
    DeploymentTargetInfo,
    EndpointInfo,
    ReplicaID,
    RunningReplicaInfo,
)
from ray.serve._private.config import DeploymentConfig
from ray.serve._private.long_poll import LongPollNamespace

from gateway.bridge.controller import deployment_id
from gateway.bridge.installer import Installer
from gateway.bridge.table import Catalog
from gateway.config.settings import ClusterSettings

FIRST = ("app0", "Model")


@pytest.fixture(autouse=True)
def instant_agents(monkeypatch):
    monkeypatch.setattr(Installer, "_start", lambda _, key, agent: setattr(agent, "port", 1))


def replicas(key, count):
    return [
        RunningReplicaInfo(
            replica_id=ReplicaID(f"{key[0]}-{number}", deployment_id(key)),
            node_id="node",
            node_ip="127.0.0.1",
            availability_zone=None,
            actor_name="",
            max_ongoing_requests=5,
        )
        for number in range(count)
    ]


def catalog_of(apps):
    catalog = Catalog(ClusterSettings(), ["secret"], {}, lambda: None)
    keys = [(f"app{number}", "Model") for number in range(apps)]
    view = catalog.watch.view
    view.routes = {key: EndpointInfo(route=f"/{key[0]}") for key in keys}
    view.configs = dict.fromkeys(keys, DeploymentConfig())
    view.replicas = {key: replicas(key, 10) for key in keys}
    make = {"class": "Model", "version": "1", "routes_ingress": False}
    view.description = {"deployments": dict.fromkeys(keys, make), "zones": {}}
    assert len(catalog.refresh()) == 1 + apps * 12
    return catalog


async def announce(catalog, listed, available=True):
    topic = (LongPollNamespace.DEPLOYMENT_TARGETS, deployment_id(FIRST))
    await catalog.watch._apply(FIRST, {topic: DeploymentTargetInfo(available, listed)})
    return catalog.refresh()


def test_one_more_replica_takes_the_same_steps_among_10_and_10000():
    async def count_steps(apps):
        catalog, listed, steps = catalog_of(apps), replicas(FIRST, 11), 0

        def trace(*_):
            nonlocal steps
            steps += 1
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            changes = await announce(catalog, listed)
        finally:
            sys.settrace(previous)
        assert [change[:2] for change in changes] == [("replica", "app0-10")]
        return steps

    assert asyncio.run(count_steps(1000)) <= asyncio.run(count_steps(1)) * 1.1


def test_an_empty_list_takes_effect_only_if_it_lasts(monkeypatch):
    monkeypatch.setattr("gateway.bridge.controller._EMPTY_LIST_GRACE", 0.01)

    async def scenario():
        catalog = catalog_of(1)
        assert await announce(catalog, []) == []
        assert await announce(catalog, replicas(FIRST, 10)) == []
        await asyncio.sleep(0.05)
        assert catalog.refresh() == []

        await announce(catalog, [])
        await asyncio.sleep(0.05)
        assert [record for _, _, record in catalog.refresh()] == [None] * 10

    asyncio.run(scenario())


def test_a_failed_deployment_is_unavailable_only_without_replicas():
    async def scenario():
        catalog = catalog_of(1)
        await announce(catalog, replicas(FIRST, 1), available=False)
        assert catalog.records["deployment", FIRST]["available"]
        await announce(catalog, [], available=False)
        assert not catalog.records["deployment", FIRST]["available"]

    asyncio.run(scenario())


def test_after_a_shutdown_no_request_waits_for_a_replica():
    async def scenario():
        catalog = catalog_of(2)
        catalog.watch.view.replicas[FIRST] = []
        catalog.watch.view.is_shut_down = True
        catalog._layout_changed()
        catalog.refresh()
        assert not catalog.records["deployment", FIRST]["available"]
        assert catalog.records["deployment", ("app1", "Model")]["available"]

    asyncio.run(scenario())


def test_a_renamed_ingress_keeps_its_application():
    async def scenario():
        catalog = catalog_of(1)
        catalog.watch.view.routes = {("app0", "Next"): EndpointInfo(route="/app0")}
        catalog._layout_changed()
        assert ("app", "app0", None) not in catalog.refresh()
        assert catalog.refresh() == []
        assert catalog.records["app", "app0"]["ingress"] == "Next"
        assert [kind for kind, _ in sorted(catalog.records)] == ["app", "deployment", "options"]

    asyncio.run(scenario())
