"""HTTP/1.1 on each engine: connections, streaming, backpressure and real clients."""

import hashlib
import http.client
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import free_port
from tests.support.gateways import status_of
from tests.support.process import Process, eventually, settled
from tests.support.raw import Connection

MIB = 2**20


@pytest.fixture
def connection(each_engine):
    with Connection(each_engine.port) as connection:
        yield connection


@pytest.mark.needs("libuv1")
def test_each_engine_is_the_one_it_claims(gateway, uvloop_gateway):
    assert "The HTTP engine is socketify" in gateway.log
    assert "The HTTP engine is uvloop" in uvloop_gateway.log


def test_pipelined_requests_are_answered_in_order(connection):
    targets = ["/probe?sleep=0.2", "/nothing", "/probe/stream", "/-/healthz", "/probe?last"]
    connection.send(b"".join(b"GET %s HTTP/1.1\r\n\r\n" % t.encode() for t in targets))
    answers = [connection.answer() for _ in targets]
    assert [answer.status for answer in answers] == [200, 404, 200, 200, 200]
    assert answers[-1].json()["query"] == "last"


def test_head_has_no_body_and_leaves_the_connection_usable(connection):
    connection.send(b"HEAD /probe/respond?body=four HTTP/1.1\r\n\r\n")
    assert connection.answer("HEAD").header("content-length") == "4"
    connection.send(b"HEAD /probe/stream HTTP/1.1\r\n\r\n").answer("HEAD")
    assert connection.get("/probe").answer().json()["method"] == "GET"


@pytest.mark.parametrize(
    "head",
    [
        b"OPTIONS /probe HTTP/1.0\r\n\r\n",
        b"GET /probe/stream HTTP/1.0\r\n\r\n",
        b"GET /probe HTTP/1.1\r\nconnection: te, close\r\n\r\n",
    ],
)
def test_connections_close_when_the_client_asks(connection, head):
    answer = connection.send(head).answer()
    assert answer.status == 200
    assert answer.body
    assert connection.is_closed_by_peer()


def test_trailers_do_not_become_headers(connection):
    connection.send(
        b"POST /probe HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"
        b"5\r\nhello\r\n0\r\nx-late: 1\r\n\r\n"
    )
    seen = connection.answer().json()
    assert seen["size"] == 5
    assert "x-late" not in dict(seen["headers"])


def test_a_body_is_invited_only_when_the_request_is_welcome(each_engine, connection):
    head = b"POST %s HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: 1000000000\r\n\r\n"
    assert connection.send(head % b"/probe").line() == b"HTTP/1.1 100 Continue\r\n"
    with Connection(each_engine.port) as other:
        assert other.send(head % b"/nothing").line() == b"HTTP/1.1 404 Not Found\r\n"


def test_an_unread_body_is_not_taken_for_the_next_request(connection):
    hidden = b"GET /probe?hidden HTTP/1.1\r\n\r\n" * 10_000
    connection.post("/probe/respond?body=early", hidden)
    assert connection.answer().body == b"early"
    assert connection.get("/probe?next").answer().json()["query"] == "next"


def test_an_aborted_upload_never_looks_complete(connection, counts, tag):
    connection.post(f"/probe?tag={tag}", bytes(100_000), length=200_000)
    eventually(lambda: counts()[f"{tag} started"])
    connection.sock.shutdown(socket.SHUT_WR)
    eventually(lambda: counts()[f"{tag} cancelled"])
    assert not counts()[f"{tag} finished"]


def test_a_malformed_request_affects_no_other(each_engine, connection, http, tag):
    connection.get(f"/probe?gate={tag}")
    with Connection(each_engine.port) as other:
        other.send(b"GET /probe HTTP/1.1\r\n\r\nnonsense\r\n\r\n")
        assert [other.answer().status, other.answer().status] == [200, 400]
    http.get(f"{each_engine.url}/probe/open?name={tag}")
    assert connection.answer().status == 200


def test_an_event_leaves_before_the_next_exists(connection):
    response = connection.get("/probe/stream?count=2&pause=600").begin()
    assert response.read1() == b"data: 0\n\n"


@pytest.mark.parametrize("version", [b"1.1", b"1.0"])
def test_a_broken_stream_never_looks_complete(connection, version):
    connection.send(b"GET /probe/stream?pause=0.05&fail=1 HTTP/%s\r\n\r\n" % version)
    with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
        connection.answer()


