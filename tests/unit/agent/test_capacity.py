"""`max_ongoing_requests` changes while requests wait."""

from gateway.wire.frames import Data, Grant, Refused
from tests.unit.agent.replica import echo, on_a_loop, replica_of, turns


@on_a_loop
async def test_a_raised_limit_reaches_the_line_though_no_slot_is_freed():
    async with replica_of(echo, capacity=1) as replica:
        worker = await replica.connect()
        worker.open(1, more=True)
        worker.open(2)
        await worker.take(Refused)
        replica.slots.capacity = 3
        assert (await worker.take(Grant)).more_room


@on_a_loop
async def test_a_lowered_limit_holds_though_the_line_is_never_empty():
    async with replica_of(echo, capacity=2) as replica:
        worker = await replica.connect()
        for stream in (1, 2, 3):
            worker.open(stream, more=True)
        await worker.take(Refused)
        replica.slots.capacity = 1
        worker.send(Data(1, b"", False))
        await worker.response(1)
        await turns()
        assert (replica.slots.load, worker.received(Grant)) == (1, [])
        worker.send(Data(2, b"", False))
        assert (await worker.take(Grant)).load == 1
