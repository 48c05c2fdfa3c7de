import hashlib
import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from websockets.sync.client import connect

from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.support.gateways import TOKEN
from tests.support.process import eventually
from tests.support.raw import Connection
from tests.support.watch import application, metric, samples, status, status_command

REQUESTS = "ray_serve_num_http_requests_total"
ERRORS = "ray_serve_num_http_error_requests_total"
SECRET = "sesame-0123456789"
OPEN = {"auth": "none"}


@pytest.fixture(scope="module")
def watched(api, start_module_gateway):
    """Two workers, with everything that shows a request switched on."""
    config = {
        "keys": [
            {"name": "alice", "secret_env": "ALICE"},
            {"name": "bob", "sha256": hashlib.sha256(b"bob's").hexdigest()},
        ],
        "apps": {"api": OPEN, "single": OPEN, "prbe": OPEN},
    }
    options = ("--workers", 2, "--access-log", "json", "--server-timing")
    gateway = start_module_gateway(*options, config=config, env={"ALICE": SECRET})
    eventually(lambda: len(status(gateway)["workers"]) == 2)
    yield gateway
    assert "Traceback" not in gateway.log


def access_lines(gateway, request_id):
    lines = [json.loads(line) for line in gateway.log.split("\n")[:-1] if line.startswith("{")]
    return [line for line in lines if request_id in line.get("request_id", "")]


def test_requests_have_serves_names_and_a_route_template(watched, http):
    for number in range(20):
        http.get(f"{watched.url}/api/items/{number}", headers={"connection": "close"})
    http.get(f"{watched.url}/api/teapot")

    labels = {"application": "api", "route": "/api/items/{number}", "method": "GET"}
    assert metric(watched, REQUESTS, **labels, status_code="200") == 20
    assert metric(watched, "ray_serve_http_request_latency_ms_count", **labels) == 20
    assert metric(watched, ERRORS, **labels) == 0
    teapot = {"route": "/api/teapot", "error_code": "418"}
    assert metric(watched, ERRORS, **teapot) == 1
    by_deployment = "ray_serve_num_deployment_http_error_requests_total"
    assert metric(watched, by_deployment, **teapot, deployment="Api") == 1


def test_grpc_calls_are_counted(watched):
    with grpc.insecure_channel(watched.grpc) as channel:
        call, to = EchoStub(channel).Unary, [("application", "single")]
        call(Note(text="hello"), metadata=to)
        with pytest.raises(grpc.RpcError):
            call(Note(text="status NOT_FOUND"), metadata=to)

    labels = {"application": "single", "route": "single", "method": "/gatewaytest.Echo/Unary"}
    assert metric(watched, "ray_serve_num_grpc_requests_total", **labels, status_code="OK") == 1
    errors = "ray_serve_num_grpc_error_requests_total"
    assert metric(watched, errors, **labels, error_code="NOT_FOUND") == 1


def test_a_websocket_counts_as_http_with_its_close_code(watched):
    with connect(f"ws://127.0.0.1:{watched.port}/api/ws"):
        assert metric(watched, "ray_serve_num_ongoing_http_requests") == 1
    eventually(lambda: metric(watched, REQUESTS, method="WS", status_code="1000") == 1)
    assert metric(watched, ERRORS, method="WS") == 0


def test_time_is_split_between_queue_and_replica(watched, http):
    def seconds(phase):
        return metric(watched, f"gateway_{phase}_seconds_sum", application="single")

    phases = ("request", "queue_wait", "replica", "overhead")
    before = [seconds(phase) for phase in phases]
    with ThreadPoolExecutor() as pool, Connection(watched.port) as first:
        # It holds the only slot until its body is complete.
        first.post("/single", b"a", length=1_000_001)
        eventually(lambda: metric(watched, "ray_serve_num_ongoing_requests_at_replicas") == 1)
        second = pool.submit(http.get, f"{watched.url}/single?sleep=0.1")
        eventually(lambda: metric(watched, "ray_serve_deployment_queued_queries") == 1)
        time.sleep(0.3)
        assert first.send(bytes(1_000_000)).answer().status == 200
    whole, queue, replica, rest = (seconds(p) - b for p, b in zip(phases, before, strict=True))

    assert queue >= 0.3
    assert replica >= 0.35
    assert whole == pytest.approx(queue + replica + rest, abs=0.005)
    timing = second.result().headers["server-timing"]
    ms = {name: float(value) for name, value in re.findall(r"(\w+);dur=([\d.]+)", timing)}
    assert ms["queue"] >= 300
    assert ms["replica"] >= 95
    assert ms["total"] == pytest.approx(ms["queue"] + ms["replica"] + ms["gateway"], abs=2)


def test_timing_and_access_log_are_off_unless_asked_for(gateway, http, tag):
    response = http.get(f"{gateway.url}/probe", headers={"x-request-id": tag})
    status(gateway)
    assert "server-timing" not in response.headers
    assert tag not in gateway.log


