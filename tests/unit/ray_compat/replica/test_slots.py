"""The slots over Serve's real semaphore, and the hooks on a stand-in for its replica."""

from types import SimpleNamespace
from unittest.mock import Mock, call

from ray.serve._private.utils import Semaphore

from gateway.ray_compat.replica.parts import SemaphoreSlots


def replica_with(capacity):
    semaphore = Semaphore(lambda: capacity)
    return SimpleNamespace(
        _semaphore=semaphore,
        _deployment_config=SimpleNamespace(request_router_config=SimpleNamespace(max_backoff_s=3)),
        _can_accept_request=lambda _: not semaphore.locked(),
        get_num_ongoing_requests=lambda: "count",
        perform_graceful_shutdown=lambda: "drained",
        reconfigure=lambda: None,
    )


def test_slots_count_against_serves_own_limit():
    replica = replica_with(2)
    slots = SemaphoreSlots(replica)
    assert [slots.try_acquire() for _ in range(3)] == [True, True, False]
    assert (slots.load, replica._semaphore.locked()) == (2, True)
    slots.release()
    assert (slots.load, replica._semaphore.locked()) == (1, False)


def test_a_router_is_waiting_only_when_it_finds_the_replica_full():
    replica, watcher = replica_with(1), Mock()
    slots = SemaphoreSlots(replica)
    slots.watch(watcher)
    assert replica.get_num_ongoing_requests() == "count"
    assert replica._can_accept_request(None) and slots.try_acquire()
    replica.get_num_ongoing_requests()  # Serve tells the router that it has just admitted
    assert watcher.mock_calls == [call.on_router_admitted()]
    assert not replica._can_accept_request(None)
    replica.get_num_ongoing_requests()
    assert watcher.mock_calls[1:] == [call.on_router_waiting(3)]


def test_an_agent_that_leaves_keeps_a_later_agents_hooks():
    replica, watcher = replica_with(1), Mock()
    earlier, later = SemaphoreSlots(replica), SemaphoreSlots(replica)
    earlier.watch(Mock())
    later.watch(watcher)
    earlier.unwatch()
    assert replica.perform_graceful_shutdown() == "drained"
    later.unwatch()
    replica.perform_graceful_shutdown()
    assert watcher.mock_calls == [call.on_stopping()]
