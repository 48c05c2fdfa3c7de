"""The same request to Serve's proxy and to the gateway gets the same answer.

docs/compatibility.md lists the differences that are set aside here.
"""

import uuid

import pytest
from starlette.responses import StreamingResponse

from tests.apps.probe import deployment
from tests.support.raw import Connection

pytestmark = pytest.mark.usefixtures("api")

_FRAMING = {"date", "server", "content-length", "transfer-encoding", "connection"}
_UNBUFFERED = ("x-accel-buffering", "no")  # a listed difference, with a test of its own


def _comparable(status, headers, body):
    kept = [pair for pair in headers if pair[0] not in _FRAMING and pair != _UNBUFFERED]
    return status, sorted(kept), body


@pytest.fixture
def both(cluster, gateway, http):
    def send(method, path, headers=None, **options):
        headers = {"host": "example.test", "x-request-id": "same", **(headers or {})}
        answers = []
        for url in (gateway.url, cluster.proxy_url):
            answer = http.request(method, url + path, headers=headers, **options)
            body = answer.content
            if body.startswith(b'{"app"'):
                body = answer.json()
                body["client"] = body["client"][0]
            answers.append(_comparable(answer.status_code, answer.headers.multi_items(), body))
        assert answers[0] == answers[1]
        return answers[0][0]

    return send


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/probe", 200),
        ("GET", "/probe/", 200),
        ("DELETE", "/probe/a%2Fb/caf%C3%A9?x=%20&x=2", 200),
        ("GET", "/%70robe/x", 200),
        ("GET", "/probe//x", 200),
        ("GET", "/probes", 404),
        ("GET", "//probe", 404),
        ("GET", "/", 404),
        ("GET", "/-/healthz", 200),
        ("POST", "/-/healthz", 200),
        ("HEAD", "/probe/respond?body=text", 200),
        ("GET", "/probe/fail", 500),
        ("GET", "/probe/respond?status=204", 204),
        ("GET", "/probe/respond?status=304", 304),
        ("GET", "/probe/respond?status=499&body=odd&header=a:1&header=a:2", 499),
        ("GET", "/probe/stream?count=50", 200),
        ("GET", "/api/items/7?q=x", 200),
        ("GET", "/api/items/seven", 422),
        ("PUT", "/api/items/7", 405),
        ("POST", "/api/items", 307),
        ("GET", "/api/nothing", 404),
        ("GET", "/api/teapot", 418),
        ("GET", "/api/fail", 500),
        ("GET", "/api/where", 200),
        ("GET", "/api/cookies", 200),
        ("GET", "/api/lines", 200),
        ("GET", "/api/child", 200),
        ("GET", "/api/docs", 200),
        ("GET", "/api/openapi.json", 200),
    ],
)
def test_answers_match(both, method, path, status):
    assert both(method, path) == status


def test_routes_match(cluster, gateway, http):
    assert http.get(f"{gateway.url}/-/routes").json() == (
        http.get(f"{cluster.proxy_url}/-/routes").json()
    )


def test_bodies_match(both):
    assert both("POST", "/api/items/", json={"name": "tea", "price": 2}) == 201
    assert both("POST", "/api/items/", content=b"{") == 422
    assert both("POST", "/probe", content=bytes(range(256)) * 8000) == 200
    assert both("POST", "/probe", data={"a": "b"}) == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"x-forwarded-for": "203.0.113.9, 127.0.0.1", "x-forwarded-proto": "https"},
        {"x-forwarded-for": "198.51.100.1, 203.0.113.9"},
        {"x-forwarded-proto": "gopher"},
        {"serve_multiplexed_model_id": "m"},
        {"x-request-timeout-seconds": "soon"},
        {"x-request-timeout-seconds": "0"},
    ],
    ids=str,
)
def test_steering_headers_match(both, headers):
    assert both("GET", "/probe", headers) == 200


def test_timeouts_match(both, ray_version):
    if ray_version < (2, 58):
        pytest.skip("this Ray's proxy has no timeout header")
    assert both("GET", "/probe?sleep=60", {"x-request-timeout-seconds": "0.2"}) == 408


def test_a_request_without_an_id_is_given_one(gateway, http):
    answer = http.get(f"{gateway.url}/probe")
    given = answer.headers["x-request-id"]
    assert ["x-request-id", given] in answer.json()["headers"]
    assert given != http.get(f"{gateway.url}/probe").headers["x-request-id"]
    assert uuid.UUID(given).version == 4


def _function(request):
    return {"path": request.url.path}


class _Sync:
    def __call__(self, request):
        kinds = {"bytes": b"\x00", "text": "é", "none": None, "list": [1, {"a": 2.5}]}
        kinds["stream"] = StreamingResponse(iter(["a", "b"]))
        return kinds[request.query_params["kind"]]


