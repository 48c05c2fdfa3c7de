import dataclasses
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gateway.base.errors import UserError
from gateway.control.messages import Measurements
from gateway.control.records import (
    AppRecord,
    AppState,
    ClusterOptions,
    DeploymentRecord,
    ServeProxy,
    Snapshot,
)
from gateway.supervisor.admin import status, status_command, traffic
from gateway.supervisor.admin.exposition import Exposition
from gateway.supervisor.admin.status import Overview
from tests.support.cluster import free_port
from tests.support.process import ROOT


def overview(app="app"):
    table = Snapshot(
        apps={app: AppRecord("/app", "Model")}, deployments={(app, "Model"): DeploymentRecord()}
    )
    return Overview("id", True, False, None, None, table, {}, [], 0, [])


@pytest.mark.parametrize(
    ("proxy", "bridge", "state"),
    [
        (ServeProxy(("node",)), "[::1]:1", "running"),
        (ServeProxy(("node",), "0.0.0.0"), "ray-head:1", "running"),
        (ServeProxy(("node",)), "ray-head:1", "unhealthy"),
        (ServeProxy(), "127.0.0.1:1", "unhealthy"),
    ],
)
def test_an_application_that_needs_a_proxy_is_running_only_with_one(proxy, bridge, state):
    seen = dataclasses.replace(overview(), bridge=bridge, fallbacks={"app": "a reason"})
    seen.table.options = ClusterOptions(proxy=proxy)
    seen.table.states["app"] = AppState("running", "", "/app", "Model", {})
    assert status.build(seen, traffic.Totals(), {})["applications"][0]["state"] == state


def test_a_metric_has_a_bounded_number_of_series(monkeypatch):
    monkeypatch.setattr(traffic, "MAX_SERIES", 3)
    now = [0.0]
    sums = traffic.Totals(lambda: now[0])

    def add(apps):
        sums.add(Measurements([("mirrors_dropped", (app,), 1) for app in apps]))
        return dict(sums.by_application("mirrors_dropped"))

    assert add("abcdea") == {"a": 2, "b": 1, "c": 1, "other": 2}
    now[0] = 4000
    assert add("bf") == {"a": 2, "b": 2, "f": 1, "other": 2}


def test_the_manual_lists_every_metric():
    sums = traffic.Totals()
    snapshot = Exposition(overview(), status.build(overview(), sums, {}), sums, "")
    exported = set(re.findall(r"# TYPE ((?:gateway|ray)_\w+)", snapshot.render().decode()))
    manual = (ROOT / "docs/metrics.md").read_text()
    listed = re.findall(r"^\| `((?:gateway|ray)_\w+)`", manual, re.M)
    assert exported == {name.replace("P", p) for name in listed for p in ("http", "grpc")}


def test_status_cannot_steer_a_terminal():
    text = status_command.render(status.build(overview("\x1b[2Jname\n"), traffic.Totals(), {}))
    assert r"\x1b[2Jname\n" in text
    assert "\x1b" not in text


def test_status_says_when_nothing_listens():
    with pytest.raises(
        UserError, match=r"No gateway answers at 127.0.0.1:\d+ \(Connection refused"
    ):
        status_command.show("0.0.0.0", free_port(), False)


def test_status_says_when_something_else_listens():
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request).start()
        with pytest.raises(UserError, match="is not a gateway's admin port"):
            status_command.show("127.0.0.1", server.server_port, False)
