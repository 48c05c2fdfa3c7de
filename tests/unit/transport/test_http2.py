"""HTTP/2 with real clients, and its limits frame by frame. See also test_misbehaviour.py."""

import asyncio
import contextlib
import hashlib
import json
import logging
import os
import time

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from gateway.transport import server
from gateway.transport.http2.connection import MAX_STREAMS, FrameCounter
from tests.support import http2
from tests.support.authority import Authority
from tests.support.browser import Browser
from tests.support.http2 import DATA, GOAWAY, HEADERS, RST_STREAM, frame, word
from tests.support.misbehaviour import push
from tests.unit.agent.replica import until
from tests.unit.rig import all_is_released, key, on_uvloop, stack

ENGINES = ["socketify", "uvloop", "tls"]
LARGE = os.urandom(6_000_000)


async def describe(request):
    digest = hashlib.sha256(await request.body()).hexdigest()
    seen = {"version": request.scope["http_version"], "url": str(request.url), "digest": digest}
    return JSONResponse(seen | {"cookies": request.headers.getlist("cookie")})


async def events(request):
    async def produce():
        yield b"data: first\n\n"
        if "fail" in request.query_params:
            raise ValueError("the handler failed")
        await asyncio.sleep(float(request.query_params.get("seconds", 600)))
        yield b"data: last\n\n"

    return StreamingResponse(produce(), media_type="text/event-stream")


async def answer(request):
    """The query gives its status and its headers."""
    headers = dict(request.query_params)
    return Response(b"hello", int(headers.pop("status", 200)), headers, "text/html")


async def large(request):
    return Response(LARGE)


app = Starlette(
    routes=[
        Route(f"/{each.__name__}", each, methods=["GET", "POST"])
        for each in (describe, events, answer, large)
    ]
)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls")).issue("server")


@pytest.fixture(autouse=True)
def nothing_crashes(caplog):
    yield
    records = [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]
    assert [r.message for r in records if r.exc_info and "ngh2" in repr(r.exc_info[0])] == []
    assert [r.message for r in records if r.name == "asyncio"] == []


def url_of(served):
    return f"{'https' if served.target.tls else 'http'}://127.0.0.1:{served.target.port}/app"


def client_of(served):
    """With TLS it offers both versions, and without it has prior knowledge."""
    options = {"verify": False, "trust_env": False, "timeout": 30}
    return httpx.AsyncClient(
        base_url=url_of(served), http1=bool(served.target.tls), http2=True, **options
    )


async def output_of(*command):
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    output, _ = await asyncio.wait_for(process.communicate(), 60)
    assert process.returncode == 0
    return output


@pytest.mark.parametrize("engine", ENGINES)
@on_uvloop
async def test_httpx_shares_one_connection(engine, certificate):
    async with stack(engine, app=app, certificate=certificate) as served:
        async with client_of(served) as client, client.stream("GET", "/events") as stream:
            pieces = stream.aiter_raw()
            assert await anext(pieces) == b"data: first\n\n"
            cookies = [("cookie", "a=1"), ("cookie", "b=2")]
            response = await client.post("/describe?q=1", content=LARGE, headers=cookies)
            assert response.http_version == "HTTP/2" and response.headers["x-request-id"]
            assert response.json() == {
                "version": "2",
                "url": url_of(served) + "/describe?q=1",
                "digest": hashlib.sha256(LARGE).hexdigest(),
                "cookies": ["a=1; b=2"],
            }
            answers = await asyncio.gather(*(client.get("/answer") for _ in range(40)))
            assert {answer.text for answer in answers} == {"hello"}
            assert len(served.connections) == 1
        await all_is_released(served)


