"""A composed application's time, and what the status makes of it."""

import dataclasses

import msgspec
import pytest

from gateway.config.schema import Config
from gateway.control.messages import Measurements
from gateway.control.records import (
    Activity,
    AppRecord,
    AppState,
    DeploymentRecord,
    DeploymentState,
    HandleCalls,
    SampledReplica,
    Snapshot,
)
from gateway.supervisor.admin import diagnoses, status, status_command
from gateway.supervisor.admin.exposition import Exposition
from gateway.supervisor.admin.status import Overview
from gateway.supervisor.admin.traffic import Recent, Totals, Traffic


def doing(rate, seconds, *calls, capacity=100, replicas=1, **stats):
    """A deployment with that many calls a second, each of that length."""
    sample = (SampledReplica("r", "node", capacity, {"load": rate * seconds / replicas} | stats),)
    return Activity(replicas, sample, rate, 0, rate * seconds, calls)


def to(name, rate, seconds, queued=0.0, app="app", carried=False, **counts):
    return HandleCalls((app, name), rate, rate * carried, rate * seconds, rate * queued, **counts)


def overview(**activity):
    running = dict.fromkeys({"Front", *activity}, DeploymentState("running", "", 1, 1))
    table = Snapshot(
        apps={"app": AppRecord("/app", "Front")},
        deployments={("app", "Front"): DeploymentRecord()},
        states={"app": AppState("running", "", "/app", "Front", running)},
        activity={("app", name): each for name, each in activity.items()},
    )
    return Overview("id", True, False, "bridge:1", None, table, {}, [], 0, [])


def look(**activity):
    document = status.build(overview(**activity), Totals(), {})
    [app] = document["applications"]
    shares = {d["name"]: d["time_share"] for d in app["deployments"]}
    shares["handles"] = app["handle_time_share"]
    return shares, {(d["deployment"], d["kind"]): d["message"] for d in document["diagnoses"]}


def test_time_is_divided_among_deployments_and_handles():
    shares, found = look(
        Front=doing(10, 0.05, to("A", 10, 0.04)),
        A=doing(10, 0.035, to("B", 20, 0.01)),
        B=doing(20, 0.01),
    )
    assert shares == pytest.approx({"Front": 0.2, "A": 0.3, "B": 0.4, "handles": 0.1})
    assert found == {}


def test_an_idle_application_has_no_shares():
    assert look(Front=doing(0, 0), A=doing(0, 0)) == (dict.fromkeys(["Front", "A", "handles"]), {})


def test_a_sample_stands_for_all_replicas():
    shares, _ = look(Front=doing(100, 2, to("A", 100, 1)), A=doing(100, 1, replicas=1000))
    assert shares == {"Front": 0.5, "A": 0.5, "handles": 0}


def test_handle_calls_are_the_cost_only_if_serves_router_takes_the_time():
    def found(front, **more):
        return look(Front=doing(50, front, to("A", 50, 0.009, **more)), A=doing(50, 0.001))[1]

    assert "--link-handles app" in found(0.01)["", "handle_calls"]
    assert "--link-handles all" in found(0.01, not_carried={"other_traffic": 9})["", "handle_calls"]
    assert (
        "A at 10.0.0.2:7," in found(0.05, unreachable="10.0.0.2:7")["", "handle_port_unreachable"]
    )
    assert "reason large" in found(0.01, not_carried={"large": 9, "x": 1})["", "handle_calls"]
    assert found(0.01, carried=True) == {}
    assert found(0.05) == {}


def test_the_wait_for_a_full_callee_is_its_own_and_not_the_handles():
    shares, found = look(
        Front=doing(20, 0.5, to("A", 20, 0.5, queued=0.4)), A=doing(20, 0.1, capacity=2)
    )
    assert shares == {"Front": 0, "A": 1, "handles": 0}
    assert list(found) == [("A", "max_ongoing_requests")]
    assert "A in app queue for 400 ms" in found["A", "max_ongoing_requests"]


def test_the_wait_for_a_callee_to_start_is_not_the_handles():
    shares, found = look(Front=doing(10, 1, to("Cold", 10, 1, queued=1)))
    assert (shares["handles"], found) == (0, {})


def test_callers_of_a_quick_and_a_slow_method_are_not_mistaken_for_overhead():
    shares, _ = look(
        Front=doing(10, 0.092, to("A", 10, 0.09), to("B", 10, 0.002)),
        B=doing(10, 0.002, to("A", 10, 0.002)),
        A=doing(20, 0.046),
    )
    assert shares["handles"] == 0


