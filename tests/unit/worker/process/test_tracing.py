import secrets
import signal

import grpc
import pytest

from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.support.process import eventually
from tests.support.spans import Collector

PARENT = "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def tracing(collector, start_module_gateway):
    return start_module_gateway("--trace", env=collector.env)


@pytest.fixture
def trace():
    return secrets.token_hex(16)


def passed_on(http, gateway, traceparent):
    headers = {"traceparent": traceparent, "tracestate": "vendor=1"}
    return dict(http.get(f"{gateway.url}/probe", headers=headers).json()["headers"])


def test_traceparent_passes_unchanged_without_the_flag(gateway, http, trace):
    traceparent = f"00-{trace}-{PARENT}-01"
    assert passed_on(http, gateway, traceparent)["traceparent"] == traceparent


def test_the_gateways_span_stands_between_client_and_replica(tracing, collector, http, trace):
    seen = passed_on(http, tracing, f"00-{trace}-{PARENT}-01")

    [span] = eventually(lambda: collector.of_trace(trace))
    assert (span.name, span.parent_span_id.hex()) == ("GET /probe", PARENT)
    assert seen["traceparent"] == f"00-{trace}-{span.span_id.hex()}-01"
    assert seen["tracestate"] == "vendor=1"
    attributes = {attribute.key: attribute.value for attribute in span.attributes}
    assert attributes["http.response.status_code"].int_value == 200
    assert attributes["url.path"].string_value == "/probe"
    assert attributes["gateway.replica_ms"].double_value > 0


def test_a_garbled_traceparent_starts_a_new_trace(tracing, collector, http):
    trace = passed_on(http, tracing, "nonsense")["traceparent"].split("-")[1]
    [span] = eventually(lambda: collector.of_trace(trace))
    assert not span.parent_span_id


def test_a_failed_grpc_call_marks_its_span(tracing, collector, trace):
    metadata = [("application", "probe"), ("traceparent", f"00-{trace}-{PARENT}-01")]
    with grpc.insecure_channel(tracing.grpc) as channel, pytest.raises(grpc.RpcError):
        EchoStub(channel).Unary(Note(text="fail"), metadata=metadata)
    [span] = eventually(lambda: collector.of_trace(trace))
    assert span.name == "gatewaytest.Echo/Unary"
    attributes = {attribute.key: attribute.value.string_value for attribute in span.attributes}
    assert (attributes["rpc.system.name"], attributes["rpc.method"]) == ("grpc", span.name)
    assert attributes["rpc.status_code"] == attributes["error.type"] == "INTERNAL"
    assert attributes["exception.type"] == "ValueError"
    assert span.status.code == span.status.STATUS_CODE_ERROR


def test_stopping_flushes_spans_and_access_log(collector, start_gateway, http, trace):
    env = collector.env | {"OTEL_BSP_SCHEDULE_DELAY": "600000"}
    gateway = start_gateway("--trace", "--access-log", "text", env=env)
    passed_on(http, gateway, f"00-{trace}-{PARENT}-01")
    gateway.send_signal(signal.SIGTERM)

    assert gateway.wait() == 0
    assert len(collector.of_trace(trace)) == 1
    [line] = [line for line in gateway.log.splitlines() if f"trace_id={trace}" in line]
    assert line.split()[1:4] == ["GET", "/probe", "200"]