@pytest.mark.needs("curl", "h2load")
@pytest.mark.parametrize(("engine", "via"), [*((e, "link") for e in ENGINES), ("uvloop", "proxy")])
@on_uvloop
async def test_curl_and_h2load(engine, via, certificate, tmp_path):
    (body := tmp_path / "body").write_bytes(LARGE)
    async with stack(engine, via=via, app=app, certificate=certificate) as served:
        url, version = url_of(served), "--http2" if engine == "tls" else "--http2-prior-knowledge"
        curl = ("curl", "-sSk", "--noproxy", "*", version, "-w", "%{http_version}")
        assert await output_of(*curl, url + "/large") == LARGE + b"2"
        # Without a 100 Continue, curl would wait for longer than the test does.
        expect = ("-H", "expect: 100-continue", "--expect100-timeout", "100")
        seen = await output_of(*curl, *expect, "--data-binary", f"@{body}", url + "/describe")
        assert json.loads(seen[:-1])["digest"] == hashlib.sha256(LARGE).hexdigest()
        report = await output_of("h2load", "-n300", "-c2", "-m150", url + "/answer")
        assert b"300 succeeded" in report and b"300 2xx" in report


@pytest.mark.ci
@pytest.mark.needs("chromium")
@on_uvloop
async def test_a_browser_with_twenty_event_streams_still_makes_a_request(certificate, tmp_path):
    script = """
        window.heard = 0;
        for (let n = 0; n < 20; n++)
            new EventSource("events?n=" + n).onmessage = () => {
                if (++heard == 20) fetch("describe").then(r => r.json()).then(j => window.seen = j);
            };
    """

    def browse(url):
        with Browser(tmp_path, "--ignore-certificate-errors") as browser:
            browser.call("Page.navigate", url=url + "/answer")
            browser.wait_for(lambda: browser.evaluate("document.body?.innerText") == "hello")
            browser.evaluate(script)
            return browser.wait_for(lambda: browser.evaluate("window.seen"))

    async with stack("tls", app=app, certificate=certificate, slots=32) as served:
        assert (await asyncio.to_thread(browse, url_of(served)))["version"] == "2"
        await all_is_released(served)


@on_uvloop
async def test_guards_and_limits_answer_one_stream_and_spare_the_connection():
    config = {"keys": [key("k")], "apps": {"app": {"max_body": "1MiB"}}}
    async with stack(config=config, app=app) as served, client_of(served) as client:
        assert (await client.post("/describe", content=LARGE)).status_code == 401
        (connection,) = served.connections
        client.headers["authorization"] = "Bearer k"

        async def undeclared():
            yield LARGE

        for options, status in [
            ({"content": LARGE}, 413),
            ({"content": undeclared()}, 413),
            ({"headers": {"a": "b" * 70_000}}, 431),
            ({"headers": {f"a{n}": "b" for n in range(201)}}, 431),
            ({}, 200),
        ]:
            assert (await client.post("/describe", **options)).status_code == status
        assert served.connections == {connection}


@pytest.mark.parametrize(("path", "headers"), [("/app/é", []), ("/app/echo", [("host", "other")])])
@on_uvloop
async def test_a_head_that_http1_refuses_is_refused(path, headers):
    async with stack() as served:
        with http2.connect(served.target, http2.request(1, path, *headers)) as sock:
            assert (await asyncio.to_thread(http2.read_until, sock, HEADERS)).status == 400


@on_uvloop
async def test_a_response_is_made_fit_for_http2():
    async with stack(app=app) as served, client_of(served) as client:
        response = await client.get("/answer?connection=close&keep-alive=5&x-a=%20b%20")
        assert response.headers["x-a"] == "b" and "connection" not in response.headers
        response = await client.head("/answer")
        assert (response.headers["content-length"], response.content) == ("5", b"")
        assert (await client.get("/answer?status=204")).content == b""
        for query in ("x-a=b%0Ac", "content-length=4", "content-length=6", "status=101"):
            assert (await client.get(f"/answer?{query}")).status_code == 500


@on_uvloop
async def test_a_stream_that_fails_is_reset_after_what_it_had_sent():
    def read(target):
        with http2.connect(target, http2.request(1, "/app/events?fail")) as sock:
            return http2.read_until(sock, DATA), http2.read_until(sock, RST_STREAM)

    async with stack(app=app) as served:
        data, reset = await asyncio.to_thread(read, served.target)
        assert (data.payload, data.flags, reset.payload) == (b"data: first\n\n", 0, word(2))


