"""The slots of a replica that admits by its count of running requests."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock, call

from gateway.ray_compat.replica.older import CountedSlots


class Counter:
    _num_ongoing_requests = 0

    def inc_num_ongoing_requests(self):
        self._num_ongoing_requests += 1

    def dec_num_ongoing_requests(self):
        self._num_ongoing_requests -= 1


def replica_with(capacity):
    return SimpleNamespace(
        _metrics_manager=Counter(),
        _deployment_config=SimpleNamespace(max_ongoing_requests=capacity),
        get_num_ongoing_requests=lambda: "count",
        perform_graceful_shutdown=lambda: "drained",
        reconfigure=lambda: None,
    )


def watched(replica, watcher=None):
    slots = CountedSlots(replica)
    slots.watch(watcher or Mock())
    return slots


async def waiting(slots):
    task = asyncio.create_task(slots.acquire())
    await asyncio.sleep(0)
    assert not task.done()
    return task


def test_only_serves_own_requests_count_as_a_routers():
    replica, watcher = replica_with(2), Mock()
    slots, other_agent = watched(replica, watcher), watched(replica)
    assert other_agent.try_acquire()
    replica.get_num_ongoing_requests()  # before an admission
    replica._metrics_manager.inc_num_ongoing_requests()
    replica.get_num_ongoing_requests()  # after it
    assert watcher.mock_calls == [call.on_router_admitted()]
    assert (slots.try_acquire(), slots.load) == (False, 2)
    replica.get_num_ongoing_requests()
    assert watcher.mock_calls[1:] == [call.on_router_waiting(1.0)]


def test_a_slot_that_anyone_frees_goes_to_the_waiter_before_a_router_can_take_it():
    async def scenario():
        replica = replica_with(1)
        slots, other_agent = watched(replica), watched(replica)
        assert other_agent.try_acquire()
        task = await waiting(slots)
        other_agent.release()
        assert slots.is_full
        await task
        assert slots.load == 1

    asyncio.run(scenario())


def test_a_cancelled_waiter_keeps_no_slot():
    async def scenario():
        slots = watched(replica_with(1))
        for handed_over in (False, True):
            assert slots.try_acquire()
            task = await waiting(slots)
            if handed_over:
                slots.release()
            task.cancel()
            await asyncio.wait([task])
            if not handed_over:
                slots.release()
            assert slots.load == 0

    asyncio.run(scenario())


def test_a_raised_limit_admits_a_waiter():
    async def scenario():
        replica = replica_with(1)
        slots = watched(replica)
        assert slots.try_acquire()
        task = await waiting(slots)
        replica._deployment_config.max_ongoing_requests = 2
        await asyncio.wait_for(task, 30)
        assert slots.load == 2

    asyncio.run(scenario())
