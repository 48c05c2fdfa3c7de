"""With no configuration of its own, a worker waits and chooses as Serve's proxy would."""

import pytest

from gateway.control.messages import TableUpdate
from gateway.control.records import ClusterOptions, ReplicaRecord, Snapshot
from tests.unit.agent.replica import on_a_loop
from tests.unit.rig import Plane


@pytest.mark.parametrize(("limits", "gives_up"), [({}, False), ({"queue_timeout": 60}, True)])
@on_a_loop
async def test_a_request_waits_behind_a_long_job_unless_a_timeout_is_set(limits, gives_up):
    plane = Plane({"limits": limits})
    context = plane.table.context
    now = context.clock()
    replica = ReplicaRecord(("app", "Model"), "127.0.0.1", 1, 1)
    plane.change(Snapshot(None, replicas={"busy": replica}).changes_since())
    plane.pool.replicas["busy"].inflight = 1
    client = plane.open()
    client.stream.on_request_body(b"", True)
    client.stream.start()

    context.clock = lambda: now + 24 * 3600
    plane.pool.expire()
    assert client.ended.is_set() == gives_up
    assert plane.pool.queue.size == (0 if gives_up else 1)


@pytest.mark.parametrize(
    ("switches", "zone_flag", "locality"),
    [
        ({}, None, ("a", "east")),
        ({"prefer_node": False}, None, (None, "east")),
        ({"prefer_zone": False}, None, ("a", None)),
        ({"prefer_zone": False}, "west", ("a", "west")),
    ],
)
@on_a_loop
async def test_serves_switches_turn_locality_off(switches, zone_flag, locality):
    plane = Plane(zone=zone_flag)
    changes = Snapshot(ClusterOptions(node="a", zone="east", **switches)).changes_since()
    plane.tell(TableUpdate(changes, True, ["secret"], False, own_bridge=True, bridge_is_local=True))
    assert plane.table.context.locality == locality
