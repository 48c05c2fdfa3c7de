"""Downstream deployments in the status, the metrics and the page."""

import pytest

from tests.apps import pipeline
from tests.support.browser import Browser
from tests.support.process import eventually
from tests.support.programs import FIRST_RAY
from tests.support.traffic import traffic
from tests.support.watch import application, metric, status, status_command


@pytest.fixture(scope="module", autouse=True)
def apps(deploy):
    deploy(pipeline=pipeline.build)


def deployments(gateway):
    return {each["name"]: each for each in application(gateway, "pipeline")["deployments"]}


def diagnosis(gateway, kind, deployment):
    def found():
        now = status(gateway)
        kinds = {
            (d["application"], d["deployment"], d["kind"]): d["message"] for d in now["diagnoses"]
        }
        assert ("pipeline", deployment, kind) in kinds, (kinds, deployments(gateway))
        return kinds["pipeline", deployment, kind]

    return eventually(found, interval=0.25)


def test_handle_calls_are_named_as_the_cost(cluster, gateway, ray_version):
    with traffic(f"{cluster.proxy_url}/pipeline", clients=2):
        message = diagnosis(gateway, "handle_calls", "")
        assert metric(gateway, "gateway_handle_time_ratio", application="pipeline") > 0.4
    assert f"--link-handles {'all' if ray_version >= FIRST_RAY else 'pipeline'}" in message


def test_a_downstream_model_that_blocks_is_shown_and_named(gateway):
    with traffic(f"{gateway.url}/pipeline?block=0.5"):
        message = diagnosis(gateway, "slow_deployment", "Ranker")
        assert message.startswith("Ranker in pipeline takes ")

        def measured():
            now = deployments(gateway)
            assert now["Ranker"]["time_share"] > 0.75, now
            assert now["Ranker"]["own_ms"] == pytest.approx(500, rel=0.3), now
            return now

        now = eventually(measured, interval=0.25)
        text = status_command(gateway)
        labels = {"application": "pipeline", "deployment": "Ranker"}
        assert metric(gateway, "gateway_deployment_time_ratio", **labels) > 0.5
        assert metric(gateway, "gateway_deployment_load", **labels) > 0.5
    assert metric(gateway, "gateway_deployment_state", state="running", **labels) == 1
    assert [(name, d["state"], d["linked"]) for name, d in now.items()] == [
        ("Front", "running", True),
        ("Features", "running", False),
        ("Ranker", "running", False),
    ]
    assert [calls["deployment"] for calls in now["Front"]["calls"]] == ["Features", "Ranker"]
    rows = [line.split()[:4] for line in text.splitlines()]
    assert ["pipeline", "Ranker", "running", "1/1"] in rows


def test_an_application_of_one_deployment_has_figures_and_no_meter(gateway, http):
    http.get(f"{gateway.url}/probe")
    [alone] = application(gateway, "probe")["deployments"]
    assert (alone["state"], alone["time_share"], alone["sampled_replicas"]) == ("running", 1, [])


@pytest.mark.ci
@pytest.mark.needs("chromium")
def test_the_page_draws_the_graph_and_fits_a_phone(gateway, tmp_path):
    with Browser(tmp_path) as browser, traffic(f"{gateway.url}/pipeline?block=0.1", clients=3):
        browser.call("Page.navigate", url=gateway.admin_url)
        assert "Ranker in pipeline" in diagnosis(gateway, "blocked_event_loop", "Ranker")
        card = "[...document.querySelectorAll('section')].find(s => s.querySelector('.graph'))"

        def boxes(selector):
            found = f"[...{card}?.querySelectorAll('{selector}') ?? []]"
            return browser.evaluate(f"{found}.map(each => each.getBoundingClientRect().toJSON())")

        def is_laid_out(width, axis):
            front, *callees = boxes(".box") or [None]
            assert len(callees) == 2
            assert all(front[axis] + 50 < callee[axis] for callee in callees)
            assert len(gauges := boxes("td .gauge")) == 6
            assert all(0 < box["left"] < box["right"] <= width for box in gauges + callees)
            return browser.evaluate("document.documentElement.scrollWidth") <= width

        for width, axis in ((1200, "x"), (360, "y")):
            size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
            browser.call("Emulation.setDeviceMetricsOverride", **size)
            eventually(lambda: is_laid_out(width, axis))  # noqa: B023
        assert browser.heard("Log.entryAdded") == browser.heard("Runtime.exceptionThrown") == []
