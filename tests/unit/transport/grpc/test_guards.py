"""What the listener gives to filters, and takes from them."""

import asyncio
from types import SimpleNamespace

import grpc
import pytest

from gateway.base.errors import Failure, Reason
from tests.support.grpc_misbehaviour import MIB, RawGrpc, framed
from tests.unit.agent.replica import on_a_loop, until
from tests.unit.rig import Plane, grpc_listening


@pytest.mark.parametrize("method", ["Unary", "Bidi"])
@pytest.mark.parametrize("listener", ["core", "aio"])
@on_a_loop
async def test_nothing_is_read_while_a_guard_decides(listener, method):
    plane, held = Plane(), []

    def hold(_request, downstream):
        held.append(downstream)
        downstream.pause_reading()
        return SimpleNamespace()

    plane.handle = hold
    async with grpc_listening(plane, listener) as server:
        with RawGrpc(server.clients.port) as client:
            stream = client.open(method)
            await until(lambda: held)
            sent = await asyncio.to_thread(client.send, stream, framed(bytes(MIB)), patience=0.2)
            assert sent <= 64 * 1024
            held[0].on_failure(Failure(Reason.FORBIDDEN, "No."))
            await until(lambda: client.has_ended(stream) and not server.clients.relayed)


@on_a_loop
async def test_the_authority_goes_in_and_a_filters_headers_come_out():
    plane = Plane()

    def answer(request, downstream):
        headers = [(b"seen", request.authority.encode()), (b"Not Legal", b"a")]
        downstream.on_response_head(200, headers, b"", False)
        downstream.on_failure(Failure(Reason.FORBIDDEN, "No."))
        return SimpleNamespace()

    plane.handle = answer
    async with grpc_listening(plane) as server:
        address, options = (
            f"127.0.0.1:{server.clients.port}",
            [("grpc.default_authority", "a.test")],
        )
        async with grpc.aio.insecure_channel(address, options) as channel:
            trailers = await channel.unary_unary("/gatewaytest.Echo/Unary")(b"").trailing_metadata()
    assert [pair for pair in trailers if pair[0] != "request_id"] == [("seen", "a.test")]
