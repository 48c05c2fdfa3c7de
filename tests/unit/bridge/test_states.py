"""Serve's status on its way into the table."""

import asyncio

import msgpack
import pytest

from gateway.bridge.table import app_state
from gateway.control.messages import encode
from gateway.ray_compat.driver import Node
from gateway.ray_compat.driver.descriptions import (
    AppStatus,
    DeploymentSpec,
    DeploymentStatus,
    Route,
    ServeStatus,
)
from tests.unit.bridge.test_table import FIRST, instant_agents, replicas, table_of  # noqa: F401

HEALTHY = DeploymentStatus("HEALTHY", "", 10, 10, False, {}, ())
STARTING = HEALTHY._replace(status="UPDATING", running=0)


def app(status="RUNNING", message="", **deployments):
    return AppStatus(status, message, "/app", "Model", deployments)


def tell(table, draining=(), **apps):
    table.watch._set_status(ServeStatus(apps, frozenset(draining)))
    return table.refresh()


@pytest.mark.parametrize(
    ("status", "deployment", "expected"),
    [
        ("RUNNING", HEALTHY, ("running", "running")),
        ("RUNNING", HEALTHY._replace(running=0, target=0), ("running", "scaled_to_zero")),
        ("RUNNING", HEALTHY._replace(status="UPSCALING"), ("running", "scaling_up")),
        ("DEPLOYING", STARTING, ("starting", "starting")),
        ("DEPLOYING", STARTING._replace(running=1), ("updating", "updating")),
        ("DEPLOYING", STARTING._replace(lacks={"GPU": 1}), ("waiting_for_resources",) * 2),
        ("DEPLOY_FAILED", STARTING._replace(status="DEPLOY_FAILED"), ("failed", "failed")),
        ("UNHEALTHY", HEALTHY._replace(status="UNHEALTHY"), ("unhealthy", "unhealthy")),
        ("NEW_WORD", HEALTHY._replace(status="NEW_WORD"), ("new_word", "new_word")),
    ],
)
def test_states(status, deployment, expected):
    state = app_state(app(status, Model=deployment))
    assert (state.state, state.deployments["Model"].state) == expected


def test_any_message_can_be_sent_and_keeps_its_error():
    message = "\x1b[36mFailed\x1b[39m\n" + "  a frame\n" * 100_000 + "ValueError: \ud83d"
    sent = msgpack.unpackb(msgpack.packb(encode(app_state(app("DEPLOY_FAILED", message)))))
    assert sent["message"].startswith("Failed\n")
    assert sent["message"].endswith(r"ValueError: \ud83d")
    assert len(sent["message"]) < 4000


def test_only_the_application_that_changed_is_sent_again():
    async def scenario():
        table = table_of(2)
        assert tell(table, app0=app(Model=HEALTHY), app1=app(Model=HEALTHY), new=app()) == []
        assert len(table.take_observations()) == 3
        tell(table, app0=app(Model=HEALTHY), app1=app(Model=HEALTHY._replace(running=11)))
        changes = {key: record for _, key, record in table.take_observations()}
        assert changes.keys() == {"app1", "new"}
        assert changes["new"] is None
        assert table.snapshot.states.keys() == {"app0", "app1"}

    asyncio.run(scenario())


def test_the_first_table_does_not_wait_for_an_application_that_has_no_replica():
    async def scenario():
        table = table_of(1)
        table.watch.view.routes["slow", "Model"] = Route("/slow")
        table._layout_changed()
        table.refresh()
        table._llm._reading = None
        assert table.count_pending() == 1
        tell(table, slow=app("DEPLOYING", Model=STARTING))
        assert table.count_pending() == 0
        tell(table, slow=app("DEPLOYING", Model=STARTING._replace(running=1)))
        assert table.count_pending() == 1

    asyncio.run(scenario())


def test_a_downstream_deployment_is_watched_but_not_sent_to_gateways():
    async def scenario():
        table, child = table_of(1), ("app0", "Child")
        view = table.watch.view
        view.specs = view.specs | {child: DeploymentSpec("1", routes_ingress=False)}
        view.configs[child], view.replicas[child] = view.configs[FIRST], replicas(("c",), 3)
        table._layout_changed()
        assert table.refresh() == []
        assert child in table.watch._polls

    asyncio.run(scenario())


def test_no_capacity_is_a_reason_to_have_no_replica():
    async def scenario():
        table = table_of(1)
        table.watch.view.replicas[FIRST] = ()
        table._replicas_changed(FIRST)
        table.refresh()
        assert table.snapshot.servable_apps() == set()
        tell(table, app0=app(Model=HEALTHY._replace(running=0, target=0, has_no_capacity=True)))
        assert table.snapshot.servable_apps() == table.snapshot.paused_apps() == {"app0"}

    asyncio.run(scenario())


def test_only_the_bridges_own_node_makes_it_drain():
    async def scenario():
        table = table_of(1)
        table._node = Node(id="ours")
        for draining, expected in ((["other"], False), (["ours"], True), ([], False)):
            tell(table, draining)
            assert table.snapshot.options.draining is expected

    asyncio.run(scenario())
