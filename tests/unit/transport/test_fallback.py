"""The fallback against a proxy that answers from a script, and against uvicorn."""

import asyncio
import contextlib

import psutil
import pytest

from gateway.base import addresses
from gateway.base.request import WEBSOCKET
from gateway.transport.serve_proxy import http
from tests.support.authority import Authority
from tests.unit.agent.replica import until
from tests.unit.rig import Plane, on_uvloop, use_proxy, uvicorn_serving

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"


@contextlib.asynccontextmanager
async def scripted(*answers):
    """Yields a plane, and the heads that each connection carried. `None` hangs up."""
    script, connections = list(answers), []

    async def serve(reader, writer):
        connections.append(heads := [])
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            while True:
                heads.append(await reader.readuntil(b"\r\n\r\n"))
                if (answer := script.pop(0)) is None:
                    return
                writer.write(answer)
                if b"connection: close" in answer:
                    return

    plane = Plane({"apps": {"app": {"via": "proxy"}}})
    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    use_proxy(plane, server.sockets[0].getsockname()[1])
    try:
        yield plane, connections
    finally:
        await plane.close()
        server.close()


async def ask(plane, *arguments, body=b"", **keywords):
    client = plane.open(*arguments, **keywords)
    if client.request.protocol != WEBSOCKET:
        client.stream.on_request_body(body, True)
    client.stream.start()
    await client.ended.wait()
    return client


@pytest.mark.parametrize("protocol", ["http", WEBSOCKET])
@pytest.mark.parametrize("status", [301, 307, 401])
@on_uvloop
async def test_a_redirect_or_a_challenge_goes_to_the_client(protocol, status):
    answer = b"HTTP/1.1 %d X\r\nlocation: /guarded\r\ncontent-length: 2\r\n\r\ngo" % status
    async with scripted(answer, OK) as (plane, connections):
        client = await ask(plane, protocol=protocol)
    assert (client.status, client.headers[b"location"], client.body) == (status, b"/guarded", b"go")
    assert sum(map(len, connections)) == 1


@on_uvloop
async def test_a_request_that_the_proxy_hung_up_on_is_not_sent_again():
    async with scripted(OK, None, OK) as (plane, connections):
        statuses = [(await ask(plane, method="PUT")).status for _ in range(2)]
    assert (statuses, [len(heads) for heads in connections]) == ([200, 500], [1, 1])


@on_uvloop
async def test_headers_pass_as_they_are_and_no_cookie_is_kept():
    many = b"".join(b"set-cookie: a%d=\xff\r\n" % number for number in range(300))
    async with scripted(OK.replace(b"\r\n", b"\r\n" + many, 1), OK) as (plane, connections):
        first = await ask(plane)
        await ask(plane, headers=[(b"host", b"h"), (b"x-request-id", b"1"), (b"a", b"\xff")])
    assert first.headers[b"set-cookie"] == b"a299=\xff"
    assert connections[1][0].split(b"\r\n")[1:-2] == [
        *(b"host: h", b"x-request-id: 1", b"a: \xff"),
        *(b"x-forwarded-for: 127.0.0.1", b"x-forwarded-proto: http", b"connection: close"),
    ]


@on_uvloop
async def test_a_target_cannot_be_cut_short_at_the_proxy():
    async with scripted(OK) as (plane, connections):
        await ask(plane, "/app/a#b/../%2F")
    assert connections[0][0].startswith(b"GET /app/a%23b/../%2F HTTP/1.1\r\n")


@pytest.mark.parametrize(
    ("method", "answer", "body"),
    [
        ("GET", b"HTTP/1.1 103 Hints\r\nlink: x\r\n\r\n" + OK, b"ok"),
        ("GET", b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\nto the end", b"to the end"),
        ("GET", b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n", b"a"),
        ("GET", OK + OK.replace(b"ok", b"no"), b"ok"),
        ("HEAD", OK[:-2], b""),
    ],
)
@on_uvloop
async def test_each_framing_ends_its_response(method, answer, body):
    async with scripted(answer) as (plane, _):
        client = await ask(plane, method=method)
    assert (client.status, client.body, client.failure) == (200, body, None)


@on_uvloop
async def test_a_response_that_is_cut_short_does_not_look_complete():
    answer = b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 9\r\n\r\nhalf"
    async with scripted(answer) as (plane, _):
        assert (await ask(plane)).failure is not None


@on_uvloop
async def test_a_body_over_its_declared_length_never_reaches_the_proxy():
    async with scripted(b"", OK) as (plane, connections):
        client = plane.open(method="POST", headers=[(b"content-length", b"1")])
        client.stream.start()
        await until(lambda: connections and connections[0])
        client.stream.on_request_body(b"xGET /guarded HTTP/1.1\r\n\r\n", True)
    assert (client.status, len(connections[0])) == (500, 1)


@on_uvloop
async def test_a_proxy_that_closes_as_it_accepts_is_out_of_reach(monkeypatch):
    """The close is seen before the relay has the connection, as it can be on a busy loop."""
    monkeypatch.setattr(http.ProxyConnection, "connection_made", _lose_at_once)
    async with scripted() as (plane, _):
        assert (await asyncio.wait_for(ask(plane), 10)).status == 503


def _lose_at_once(connection, transport):
    connection.transport = transport
    transport.abort()


@contextlib.asynccontextmanager
async def behind_uvicorn(tls_files):
    """Yields a plane, the port, and each request's scope with uvicorn's own connection."""
    served, sock = [], addresses.listen("127.0.0.1", 0, "--port")

    async def app(scope, receive, send):
        served.append((scope, send.__self__.on_response.__self__))
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"ok"})

    plane, port = Plane({"apps": {"app": {"via": "proxy"}}}), sock.getsockname()[1]
    use_proxy(plane, port, tls_files)
    tls = dict(zip(("ssl_certfile", "ssl_keyfile"), tls_files or (), strict=False))
    async with uvicorn_serving(app, sock, timeout_keep_alive=600, **tls):
        try:
            yield plane, port, served
        finally:
            await plane.close()


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("size", [0, 100_000])
@on_uvloop
async def test_few_finished_requests_hold_a_port_or_memory(tls, size, tmp_path, monkeypatch):
    monkeypatch.setattr(http, "_MOST_LINGERING", 3)
    monkeypatch.setattr(http, "_CLOSE_SECONDS", 600)
    files = tuple(Authority(tmp_path).issue("proxy")) if tls else None
    async with behind_uvicorn(files) as (plane, port, served):

        def held():  # This counts those in TIME_WAIT too.
            ours = {(connection.client, ("127.0.0.1", port)) for _, connection in served}
            return sum((c.laddr, c.raddr) in ours for c in psutil.net_connections("tcp4"))

        for _ in range(10):
            assert (await ask(plane, method="POST", body=bytes(size))).body == b"ok"
        proxy_closes = not tls and not size
        for scope, _ in served:
            assert ((b"connection", b"close") in scope["headers"]) == proxy_closes
        lingering = 0 if proxy_closes else 3
        await until(lambda: held() == lingering)
        await until(lambda: sum(bool(c.timeout_keep_alive_task) for _, c in served) == lingering)
