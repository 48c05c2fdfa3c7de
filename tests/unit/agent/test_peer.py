"""The agent's side of the link's protocol, frame by frame over a real socket."""

import asyncio

import pytest

from gateway.agent import peer
from gateway.wire import frames
from gateway.wire.frames import Cancel, Credit, Data, Grant, Open, Refused, Return, Stopping, Want
from tests.unit.agent.replica import HEAD, echo, on_a_loop, replica_of, turns, until


@pytest.fixture(autouse=True)
def lasting_grants(monkeypatch):
    """An expiry would hide a grant that is never released."""
    monkeypatch.setattr(peer, "_GRANT_SECONDS", 600)


async def granted_worker(replica):
    worker = await replica.connect()
    worker.send(Want())
    await worker.take(Grant)
    assert replica.slots.load == 1
    return worker


@on_a_loop
async def test_a_small_request_is_answered_in_one_frame():
    async with replica_of(echo) as replica:
        worker = await replica.connect()
        worker.open(1, b"hello")
        await worker.response(1)
        (reply,) = worker.replies(1)
        assert (reply.head, reply.data, reply.end) == ((200, ()), b"hello", (0, False, None))
        assert reply.finish is not None


@on_a_loop
async def test_a_refused_worker_is_granted_the_next_slot_and_nobody_else_can_take_it():
    async with replica_of(echo) as replica:
        first, second = await replica.connect(), await replica.connect()
        first.open(1, more=True)
        await until(lambda: replica.slots.load)
        second.open(1, b"refused")
        assert await second.take(Refused) == Refused(1, load=1)
        first.send(Data(1, b"", False))
        assert await second.take(Grant) == Grant(load=1, more_room=False)
        first.open(2, granted=True)
        assert (await first.take(Refused)).stream == 2
        second.open(2, b"granted", granted=True)
        assert (await second.response(2)).body == b"granted"
        assert second.replies(1) == []


@pytest.mark.parametrize("ending", ["returned", "expired", "link lost", "stopping"])
@on_a_loop
async def test_an_unused_grant_frees_its_slot(ending, monkeypatch):
    async with replica_of(echo) as replica:
        if ending == "expired":
            monkeypatch.setattr(peer, "_GRANT_SECONDS", 0)
            worker = await replica.connect()
            worker.send(Want())
            await worker.take(Grant)
        else:
            worker = await granted_worker(replica)
        if ending == "returned":
            worker.send(Return(), Return())
        elif ending == "link lost":
            worker.channel.abort()
        elif ending == "stopping":
            replica.stop()
        await until(lambda: replica.slots.load == 0)


@on_a_loop
async def test_a_worker_holds_one_grant_at_most():
    async with replica_of(echo, 3) as replica:
        worker = await granted_worker(replica)
        worker.send(Want())
        await worker.take(Grant)
        assert replica.slots.load == 1


@on_a_loop
async def test_a_stopping_replica_finishes_what_it_named_and_starts_nothing_later():
    async with replica_of(echo, 5) as replica:
        worker = await replica.connect()
        worker.open(7, more=True)
        await until(lambda: replica.slots.load)
        replica.stop()
        worker.open(8)
        worker.send(Want(), Data(7, b"done", False))
        assert await worker.take(Stopping) == Stopping(last_stream=7)
        assert (await worker.response(7)).body == b"done"
        assert await (await replica.connect()).take(Stopping) == Stopping(0)
        assert (worker.replies(8), worker.received(Grant), replica.slots.load) == ([], [], 0)


@on_a_loop
async def test_a_lost_link_cancels_its_calls_and_no_others():
    async with replica_of(echo, 2) as replica:
        lost, kept = await replica.connect(), await replica.connect()
        lost.open(1, more=True)
        kept.open(2, more=True)
        await until(lambda: replica.slots.load == 2)
        lost.channel.abort()
        await until(lambda: replica.slots.load == 1)
        kept.send(Data(2, b"kept", False))
        assert (await kept.response(2)).body == b"kept"
        assert replica.metrics.logged == [("1", asyncio.CancelledError, ""), ("2", None, "200")]


@on_a_loop
async def test_unknown_frames_and_those_of_ended_streams_are_ignored():
    async with replica_of(echo) as replica:
        worker = await replica.connect()
        worker.channel.send((99, "a new type"))
        worker.send(Data(5, b"late", False), Credit(5, 1), Cancel(5, True), Stopping(0))
        longer = Open(6, False, "http", (*HEAD, "a new field"), b"served", False)
        worker.channel.send((*frames.encode(longer), "a new field"))
        assert (await worker.response(6)).body == b"served"


OPEN_2 = Open(2, False, "http", HEAD, b"", False)


@pytest.mark.parametrize(
    "array",
    [
        pytest.param(frames.encode(OPEN_2._replace(stream=1)), id="stream id used again"),
        pytest.param(frames.encode(OPEN_2._replace(head=HEAD[:9])), id="short head"),
        pytest.param(frames.encode(OPEN_2)[:4], id="short frame"),
        pytest.param(frames.encode(Data(1, bytes(frames.WINDOW + 1), True)), id="window overrun"),
    ],
)
@on_a_loop
async def test_a_garbled_frame_drops_its_link_and_leaks_no_slot(array):
    async with replica_of(echo, 2) as replica:
        worker = await replica.connect()
        worker.open(1, more=True)
        worker.channel.send(array)
        await until(lambda: worker.channel.closed and not replica.agent.peers)
        await turns()
        assert (replica.slots.load, replica.metrics.ongoing) == (0, 0)