@pytest.mark.parametrize("header", ["a:1%0D%0Aforged:1", "a%0D%0Aforged:1", "a:1%0Aforged:1"])
def test_line_breaks_in_an_applications_header_never_reach_the_wire(connection, header):
    answer = connection.get(f"/probe/respond?header={header}").answer()
    assert answer.status == 500
    assert "forged" not in str(answer.headers)


def test_a_stalled_reader_stops_the_generator(each_engine, counts, tag):
    with Connection(each_engine.port, receive_buffer=65536) as connection:
        response = connection.get(f"/probe/stream?count=100&size={MIB}&tag={tag}").begin()
        assert settled(lambda: counts()[f"{tag} sent"]) < 20
        assert len(response.read()) == 100 * MIB


def test_a_handler_that_does_not_read_stops_the_upload(each_engine, connection, http, tag):
    sent = []

    def upload():
        connection.post(f"/probe?gate={tag}", b"", length=100 * MIB)
        for _ in range(100):
            sent.append(connection.send(bytes(MIB)))
        return connection.answer().json()["size"]

    with ThreadPoolExecutor() as pool:
        uploading = pool.submit(upload)
        held = settled(lambda: len(sent))
        http.get(f"{each_engine.url}/probe/open?name={tag}")
        assert held < 50
        assert uploading.result() == 100 * MIB


@pytest.mark.parametrize("size", [5_000_000, 50_000_000])
def test_large_bodies_come_back_whole(each_engine, http, size):
    body = os.urandom(size)
    echoed = http.post(f"{each_engine.url}/probe/echo", content=body).content
    assert hashlib.sha256(echoed).digest() == hashlib.sha256(body).digest()


def _run(*command, **options):
    return subprocess.run(command, capture_output=True, check=True, timeout=120, **options).stdout


@pytest.mark.parametrize("flag", ["--http1.1", "--http1.0", "--http2"])
@pytest.mark.needs("curl")
def test_curl(each_engine, flag):
    body = os.urandom(2 * MIB)
    url = f"{each_engine.url}/probe/echo"
    assert (
        _run("curl", "-sf", "--noproxy", "*", flag, "--data-binary", "@-", url, input=body) == body
    )


@pytest.mark.parametrize("flags", [[], ["-k"]])
@pytest.mark.needs("ab")
def test_ab(each_engine, flags):
    url = f"{each_engine.url}/probe/respond?body=ok"
    report = " ".join(_run("ab", *flags, "-n", "200", "-c", "8", url).decode().split())
    assert "Complete requests: 200 Failed requests: 0" in report
    assert "Non-2xx" not in report


NGINX = """
daemon off; master_process off; pid {folder}/pid; error_log stderr;
events {{}}
http {{
  access_log off; client_max_body_size 0; underscores_in_headers on;
  client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
  uwsgi_temp_path {folder}; scgi_temp_path {folder};
  upstream gateway {{ server 127.0.0.1:{gateway}; keepalive 4; }}
  server {{
    listen 127.0.0.1:{port};
    location /old/ {{ proxy_pass http://gateway/; }}
    location / {{
      proxy_pass http://gateway; proxy_http_version 1.1; proxy_request_buffering off;
      proxy_set_header connection ""; proxy_set_header x-forwarded-proto https;
    }}
  }}
}}
"""


@pytest.mark.needs("nginx")
def test_behind_nginx(each_engine, http, tmp_path):
    port, config = free_port(), tmp_path / "nginx.conf"
    config.write_text(NGINX.format(folder=tmp_path, port=port, gateway=each_engine.port))
    url = f"http://127.0.0.1:{port}"
    with Process(["nginx", "-e", "stderr", "-c", config], tmp_path / "log") as nginx:
        nginx.wait_for(lambda: status_of(f"{url}/-/healthz") == 200)
        for base in (url, f"{url}/old"):
            assert (
                http.post(f"{base}/probe", content=iter([bytes(MIB)] * 3)).json()["size"] == 3 * MIB
            )
            assert http.get(f"{base}/probe/stream").text.count("data:") == 3
            with http.stream("GET", f"{base}/probe/stream?count=2&pause=600") as events:
                assert next(events.iter_lines()) == "data: 0"
        seen = http.get(f"{url}/probe", headers={"serve_multiplexed_model_id": "m"}).json()
        assert (seen["scheme"], seen["model"]) == ("https", "m")
