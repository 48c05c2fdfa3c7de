"""The hand-over between grpcio's queue and the loop, with a queue whose faults can be chosen."""

import asyncio
import queue
import threading
from types import SimpleNamespace

from gateway.transport.grpc.core import Completions


class Queue:
    def __init__(self):
        self.items = queue.SimpleQueue()
        self.taken_off_the_loop = 0

    def poll(self, deadline=None):
        try:
            tag = self.items.get(block=deadline is None)
        except queue.Empty:
            return SimpleNamespace(tag=None)
        self.taken_off_the_loop += threading.current_thread() is not threading.main_thread()
        if isinstance(tag, Exception):
            raise tag
        return SimpleNamespace(tag=tag)


def deliver(*bursts):
    """Each burst is queued once the one before it has been delivered. Returns the queue."""

    async def run():
        for number, tags in enumerate(bursts):
            done = asyncio.get_running_loop().create_future()
            for tag in (*tags, done.set_result):
                events.items.put(tag)
            if number == 0:
                Completions(events).start()
            await asyncio.wait_for(done, 30)
            await asyncio.sleep(0.01)

    events = Queue()
    asyncio.run(run())
    return events


def test_a_burst_arrives_in_order_and_crosses_threads_once():
    seen = []
    events = deliver([lambda _, n=n: seen.append(n) for n in range(1000)])
    assert seen == list(range(1000))
    assert events.taken_off_the_loop == 1


def test_large_messages_are_taken_one_at_a_time_so_that_each_is_counted_before_the_next():
    seen = []

    def large(_event):
        seen.append("taken")
        asyncio.get_running_loop().call_soon(seen.append, "counted")
        return True

    deliver([large] * 24)
    assert seen == ["taken", "counted"] * 24


def test_a_fault_is_logged_and_later_events_still_arrive(caplog):
    def broken(_event):
        raise ValueError("in a tag")

    deliver([MemoryError("on the thread")], [broken, broken, MemoryError("on the loop")], [])
    faults = [str(record.exc_info[1]) for record in caplog.records]
    assert faults == ["on the thread", "in a tag", "in a tag", "on the loop"]
