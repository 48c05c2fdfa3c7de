"""Reports reach the controller, also one that has replaced the first."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError

from gateway.ray_compat.load_report import AutoscalingWindow, LoadReporter

WINDOW = AutoscalingWindow(look_back=30, interval=10)


def controller(take):
    async def remote(report):
        take(report)

    return SimpleNamespace(record_autoscaling_metrics_from_handle=SimpleNamespace(remote=remote))


def die(_report):
    raise ActorDiedError()


@pytest.mark.parametrize("dead_controllers", [0, 1])
def test_a_report_reaches_the_living_controller(monkeypatch, dead_controllers):
    async def scenario():
        reports = asyncio.Queue()
        found = [controller(die)] * dead_controllers + [controller(reports.put_nowait)]
        monkeypatch.setattr("ray.get_actor", lambda *_, **__: found.pop(0))
        reporter = LoadReporter(("app", "Model"), "me", "r1")
        reporter.add(2, WINDOW)
        reporter.push(WINDOW)
        return await asyncio.wait_for(reports.get(), 30)

    report = asyncio.run(scenario())
    (sample,) = report.metrics["running_requests"]["SERVE_REPLICA::app#Model#r1"]
    assert (report.handle_id, sample.value, report.queued_requests) == ("me", 2, [])


def test_no_load_is_not_reported():
    async def scenario():
        reporter = LoadReporter(("app", "Model"), "me")
        reporter.add(0, WINDOW)
        reporter.push(WINDOW, at_once=True)
        assert reporter.is_quiet
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(scenario())