def test_the_slow_deployment_is_named():
    def found(clients, seconds, **stats):
        rate = clients / seconds
        front = doing(rate, seconds, to("Model", rate, seconds))
        return look(Front=front, Model=doing(rate, seconds, **stats))[1]

    message = found(1, 0.5, blocked=0.99)["Model", "slow_deployment"]
    assert "Model in app takes 100% of the application's time, 500 ms a call, and blocks" in message
    assert list(found(4, 2, blocked=0.99)) == [("Model", "blocked_event_loop")]
    assert found(1, 0.05) == {}


@pytest.mark.parametrize(
    ("errors", "named"),
    [
        ({"Front": 5, "A": 5, "B": 5}, "B"),
        ({"Front": 5, "A": 5, "B": 0.1}, "A"),
        ({"Front": 5}, ""),
    ],
)
def test_the_deployment_in_which_failures_begin_is_named(errors, named):
    chain = {
        "Front": doing(10, 0.03, to("A", 10, 0.02)),
        "A": doing(10, 0.02, to("B", 10, 0.01)),
        "B": doing(10, 0.01),
    }
    for name, rate in errors.items():
        chain[name] = msgspec.structs.replace(chain[name], errors_per_second=rate)
    document = status.build(overview(**chain), Totals(), {})
    rows = [line.split() for line in status_command.render(document).splitlines()]
    shown = {row[1]: float(row[7]) for row in rows if row[2:4] == ["running", "1/1"]}
    assert shown == dict.fromkeys(chain, 0) | errors

    [app] = document["applications"]
    app["last_errors"] = [{"exception": "KeyError", "log": None}]
    traffic = Traffic()
    traffic.errors["server_errors"] = 50
    [found] = diagnoses.find([app], [], {"app": traffic})
    where = f", and calls fail in {named}" if named else ""
    assert f"lately with KeyError{where}; the traceback" in found["message"]


def test_a_deployment_of_another_application_gets_its_share():
    front = doing(10, 0.04, to("Shared", 10, 0.03, app="other"))
    [app] = status.build(overview(Front=front), Totals(), {})["applications"]
    [deployment] = app["deployments"]
    assert (deployment["time_share"], deployment["calls"][0]["time_share"]) == (0.25, 0.75)


def test_counts_of_handle_calls_reach_the_metrics_and_the_text():
    calls = HandleCalls(("app", "A"), carried=7, not_carried={"large": 2})
    seen = overview(Front=doing(1, 0.01, calls), A=doing(1, 0.01))
    document = status.build(seen, Totals(), {})
    lines = Exposition(seen, document, Totals(), "").render().decode().splitlines()
    counted = [line.partition('Front",')[2] for line in lines if "handle_calls_total{" in line]
    assert counted == ['reason="",via="link"} 7.0', 'reason="large",via="serve"} 2.0']
    assert not any('deployment="A"' in line for line in lines if line.startswith("ray_serve"))
    rows = [line.split()[:6] for line in status_command.render(document).splitlines()]
    assert ["app", "Front", "A", "large", "2", "7"] in rows


def test_no_diagnosis_outlives_the_bridge_that_measured_it():
    seen = overview(Front=doing(2, 0.5, to("Model", 2, 0.5)), Model=doing(2, 0.5))
    assert status.build(seen, Totals(), {})["diagnoses"]
    assert not status.build(dataclasses.replace(seen, bridge=None), Totals(), {})["diagnoses"]


def test_an_application_is_shown_although_serves_states_cannot_be_read():
    seen = overview()
    seen.table.states.clear()
    document = status.build(seen, Totals(), {})
    [app] = document["applications"]
    assert (app["state"], [d["name"] for d in app["deployments"]]) == (None, ["Front"])
    assert "/app" in status_command.render(document)


def test_a_clients_errors_are_told_from_the_servers_and_splits_are_shown():
    codes = {"404": 1, "499": 2, "1009": 4, "500": 10, "1011": 20}
    counts = [("http_errors", ("app", "/", "GET", code), n) for code, n in codes.items()]
    counts += [("grpc_errors", ("app", "", "m", c), 100) for c in ("NOT_FOUND", "INTERNAL")]
    report, totals, recent = Measurements(counts), Totals(), Recent(lambda: 0)
    totals.add(report)
    recent.add(report)
    config = Config.model_validate({"apps": {"app": {"split": {"app": "90%", "next": "10%"}}}})
    seen = dataclasses.replace(overview(), config=config)
    document = status.build(seen, totals, recent.by_application())
    [app] = document["applications"]
    assert (app["errors"], app["client_errors"], app["server_errors"]) == (237, 105, 130)
    assert app["clients_left"] == 2
    assert app["recent"]["client_errors_per_second"] == 105 / 2
    assert app["recent"]["server_errors_per_second"] == 130 / 2
    assert "Split: app sends 90% to app, 10% to next" in status_command.render(document)
