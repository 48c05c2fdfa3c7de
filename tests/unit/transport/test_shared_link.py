"""Whatever one request or response holds, the others on its link go on."""

import asyncio
import contextlib

import pytest

from gateway.transport.http1.connection import HttpConnection
from gateway.wire import link
from tests.apps import target
from tests.support.misbehaviour import MIB
from tests.unit.agent.replica import until
from tests.unit.rig import all_is_released, on_uvloop, stack

pytestmark = pytest.mark.parametrize("engine", ["socketify", "uvloop"])


async def app(scope, receive, send):
    if scope["path"].endswith("/teapot"):
        await send({"type": "http.response.start", "status": 418})
        await send({"type": "http.response.body", "body": b"a", "more_body": True})
        await asyncio.Event().wait()
    await target.app(scope, receive, send)


async def status_of(served, request):
    address = ("127.0.0.1", served.target.port)
    reader, writer = await asyncio.open_connection(*address, limit=8 * MIB)
    with contextlib.closing(writer):
        writer.write(request)
        return int((await reader.readline())[9:12])


@contextlib.asynccontextmanager
async def beside_an_upload(served):
    """The upload is in the replica throughout, and must get its echo afterwards."""
    reader, writer = await asyncio.open_connection("127.0.0.1", served.target.port)
    with contextlib.closing(writer):
        head = served.target.head("POST", "/echo", "transfer-encoding: chunked")
        writer.write(head + b"2\r\nab\r\n")
        await until(lambda: served.replica.slots.load == 1)
        yield
        writer.write(b"2\r\ncd\r\n0\r\n\r\n")
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
        assert await reader.readexactly(4) == b"abcd"
    await all_is_released(served)


@pytest.mark.parametrize(("max_block", "status"), [(link.MAX_LINK_BLOCK, 200), (3 * MIB, 431)])
@on_uvloop
async def test_a_head_of_invalid_utf8_fits_a_frame_or_fails_alone(
    engine, max_block, status, monkeypatch
):
    monkeypatch.setattr(link, "MAX_LINK_BLOCK", max_block)
    # Each invalid byte becomes three in the id, which travels beside the header.
    start = b"GET /app/echo HTTP/1.1\r\nx-request-id: "
    request = start + b"\xff" * (MIB - len(start) - 4) + b"\r\n\r\n"
    config = {"limits": {"max_header_bytes": "1MiB"}}
    async with stack(engine, config) as served, beside_an_upload(served):
        assert await status_of(served, request) == status


@on_uvloop
async def test_an_exception_while_relaying_a_response_fails_it_alone(engine, monkeypatch):
    def on_response_head(connection, status, *rest, original=HttpConnection.on_response_head):
        if status == 418:
            raise RuntimeError("a fault of the relay")
        original(connection, status, *rest)

    monkeypatch.setattr(HttpConnection, "on_response_head", on_response_head)
    async with stack(engine, app=app) as served, beside_an_upload(served):
        assert await status_of(served, served.target.head("GET", "/teapot")) == 500