@on_uvloop
async def test_a_reset_stream_frees_its_slot_and_its_bytes():
    async with stack() as served:
        with http2.connect(served.target, http2.request(1, "/app/flood")) as sock:
            await until(lambda: served.plane.buffers.response_bytes > 2**20)
            sock.sendall(http2.cancel(1))
            await until(lambda: not served.replica.slots.load)
            assert served.plane.buffers.response_bytes == 0 and len(served.connections) == 1


@on_uvloop
async def test_unread_streams_are_shed_within_the_budget():
    config = {"limits": {"total_response_buffer": "3MiB"}}
    requests = [http2.request(n, "/app/flood") for n in range(1, 20, 2)]
    async with stack(config=config) as served:
        with http2.connect(served.target, *requests) as sock:
            await asyncio.to_thread(http2.read_until, sock, RST_STREAM)
            (connection,) = served.connections
            assert 0 < connection.h2.queued_body_size() <= 3 * 2**20
        await all_is_released(served)


@on_uvloop
async def test_an_upload_that_nobody_reads_stops_and_others_go_on():
    async def endless():
        nonlocal sent
        while sent < 2**26:
            sent += 2**16
            yield bytes(2**16)

    sent = 0
    async with stack() as served, client_of(served) as client:
        deaf = asyncio.create_task(client.post("/deaf", content=endless()))
        await until(lambda: sent >= 2**21)
        assert (await client.post("/echo", content=b"hello")).content == b"hello"
        await asyncio.sleep(0.3)
        assert sent < 2**23
        deaf.cancel()


@on_uvloop
async def test_a_large_response_does_not_hold_a_small_one_back():
    def read(target):
        window = frame(http2.SETTINGS, 0, b"\0\4" + word(2**30))
        with http2.connect(target, window, http2.request(1, "/app/large")) as sock:
            http2.read_until(sock, DATA)
            sock.sendall(http2.request(3, "/app/answer"))
            http2.read_until(sock, HEADERS)
            sock.sendall(frame(http2.WINDOW_UPDATE, 0, word(2**16)))
            return next(f for f in http2.read_frames(sock) if f.stream == 3).payload

    async with stack(app=app) as served:
        assert await asyncio.to_thread(read, served.target) == b"hello"


def _each_stream(make):
    return b"".join(make(n) for n in range(1, 6000, 2))


FLOODS = {
    "rapid resets": lambda: _each_stream(lambda n: http2.request(n, "/app/deaf") + http2.cancel(n)),
    "resets that it provokes": lambda: _each_stream(
        lambda n: http2.request(n, "/app/deaf") + frame(http2.WINDOW_UPDATE, n, word(2**31 - 1))
    ),
    "malformed requests": lambda: _each_stream(lambda n: http2.request(n, "/a b")),
    "too many streams": lambda: (
        http2.SETTINGS_ACK
        + b"".join(http2.request(2 * n + 1, "/app/deaf") for n in range(MAX_STREAMS + 1))
    ),
    "pings": lambda: frame(http2.PING, 0, bytes(8)) * 3000,
    "settings": lambda: frame(http2.SETTINGS) * 3000,
    "priorities": lambda: frame(http2.PRIORITY, 1, bytes(5)) * 3000,
    "window updates": lambda: frame(http2.WINDOW_UPDATE, 0, word(1)) * 3000,
    "unknown frames": lambda: frame(99) * 3000,
    "empty data": lambda: http2.request(1, "/app/echo", end=False) + frame(DATA, 1) * 12_000,
    "continuations": lambda: frame(HEADERS, 1, b"\x82") + frame(http2.CONTINUATION, 1) * 100,
    # One field of 4,000 bytes enters HPACK's table, and a thousand bytes each refer to it.
    "a header bomb": lambda: frame(
        HEADERS, 1, b"\x82\x86\x84\x40\x01a\x7f\xa1\x1e" + b"b" * 4000 + b"\xbe" * 1000, 5
    ),
}