def test_the_access_log_describes_a_request(watched, http, tag):
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    headers = {"x-request-id": tag, "traceparent": f"00-{trace}-00f067aa0ba902b7-01"}
    http.get(f"{watched.url}/-/healthz", headers=headers)
    http.get(f"{watched.url}/api/items/7?q=private", headers=headers)

    [line] = eventually(lambda: access_lines(watched, tag))
    expected = {"method": "GET", "path": "/api/items/7", "status": "200", "trace_id": trace}
    assert line.items() >= expected.items()
    assert (line["application"], line["route"]) == ("api", "/api/items/{number}")
    assert line["ms"] >= line["replica_ms"] > 0


def test_client_text_adds_no_label_and_forges_no_line(watched, http, tag):
    def send(text, method):
        headers = {"x-request-id": f'{tag}"}}\u2028\x85{text}'.encode()}
        headers["serve_multiplexed_model_id"] = text
        for path in (f"/{text}", f"/api/{text}%0Aforged", f"/api/items/{text}", f"/single/{text}"):
            http.request(method, watched.url + path, headers=headers)
        with grpc.insecure_channel(watched.grpc) as channel:
            for path in (f"/{text}/{text}", "/gatewaytest.Echo/Unary"):
                with pytest.raises(grpc.RpcError):
                    channel.unary_unary(path)(b"", metadata=[("application", text)])

    def series():
        found = [s for s in samples(watched) if s.name.startswith("ray_serve")]
        return {(sample.name, *sample.labels.items()) for sample in found}

    send("first", "PURGE")
    known = series()
    for method in ("LINK", "MERGE", "SEARCH"):
        send(method.lower(), method)

    assert series() == known
    eventually(lambda: len(access_lines(watched, tag)) == 16)
    assert watched.log.splitlines() == watched.log.split("\n")[:-1]


def test_secrets_appear_nowhere(watched, http, tag):
    for secret, code in ((SECRET, 200), ("wrong-" + SECRET, 401)):
        headers = {"authorization": f"Bearer {secret}", "x-request-id": tag, "cookie": secret}
        assert http.get(f"{watched.url}/probe?key={secret}", headers=headers).status_code == code
    with Connection(watched.admin_port) as connection:
        connection.send(f"GET / HTTP/1.1\r\nauthorization : Bearer {SECRET}\r\n\r\n".encode())
        assert b" 400 " in connection.sock.recv(100)
    eventually(lambda: len(access_lines(watched, tag)) == 2)

    lines = {line["status"]: line for line in access_lines(watched, tag)}
    assert (lines["200"]["key"], lines["401"]["reason"]) == ("alice", "no_key")
    assert metric(watched, "gateway_refusals_total", application="probe", reason="no_key") == 1
    pages = [http.get(watched.admin_url + path).text for path in ("/", "/status", "/metrics")]
    everything = "".join([*pages, watched.log])
    for secret in (SECRET, TOKEN, hashlib.sha256(b"bob's").hexdigest()):
        assert secret not in everything


def test_bytes_that_are_no_request_count_as_a_refusal(watched):
    with Connection(watched.port) as connection:
        connection.send(b"nonsense\r\n\r\n")
        eventually(lambda: metric(watched, "gateway_refusals_total", reason="bad_request") == 1)


@pytest.mark.needs("promtool")
def test_promtool_accepts_the_metrics(watched, http):
    http.get(f"{watched.url}/single")
    text = http.get(f"{watched.admin_url}/metrics").text
    check = subprocess.run(
        ["promtool", "check", "metrics"], input=text, text=True, capture_output=True
    )
    # Its one complaint is about a name that Serve chose.
    assert sorted((check.stdout + check.stderr).splitlines()) == [
        f"ray_serve_{protocol}_request_latency_ms metric names should not contain abbreviated units"
        for protocol in ("grpc", "http")
    ]


def test_status_shows_replicas_links_and_warnings(cluster, watched, http):
    http.get(f"{watched.url}/single")
    [replica] = cluster.replicas("single")

    rows = [line.split() for line in status_command(watched).splitlines()]
    assert rows[0][:2] == ["Gateway", "ready,"]
    assert ["single", "/single", "link"] in [row[:3] for row in rows]
    expected = ["single", "Probe", replica["replica_id"], "127.0.0.1", "open", "0/1"]
    assert expected in [row[:6] for row in rows]
    assert any(row[:1] == ["Warning:"] and "prbe," in row for row in rows)
    assert json.loads(status_command(watched, "--json"))["id"] == status(watched)["id"]
    assert metric(watched, "gateway_warnings") == len(status(watched)["warnings"]) > 0
    assert metric(watched, "gateway_replicas", application="single", link="open") == 1


def test_the_admin_port_only_reads(watched, http):
    for path in ("/", "/status", "/metrics"):
        assert http.post(watched.admin_url + path).status_code == 405


def test_counters_outlive_workers(watched, http):
    http.get(f"{watched.url}/single")
    before = application(watched, "single")["requests"]
    for worker in watched.workers():
        worker.kill()
    eventually(lambda: metric(watched, "gateway_worker_restarts_total") == 2)

    http.get(f"{watched.url}/single", headers={"connection": "close"})
    eventually(lambda: application(watched, "single")["requests"] == before + 1)
