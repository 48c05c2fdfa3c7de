import asyncio
import json
import os
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.base.request import HTTP, Request, StreamInfo
from gateway.config.settings import Settings
from gateway.supervisor.admin.traffic import Recent
from gateway.telemetry import access_log
from gateway.telemetry.metrics import Histogram, fold
from gateway.telemetry.recorder import Recorder
from tests.support.process import eventually
from tests.unit.python import run_python


def request(id="", model_id="", **fields):
    info = StreamInfo(**{"app": "app", "route": "/app", "outcome": "200"} | fields)
    start = (HTTP, "GET", b"/app", b"", [], "1.1", "http", None, None)
    return Request(*start, id=id, model_id=model_id, info=info)


def report_of(*timed):
    async def record():
        recorder = Recorder(Settings())
        for seconds, one in timed:
            recorder.finished(one, seconds, None)
        return recorder.take_report()

    return asyncio.run(record())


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
    assert (traffic.requests, traffic.errors.total()) == (3, 1)
    now[0] = 11
    assert recent.by_application() == {}


@pytest.mark.parametrize("form", ["text", "json"])
def test_no_text_breaks_an_access_log_line(form):
    reader, writer = os.pipe()
    log = access_log.AccessLog(form, writer)
    alphabet = '\n\r\x1b\x00\x7f\x85\u2028\ud800"\\= a\U0001f600'
    chance = random.Random(0)
    for size in (1, 5, 50, 100_000):
        text = "".join(chance.choices(alphabet, k=size)) + " key=admin"
        log.add(
            request(id=text, model_id=text, log_fields={"model": text, "status": "0"}), 0.001, None
        )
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


def test_tracing_names_the_missing_extra():
    code = "import sys; sys.modules['opentelemetry'] = None; import gateway.telemetry.tracing"
    assert "UserError: --trace needs OpenTelemetry" in run_python(code).stderr
