"""The bridge's table, fed with a made-up cluster that is too large to run."""

import asyncio
import sys

import pytest

from gateway.bridge.installer import Installer
from gateway.bridge.table import TableBuilder
from gateway.config.settings import ClusterSettings
from gateway.ray_compat.driver import Node
from gateway.ray_compat.driver.controller import Controller
from gateway.ray_compat.driver.descriptions import (
    ClusterDescription,
    DeploymentConfig,
    DeploymentSpec,
    DeploymentUpdate,
    Proxies,
    ReplicaSet,
    Route,
    RunningReplica,
)

FIRST = ("app0", "Model")
CONFIG = DeploymentConfig(False, -1, None, "ray.Router", "least-load", None)
OPTIONS = {"root_path": "", "keep_alive": 90}


@pytest.fixture(autouse=True)
def instant_agents(monkeypatch):
    monkeypatch.setattr(Installer, "_start", lambda _, key, agent: setattr(agent, "port", 1))
    monkeypatch.setattr(Installer, "_turn_handles_off", lambda *_: None)


def replicas(key, count):
    return [
        RunningReplica(f"{key[0]}-{number}", "node", "127.0.0.1", None, 5, (), False, None)
        for number in range(count)
    ]


def table_of(apps):
    table = TableBuilder(ClusterSettings(), ["secret"], Node(), lambda: None)
    keys = [(f"app{number}", "Model") for number in range(apps)]
    view = table.watch.view
    view.routes = {key: Route(f"/{key[0]}") for key in keys}
    view.configs = dict.fromkeys(keys, CONFIG)
    view.replicas = {key: replicas(key, 10) for key in keys}
    view.specs = dict.fromkeys(keys, DeploymentSpec("1", routes_ingress=False))
    view.description = ClusterDescription(OPTIONS, Proxies((), "127.0.0.1", 8000, 9000), {}, ())
    assert len(table.refresh()) == 1 + apps * 12
    return table


async def announce(table, listed, available=True):
    update = DeploymentUpdate(replica_set=ReplicaSet(listed, available))
    await table.watch._apply_deployment(FIRST, update)
    return table.refresh()


def test_one_more_replica_takes_the_same_steps_among_10_and_10000():
    async def count_steps(apps):
        table, listed, steps = table_of(apps), replicas(FIRST, 11), 0

        def trace(*_):
            nonlocal steps
            steps += 1
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            changes = await announce(table, listed)
        finally:
            sys.settrace(previous)
        assert [change[:2] for change in changes] == [("replica", "app0-10")]
        return steps

    assert asyncio.run(count_steps(1000)) <= asyncio.run(count_steps(1)) * 1.1


def test_an_empty_list_takes_effect_at_once():
    async def scenario():
        assert [record for _, _, record in await announce(table_of(1), [])] == [None] * 10

    asyncio.run(scenario())


def test_a_deployment_whose_updates_cannot_be_read_takes_the_fallback(monkeypatch):
    monkeypatch.setattr("gateway.bridge.controller._RETRY_SECONDS", 0)
    mended = []

    async def watch_deployment(_controller, key):
        if not mended:
            raise ValueError("senseless")
        yield DeploymentUpdate(replica_set=ReplicaSet(replicas(key, 1), True))
        await asyncio.Event().wait()

    async def fallback_soon(table):
        for _ in range(20):
            await asyncio.sleep(0)
        table.refresh()
        return table.snapshot.apps["app0"].fallback

    async def scenario():
        table = table_of(1)
        view = table.watch.view
        table.watch.controller = object()
        table.watch._connected.set()
        # With no proxy to go to, the replicas that are known keep serving.
        assert await fallback_soon(table) is None
        view.description = view.description._replace(proxies=Proxies(("node",), "", 1, 2))
        assert "senseless" in await fallback_soon(table)
        mended.append(True)
        assert await fallback_soon(table) is None

    monkeypatch.setattr(Controller, "watch_deployment", watch_deployment)
    asyncio.run(scenario())


def test_a_failed_deployment_loses_its_replicas_at_once():
    async def scenario():
        table = table_of(1)
        assert table.snapshot.deployments[FIRST].available
        await announce(table, [], available=False)
        assert not table.snapshot.deployments[FIRST].available
        assert table.snapshot.replicas == {}

    asyncio.run(scenario())


def test_after_a_shutdown_no_request_waits_for_a_replica():
    async def scenario():
        table = table_of(2)
        table.watch.view.replicas[FIRST] = []
        table.watch.view.is_shut_down = True
        table._layout_changed()
        table.refresh()
        assert not table.snapshot.deployments[FIRST].available
        assert table.snapshot.deployments[("app1", "Model")].available

    asyncio.run(scenario())


def test_a_renamed_ingress_keeps_its_application():
    async def scenario():
        table = table_of(1)
        table.watch.view.routes = {("app0", "Next"): Route("/app0")}
        table._layout_changed()
        assert ("app", "app0", None) not in table.refresh()
        assert table.refresh() == []
        assert table.snapshot.apps["app0"].ingress == "Next"
        kinds = [change.kind for change in table.snapshot.changes_since()]
        assert kinds == ["options", "deployment", "app"]

    asyncio.run(scenario())


def test_a_custom_router_sends_the_application_to_the_fallback():
    async def scenario():
        table = table_of(1)
        table.watch.view.configs[FIRST] = CONFIG._replace(router="mine.Router", balance=None)
        table._replicas_changed(FIRST)
        table.refresh()
        assert "mine.Router" in table.snapshot.apps["app0"].fallback

    asyncio.run(scenario())