@pytest.mark.parametrize("name", FLOODS)
@on_uvloop
async def test_a_flood_ends_its_connection(name):
    def flood(target):
        with http2.connect(target) as sock, contextlib.suppress(ConnectionResetError):
            http2.read_until(sock, http2.SETTINGS)
            list(http2.read_frames(push(sock, FLOODS[name](), patience=5)))

    # No time limit can be what ends it.
    async with stack(config={"limits": {"header_timeout": 600, "keep_alive": 600}}) as served:
        await asyncio.to_thread(flood, served.target)
        await all_is_released(served)


@on_uvloop
async def test_a_client_may_answer_every_piece_with_frames_of_its_own():
    def talk(target):
        with http2.connect(target) as sock:
            for stream in range(1, 1500, 2):
                updates = frame(http2.WINDOW_UPDATE, 0, word(1)) + frame(http2.PING, 0, bytes(8))
                sock.sendall(http2.request(stream, "/none") + updates)
                assert http2.read_until(sock, HEADERS).stream == stream

    async with stack() as served:
        await asyncio.to_thread(talk, served.target)


@pytest.mark.parametrize("engine", ["socketify", "uvloop"])
@on_uvloop
async def test_the_first_bytes_may_come_one_at_a_time(engine):
    def dribble(target, data):
        sock = target.connect()
        for place in range(5):
            sock.sendall(data[place : place + 1])
            time.sleep(0.01)
        sock.sendall(data[5:])
        return sock

    def ask(target):
        with dribble(target, target.head("POST", "/echo")) as sock:
            assert sock.recv(12) == b"HTTP/1.1 200"
        start = http2.PREFACE + frame(http2.SETTINGS) + http2.request(1, "/app/echo")
        with dribble(target, start) as sock:
            assert http2.read_until(sock, HEADERS).status == 200

    async with stack(engine) as served:
        await asyncio.to_thread(ask, served.target)


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_frames_are_counted_however_they_are_split(size):
    whole = http2.PREFACE + http2.request(1, "/") + frame(DATA, 1, bytes(20)) + frame(99)
    for data, count, is_open in [(whole, 2, False), (whole + http2.request(3, "/")[:-1], 3, True)]:
        counter = FrameCounter()
        assert sum(counter.count(data[n : n + size], 1) for n in range(0, len(data), size)) == count
        assert bool(counter.head_since) == is_open


@on_uvloop
async def test_a_stop_lets_an_httpx_stream_finish():
    async with stack(app=app) as served, client_of(served) as client:
        reading = asyncio.create_task(client.get("/events?seconds=0.4"))
        await until(lambda: served.replica.slots.load)
        (connection,) = served.connections
        stopping = asyncio.create_task(connection.server.stop(30))
        assert (await reading).text.endswith("data: last\n\n")
        await asyncio.wait_for(stopping, 10)


@on_uvloop
async def test_a_stop_warns_a_busy_client_before_it_refuses_anything(monkeypatch):
    monkeypatch.setattr(server, "_IDLE_GRACE", 0.1)
    async with stack(app=app) as served:
        with http2.connect(served.target, http2.request(1, "/app/events?seconds=1")) as sock:
            await until(lambda: served.replica.slots.load)
            (connection,) = served.connections
            stopping = asyncio.create_task(connection.server.stop(30))
            await until(lambda: connection.server.draining)
            sock.sendall(http2.request(3, "/app/answer"))
            frames = await asyncio.to_thread(list, http2.read_frames(sock))
        await stopping
    last_streams = [f.payload[:4] for f in frames if f.kind == GOAWAY]
    assert last_streams == [word(2**31 - 1), word(3)]
    assert {f.stream for f in frames if f.kind == DATA and f.flags & http2.END_STREAM} == {1, 3}
