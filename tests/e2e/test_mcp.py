"""The example's stateful MCP server, with the real client and no configuration."""

import asyncio
import contextlib
import itertools

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

pytestmark = pytest.mark.ci


def notebook(replicas):
    def build():
        from examples.mcp_server import Notebook

        # With a fixed version, a new count adds replicas and replaces none.
        return Notebook.options(num_replicas=replicas, _internal=True, version="1").bind()

    return build


class InTurn(httpx2.AsyncHTTPTransport):
    """Sends each request to the next gateway, as a load balancer would."""

    def __init__(self, gateways, tags):
        super().__init__()
        self.gateways, self.tags, self.numbers = gateways, tags, itertools.count()

    async def handle_async_request(self, request):
        gateway = self.gateways[next(self.numbers) % len(self.gateways)]
        request.url = request.url.copy_with(port=gateway.port)
        self.tags.add(request.headers.get("mcp-session-id", "").partition("~")[2])
        return await super().handle_async_request(request)


def test_sessions_outlive_a_scale_up_and_a_change_of_gateway(
    cluster, deploy, gateway, uvloop_gateway, start_gateway
):
    deploy(notes=notebook(3))
    uvloop_gateway.wait_for_apps(["notes"])
    gateways, tags, sessions = [gateway, uvloop_gateway], set(), {}

    async def open_session(stack):
        http = await stack.enter_async_context(httpx2.AsyncClient(transport=InTurn(gateways, tags)))
        transport = streamable_http_client(f"{gateway.url}/notes/mcp", http_client=http)
        client = await stack.enter_async_context(Client(transport))
        sessions[client.call_tool] = []

    async def each_remembers(word):
        for number, (call_tool, notes) in enumerate(sessions.items()):
            notes.append(f"{word} {number}")
            result = await call_tool("remember", {"note": notes[-1]}, read_timeout_seconds=60)
            assert result.structured_content == {"result": notes}

    async def main():
        # Closed without the test's exception, which each session would wrap in a group of its own.
        async with contextlib.aclosing(contextlib.AsyncExitStack()) as stack:
            # Each keeps a stream open, and the replicas have only 15 slots.
            for _ in range(24):
                await open_session(stack)
            await each_remembers("first")
            assert len(tags - {""}) == 3

            await asyncio.to_thread(deploy, notes=notebook(4))
            await asyncio.to_thread(cluster.wait_for_replicas, "notes", 4)
            while len(tags - {""}) < 4:
                assert len(sessions) < 100
                await open_session(stack)
            await each_remembers("scaled")

            gateways[:] = [await asyncio.to_thread(start_gateway)]
            await each_remembers("restarted")

    asyncio.run(main())
