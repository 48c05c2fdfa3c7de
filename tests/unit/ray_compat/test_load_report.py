"""Reports reach the controller, also one that has replaced the first."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError

from gateway.bridge.server import QueueReporter
from gateway.ray_compat import load_report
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
    *_, sample = report.metrics["running_requests"]["SERVE_REPLICA::app#Model#r1"]
    assert (report.handle_id, sample.value, report.queued_requests) == ("me", 2, [])


def test_no_load_is_not_reported():
    async def scenario():
        reporter = LoadReporter(("app", "Model"), "me")
        reporter.add(0, WINDOW)
        reporter.push(WINDOW, at_once=True)
        assert reporter.is_quiet
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(scenario())


@pytest.fixture
def sent(monkeypatch):
    """The loads that are delivered, under a clock that a test sets through `now`."""
    state = SimpleNamespace(now=1000.0, loads=[])

    async def deliver(_reporter, load):
        state.loads.append(load)

    monkeypatch.setattr(load_report, "time", SimpleNamespace(time=lambda: state.now))
    monkeypatch.setattr(LoadReporter, "_deliver", deliver)
    return state


def queue_lengths(sent, lengths):
    """Tells a bridge of the queue's length at each of these times."""
    key = ("app", "Model")
    view = SimpleNamespace(configs={key: SimpleNamespace(autoscaling=WINDOW)})

    async def scenario():
        reporter = QueueReporter("me", SimpleNamespace(view=view, controller=object()))
        for sent.now, length in lengths.items():
            reporter.update({key: length} if length else {})
            await asyncio.sleep(0)

    asyncio.run(scenario())
    return sent.loads


def test_a_new_series_covers_the_whole_window_and_still_counts(sent):
    (load,) = queue_lengths(sent, {1000: 1})
    assert load.series == [(970, 0), (1000, 1)]
    assert 0 < load.mean < 0.2


def test_a_burst_weighs_as_long_as_it_lasted(sent):
    loads = queue_lengths(sent, {1000: 55, 1000.4: 40, 1000.8: 20, 1001.2: 0})
    assert [load.series[-1].value for load in loads] == [55, 20, 0]
    assert loads[-1].mean == pytest.approx((55 + 40 + 20) * 0.4 / 36)


def test_a_lasting_queue_counts_in_full_and_is_reported_once_an_interval(sent):
    loads = queue_lengths(sent, dict.fromkeys(range(1000, 1061), 8))
    assert [load.time for load in loads] == list(range(1000, 1061, 10))
    assert (loads[-1].series[0], loads[-1].mean) == ((1030, 8), 8)


def test_the_last_report_holds_no_load(sent):
    loads = queue_lengths(sent, {1000: 8} | dict.fromkeys(range(1001, 1100), 0))
    assert loads[-1].time < 1060
    assert loads[-1].mean == 0


def test_an_agents_first_report_covers_the_whole_window(sent):
    async def scenario():
        reporter = LoadReporter(("app", "Model"), "me", "r1")
        reporter.add(5, WINDOW)
        reporter.push(WINDOW)
        await asyncio.sleep(0)

    asyncio.run(scenario())
    assert sent.loads[0].series == [(970, 0), (1000, 5)]