def test_plain_callables_match(deploy, both):
    deploy(
        function=lambda: deployment(_function).bind(),
        sync=lambda: deployment(_Sync).bind(),
        routes={"sync": "/function/sync"},
    )
    assert both("GET", "/function/synchronous") == 200
    for kind in ("bytes", "text", "none", "list", "stream"):
        assert both("GET", f"/function/sync?kind={kind}") == 200


_HOST = b"host: x\r\nx-request-id: same\r\n"


def _get(lines=b"", start=b"GET /probe HTTP/1.1"):
    return start + b"\r\n" + _HOST + lines + b"\r\n"


def _chunked(body):
    return _get(b"transfer-encoding: chunked\r\n", b"POST /probe HTTP/1.1") + body


def _post(lines, body=b"hello"):
    return _get(lines, b"POST /probe HTTP/1.1") + body


RAW = {
    "underscore and dot": (_get(b"a_b: 1\r\na.b: 2\r\n"), 200),
    "150 headers": (_get(b"".join(b"h%d: v\r\n" % n for n in range(150))), 200),
    "4 KB of headers": (_get(b"cookie: %s\r\n" % (b"c" * 4000)), 200),
    "16 KB of headers": (_get(b"cookie: %s\r\n" % (b"c" * 16000)), 200),
    "64 KB of headers": (_get(b"cookie: %s\r\n" % (b"c" * 64000)), 200),
    "long URL": (_get(start=b"GET /probe?%s HTTP/1.1" % (b"q" * 32000)), 200),
    "HTTP/1.0": (_get(start=b"GET /probe HTTP/1.0"), 200),
    "no host": (b"GET /probe HTTP/1.1\r\nx-request-id: same\r\n\r\n", 200),
    "OPTIONS": (_get(start=b"OPTIONS /probe HTTP/1.1"), 200),
    "OPTIONS *": (_get(start=b"OPTIONS * HTTP/1.1"), 404),
    "absolute form": (_get(start=b"GET http://example.test/probe?a=1 HTTP/1.1"), 200),
    "leading CRLF": (b"\r\n" + _get(), 200),
    "PROPFIND": (_get(start=b"PROPFIND /probe HTTP/1.1"), 200),
    "PURGE": (_get(start=b"PURGE /probe HTTP/1.1"), 200),
    "QUERY": (_get(start=b"QUERY /probe HTTP/1.1"), 200),
    "close in a list": (_get(b"connection: te, close\r\n"), 200),
    "duplicate headers": (_get(b"a: 1\r\nA: 2\r\n"), 200),
    "non-ASCII values": (_get("a: café\r\n".encode() + b"b: \xff\xfe\r\n"), 200),
    "percent-encoding": (_get(start=b"GET /probe/%2e%2E/%FF?%zz=%00 HTTP/1.1"), 200),
    "chunked": (_chunked(b"2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n"), 200),
    "chunk extension": (_chunked(b"5;a=b\r\nhello\r\n0\r\n\r\n"), 200),
    "expects 100": (_post(b"expect: 100-continue\r\ncontent-length: 5\r\n"), 200),
    "length and chunked": (_post(b"content-length: 5\r\ntransfer-encoding: chunked\r\n"), 400),
    "invalid length": (_post(b"content-length: 5x\r\n"), 400),
    "negative length": (_post(b"content-length: -5\r\n"), 400),
    "conflicting lengths": (_post(b"content-length: 0\r\ncontent-length: 5\r\n"), 400),
    "bad chunk size": (_chunked(b"g\r\nhello\r\n0\r\n\r\n"), 400),
    "bad chunk ending": (_chunked(b"5\r\nhelloXX0\r\n\r\n"), 400),
    "gzip coding": (_post(b"transfer-encoding: gzip\r\n"), 400),
    "space before colon": (_get(b"content-length : 5\r\n"), 400),
    "not HTTP": (b"\x16\x03\x01\x02\x00\x01\r\n\r\n", 400),
}


def _raw_answer(port, data, piece=None):
    with Connection(port) as connection:
        answer = connection.send(data, piece).answer()
        if answer.status == 400:
            assert connection.is_closed_by_peer()
            return 400, answer.body
    body = answer.body
    if answer.status == 200:
        body = answer.json() | {"client": None}
    return answer.status, body


@pytest.mark.parametrize("case", RAW)
def test_raw_requests_get_uvicorns_answer(cluster, each_engine, case):
    data, status = RAW[case]
    expected = _raw_answer(cluster.proxy_port, data)
    assert expected[0] == status
    assert _raw_answer(each_engine.port, data) == expected
    assert _raw_answer(each_engine.port, data, piece=3 + len(data) // 60) == expected
