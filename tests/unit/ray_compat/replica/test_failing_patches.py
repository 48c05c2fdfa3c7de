"""What the agent patches in a replica never fails Serve's own work."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from ray.serve._private.router import RouterMetricsManager

from gateway.agent import install
from gateway.ray_compat.replica.adapter import ReplicaAdapter
from gateway.ray_compat.replica.call_timing import CallTiming
from gateway.ray_compat.replica.hooks import Hooks
from gateway.ray_compat.replica.metrics import BatchedAccessLog, ReplicaMetrics, logger
from gateway.ray_compat.replica.older import CountedSlots
from gateway.ray_compat.replica.parts import SemaphoreSlots


def fail(*_, **__):
    raise RuntimeError("the agent's own fault")


@pytest.mark.parametrize("slots_class", [SemaphoreSlots, CountedSlots])
def test_serve_admits_counts_and_stops_though_the_watcher_of_slots_fails(slots_class):
    def echo(*arguments, **keywords):
        return arguments, keywords

    metrics = SimpleNamespace(
        inc_num_ongoing_requests=echo, dec_num_ongoing_requests=echo, _num_ongoing_requests=1
    )
    replica = SimpleNamespace(
        _semaphore=Mock(),
        _metrics_manager=metrics,
        _deployment_config=Mock(max_ongoing_requests=1),
        _can_accept_request=echo,
        get_num_ongoing_requests=echo,
        perform_graceful_shutdown=echo,
        reconfigure=echo,
    )
    slots = slots_class(replica)
    slots.watch(
        SimpleNamespace(
            on_router_admitted=fail, on_router_waiting=fail, on_stopping=fail, reconfiguring=fail
        )
    )
    methods = [m for o in (replica, metrics) for m in vars(o).values() if hasattr(m, "__wrapped__")]
    assert len(methods) >= 3
    for method in methods * 2:
        assert method(1, added_by_a_newer_ray=2) == ((1,), {"added_by_a_newer_ray": 2})


def test_removing_hooks_leaves_own_and_inherited_methods_as_they_were():
    class Base:
        def inherited(self): ...

    class Derived(Base):
        def own(self): ...

    instance, hooks, before = Derived(), Hooks(), dict(vars(Derived))
    for owner, name in [(Derived, "own"), (Derived, "inherited"), (instance, "own")] * 2:
        hooks.replace(owner, name, Mock())
    hooks.remove_all()
    assert (dict(vars(Derived)), vars(instance)) == (before, {})


def test_serve_counts_though_the_timing_of_calls_fails(monkeypatch):
    made, served = Mock(), Mock()
    monkeypatch.setattr(RouterMetricsManager, "inc_num_queued_requests", made)
    metrics = SimpleNamespace(record_request_metrics=served)
    timing = CallTiming(SimpleNamespace(_replica_impl=SimpleNamespace(_metrics_manager=metrics)))
    try:
        RouterMetricsManager.inc_num_queued_requests("a manager that has none of our names")
        metrics.record_request_metrics("/route", 1.0)
    finally:
        timing.close()
    made.assert_called_once()
    served.assert_called_once_with("/route", 1.0)


@pytest.mark.parametrize("broken", ["metrics", "log"])
def test_after_a_batch_fails_serve_records_each_request(monkeypatch, broken):
    replica = Mock()
    metrics = ReplicaMetrics(replica, None)
    if broken == "log":
        monkeypatch.setattr(BatchedAccessLog, "flush", fail)
    else:
        replica._metrics_manager.record_request_metrics = fail
    metrics.record_success("/route", 1.0)
    metrics.flush()
    assert metrics.logs_access()  # so the agent calls `record_end`
    metrics.record_end("request", None, "200", 2.0)
    replica._record_errors_and_metrics.assert_called_once_with(None, "200", 2.0, "request")


def test_serve_logs_a_request_whose_line_we_cannot_make(caplog):
    replica = Mock(_record_errors_and_metrics=lambda *_: logger.warning("its own line"))
    log = BatchedAccessLog(replica)
    logger.addHandler(caplog.handler)
    with caplog.at_level("INFO", "ray.serve"):
        log.record_through_serve(object(), "200", 1.0)
    logger.removeHandler(caplog.handler)
    assert "its own line" in caplog.messages
    assert not log.is_batching


def test_one_canceller_of_handle_calls_that_fails_stops_no_other():
    actor, cancelled = SimpleNamespace(), []
    install.hook.cancellers(actor).append(cancelled.append)
    fields = dict.fromkeys(ReplicaAdapter.__dataclass_fields__) | {"cancel_children": fail}
    install._with_carried_children(ReplicaAdapter(**fields), actor).cancel_children("request")
    assert cancelled == ["request"]
