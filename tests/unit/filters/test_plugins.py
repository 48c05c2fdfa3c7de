import asyncio

import pytest

from gateway.control.messages import ConfigUpdate
from gateway.filters import waiting
from tests.unit.agent.replica import on_a_loop
from tests.unit.rig import ADMITTED, Plane, ask, decided


def using(name, **entry):
    return {"apps": {"app": {"filters": [{"use": f"tests.apps.plugins:{name}", **entry}]}}}


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("raises", 500),
        ("raises_later", 500),
        ("exits", 500),
        ("exits_later", 500),
        ("cancels_itself", 500),
        ("returns_false", 500),
        ("splits_a_header", 500),
        ("hangs", 503),
        ("admits_when_cancelled", 503),
    ],
)
@on_a_loop
async def test_a_fault_fails_its_own_request(fault, status):
    plane = Plane(using("Faulty", timeout=0.05 if status == 503 else 60))
    client = ask(plane, {"x-do": fault})
    assert await decided(client) == status
    await asyncio.sleep(0)
    assert (client.stream.upstream, plane.recorder.open_requests()) == (None, 0)
    assert await decided(ask(plane)) == ADMITTED


@pytest.mark.parametrize("fault", ["spoil_the_response", "refuse_too_late"])
@on_a_loop
async def test_a_fault_on_the_response_gives_500(fault):
    client = ask(Plane(using("Faulty")), {"x-do": fault})
    client.stream.respond(200, [], b"private")
    assert client.status == 500
    assert b"private" not in client.body


@on_a_loop
async def test_waiting_requests_are_bounded_and_a_client_that_leaves_makes_room(monkeypatch):
    monkeypatch.setattr(waiting, "MAX_WAITING", 2)
    plane, tasks = Plane(using("Faulty", timeout=60)), asyncio.all_tasks()
    clients = [ask(plane, {"x-do": "hangs"}) for _ in range(3)]
    assert [client.status for client in clients] == [None, None, 503]
    started = asyncio.all_tasks() - tasks
    for client in clients:
        client.stream.on_client_gone()
    await asyncio.wait(started)
    assert ask(plane, {"x-do": "hangs"}).status is None


@on_a_loop
async def test_a_reload_keeps_the_instance_of_an_unchanged_entry():
    plane = Plane(using("Gate"))

    async def seen():
        client = ask(plane)
        assert await decided(client) == 403
        return client.request.info.log_fields["seen"]

    assert await seen() == 1
    plane.tell(ConfigUpdate(using("Gate") | {"limits": {"max_queued": 5}}, {}))
    assert await seen() == 2
    plane.tell(ConfigUpdate(using("Gate", **{"with": {"password": "new"}}), {}))
    assert await seen() == 1


@on_a_loop
async def test_one_that_a_worker_cannot_load_admits_nobody():
    assert await decided(ask(Plane(using("Missing")))) == 500
