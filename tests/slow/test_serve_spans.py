"""Serve traces only on a cluster that was started with tracing on."""

import json
import re
import secrets

import grpc
import httpx
import pytest

from tests.apps.api import build as build_api
from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.apps.probe import probe
from tests.support.cluster import Cluster
from tests.support.gateways import Bridge, Gateway
from tests.support.process import eventually
from tests.support.spans import Collector

pytestmark = pytest.mark.slow

PARENT = "00f067aa0ba902b7"
TO_FILES = "ray.serve._private.tracing_utils:default_tracing_exporter"


@pytest.fixture(scope="module")
def cluster():
    with Cluster({"RAY_SERVE_TRACING_EXPORTER_IMPORT_PATH": TO_FILES}) as cluster:
        cluster.start_serve().deploy(api=build_api, probe=probe())
        yield cluster


@pytest.fixture(scope="module")
def bridge(cluster):
    with Bridge(cluster) as bridge:
        yield bridge


def spans_of(cluster, trace):
    files = cluster.home.glob("ray/session_latest/logs/serve/spans/*")
    texts = re.findall(r"^\{.*?^\}", "".join(f.read_text() for f in files), re.M | re.S)
    return [s for s in map(json.loads, texts) if s["context"]["trace_id"] == f"0x{trace}"]


def lineage(cluster, trace, deployment):
    """The ids of the ancestors of the deployment's span, nearest first."""
    spans = spans_of(cluster, trace)
    parents = {span["context"]["span_id"]: span["parent_id"] for span in spans}
    own = [s for s in spans if s["name"].startswith(f"replica_handle_request {deployment} ")]
    assert own, [span["name"] for span in spans]
    line = [own[0]["parent_id"]]
    while line[-1] in parents:
        line.append(parents[line[-1]])
    return [span_id.removeprefix("0x") for span_id in line]


def test_a_clients_trace_reaches_serves_spans(cluster, bridge):
    over_http, over_grpc = secrets.token_hex(16), secrets.token_hex(16)
    with Gateway(cluster.home, bridges=[bridge]).wait_until_ready() as gateway:
        headers = {"traceparent": f"00-{over_http}-{PARENT}-01"}
        httpx.get(f"{gateway.url}/api/child", headers=headers, timeout=60).raise_for_status()
        metadata = [("application", "probe"), ("traceparent", f"00-{over_grpc}-{PARENT}-01")]
        with grpc.insecure_channel(gateway.grpc) as channel:
            EchoStub(channel).Unary(Note(), metadata=metadata)

    eventually(lambda: lineage(cluster, over_http, "Api") == [PARENT])
    eventually(lambda: lineage(cluster, over_http, "Child")[-1] == PARENT)
    eventually(lambda: lineage(cluster, over_grpc, "Probe") == [PARENT])


@pytest.mark.parametrize("engine", ["socketify", "uvloop"])
def test_a_replicas_span_says_what_it_does_under_serves_proxy(cluster, bridge, engine):
    def replica_span(call):
        trace = secrets.token_hex(16)
        call({"traceparent": f"00-{trace}-{PARENT}-01", "x-request-id": "a"})
        [span] = eventually(
            lambda: [s for s in spans_of(cluster, trace) if s["name"].startswith("replica_handle")]
        )
        errors = [event["attributes"]["exception.type"] for event in span["events"]]
        return span["name"], span["attributes"], span["status"], errors

    def over_http(url):
        return replica_span(lambda headers: httpx.get(url, headers=headers, timeout=60))

    with Gateway(cluster.home, "--engine", engine, bridges=[bridge]) as gateway:
        gateway.wait_until_ready()
        for path, status in (("/probe/respond?status=503", "503"), ("/probe/fail", "500")):
            ours = over_http(gateway.url + path)
            assert ours == over_http(cluster.proxy_url + path)
            assert ours[1]["http.status_code"] == status


def test_serves_spans_hang_under_the_gateways(cluster, bridge):
    with (
        Collector() as collector,
        Gateway(cluster.home, "--trace", bridges=[bridge], env=collector.env) as gateway,
    ):
        httpx.get(f"{gateway.wait_until_ready().url}/probe", timeout=60).raise_for_status()
        [span] = eventually(lambda: collector.spans)
    eventually(lambda: lineage(cluster, span.trace_id.hex(), "Probe") == [span.span_id.hex()])
