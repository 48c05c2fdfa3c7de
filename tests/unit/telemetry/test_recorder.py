import asyncio
import json
import os
import random
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.admin import status, status_command, totals
from gateway.admin.exposition import Snapshot
from gateway.admin.overview import Overview
from gateway.admin.recent import Recent
from gateway.agent.vitals import container_totals
from gateway.base.errors import UserError
from gateway.base.request import HTTP, Request
from gateway.config.settings import Settings
from gateway.telemetry import access_log
from gateway.telemetry.metric import Histogram, fold
from gateway.telemetry.recorder import Recorder
from tests.support.cluster import free_port
from tests.support.process import ROOT, environment, eventually


def request(**fields):
    basics = {"app": "app", "route": "/app", "outcome": "200"}
    return Request(HTTP, "GET", b"/app", b"", [], "1.1", "http", None, None, **basics | fields)


def report_of(*timed):
    async def record():
        recorder = Recorder(Settings())
        for seconds, one in timed:
            recorder.finished(one, seconds, None)
        return recorder.take_report()

    return asyncio.run(record())


def overview(app="app"):
    records = {
        ("app", app): {"route": "/app", "ingress": "Model"},
        ("deployment", (app, "Model")): {},
    }
    return Overview("id", True, False, None, None, records, {}, [], 0, [])


def run_python(code):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)


@given(st.lists(st.integers(0, 12)))
def test_a_bucket_holds_the_values_up_to_its_bound(values):
    counts, total = fold(values, (1, 5, 10))
    ranges = ((-1, 1), (1, 5), (5, 10), (10, 99))
    assert counts == [sum(low < value <= high for value in values) for low, high in ranges]
    assert total == sum(values)


def test_quantiles():
    histogram = Histogram((10, 20, 40))
    assert (histogram.quantile(0.5), histogram.mean) == (None, None)
    histogram.add([0, 8, 0, 2], 500)
    assert (histogram.quantile(0.4), histogram.quantile(0.99), histogram.mean) == (15, 40, 50)


def test_only_requests_that_a_replica_answered_are_split_into_phases():
    answered = request(queue_seconds=0.25, replica_seconds=0.5)
    now = [0.0]
    recent = Recent(lambda: now[0])
    recent.add(report_of((1, answered), (3, request()), (5, request(outcome="503"))))

    traffic = recent.by_application()["app"]
    means = {name: histogram.mean for name, histogram in traffic.phases.items()}
    assert means == {"total": 3, "queue": 0.25, "replica": 0.5, "overhead": 0.25}
    assert (traffic.requests, traffic.errors) == (3, 1)
    now[0] = 11
    assert recent.by_application() == {}


def test_a_metric_has_a_bounded_number_of_series(monkeypatch):
    monkeypatch.setattr(totals, "MAX_SERIES", 3)
    now = [0.0]
    sums = totals.Totals(lambda: now[0])

    def add(apps):
        sums.add({"counts": [("mirrors_dropped", (app,), 1) for app in apps], "histograms": []})
        return dict(sums.by_application("mirrors_dropped"))

    assert add("abcdea") == {"a": 2, "b": 1, "c": 1, "other": 2}
    now[0] = 4000
    assert add("bf") == {"a": 2, "b": 2, "f": 1, "other": 2}


def test_the_manual_lists_every_metric():
    sums = totals.Totals()
    snapshot = Snapshot(overview(), status.build(overview(), sums, {}), sums, "")
    exported = set(re.findall(r"# TYPE ((?:gateway|ray)_\w+)", snapshot.render().decode()))
    manual = (ROOT / "docs" / "metrics.md").read_text()
    listed = re.findall(r"^\| `((?:gateway|ray)_\w+)`", manual, re.M)
    assert exported == {name.replace("P", p) for name in listed for p in ("http", "grpc")}


@pytest.mark.parametrize("form", ["text", "json"])
def test_no_text_breaks_an_access_log_line(form):
    reader, writer = os.pipe()
    log = access_log.AccessLog(form, writer)
    alphabet = '\n\r\x1b\x00\x7f\x85\u2028\ud800"\\= a\U0001f600'
    chance = random.Random(0)
    for size in (1, 5, 50, 100_000):
        text = "".join(chance.choices(alphabet, k=size)) + " key=admin"
        log.add(request(id=text, model_id=text, facts={"model": text, "status": "0"}), 0.001, None)
    log.close()
    os.close(writer)

    with open(reader, encoding="ascii", newline="") as file:
        lines = file.read().removesuffix("\n").split("\n")
    assert len(lines) == 4
    for line in lines:
        assert line.isprintable()
        assert len(line) < 4096
        if form == "json":
            assert json.loads(line)["status"] == "200"
        else:
            assert "key=" not in re.sub(r'"(\\.|[^"\\])*"', "", line)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_reader_that_stops_costs_lines_and_no_time(blocking, monkeypatch):
    monkeypatch.setattr(access_log, "_MAX_WAITING_LINES", 1000)
    reader, writer = os.pipe()
    os.set_blocking(writer, blocking)
    log = access_log.AccessLog("json", writer)
    for _ in range(20_000):
        log.add(request(), 0.001, None)
    dropped = log.flush()

    assert dropped > 0
    with open(reader) as file:
        for _ in range(20_000 - dropped):
            assert json.loads(file.readline())["path"] == "/app"
        log.close()
        os.close(writer)
        assert file.read() == ""


def test_lines_that_cannot_be_written_are_counted():
    reader, writer = os.pipe()
    os.close(reader)
    log = access_log.AccessLog("text", writer)
    log.add(request(), 0.001, None)
    assert eventually(log.flush) == 1
    log.close()
    os.close(writer)


def test_quoted_text_cannot_pose_as_a_log_entry():
    code = (
        "import logging; from gateway.base import logs; logs.configure('test');"
        "logging.getLogger('gateway').error('%s', 'a\\nERROR forged\\r\\x1b[2J\\u2028b')"
    )
    first, second = run_python(code).stderr.splitlines()
    assert first.endswith("ERROR test: a")
    assert second == r"    ERROR forged\r\x1b[2J\u2028b"


def test_a_process_exits_though_nobody_reads_its_log():
    code = (
        "import logging; from gateway.base import logs; logs.configure('test');"
        "[logging.getLogger('gateway').error('x' * 100) for _ in range(12_000)]"
    )
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE) as process:
        assert process.wait(60) == 0


def test_a_worker_loads_no_library_that_only_the_admin_port_or_tracing_needs():
    code = "import sys, gateway.worker.main; print(*sys.modules)"
    loaded = set(run_python(code).stdout.split())
    assert "gateway.telemetry.recorder" in loaded
    assert not loaded & {"aiohttp", "prometheus_client", "opentelemetry"}


def test_tracing_names_the_missing_extra():
    code = "import sys; sys.modules['opentelemetry'] = None; import gateway.telemetry.tracing"
    assert "UserError: --trace needs OpenTelemetry" in run_python(code).stderr


def test_status_cannot_steer_a_terminal():
    text = status_command.render(status.build(overview("\x1b[2Jname\n"), totals.Totals(), {}))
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


def test_a_containers_cpu_limit_counts_as_its_node(tmp_path):
    assert container_totals(tmp_path) == {}
    (tmp_path / "cpu.stat").write_text("usage_usec 8000000\nnr_periods 50\nnr_throttled 30\n")
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert container_totals(tmp_path) == {}
    (tmp_path / "cpu.max").write_text("200000 100000\n")
    assert container_totals(tmp_path) == {"limit_used": 4, "throttled": 3}
