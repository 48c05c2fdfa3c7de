"""A stateful MCP server on three replicas: `gateway run examples.mcp_server:app`.

It needs `pip install mcp`. Point a client at http://127.0.0.1:8000/mcp. Each session's notes
live in one replica's memory, and the gateway sends the whole session there.

The MCP library accepts only local host names. To serve others, pass `transport_security` to
`streamable_http_app`.
"""

from collections import defaultdict
from typing import Any

from mcp import MCPError
from mcp.server.mcpserver import Context, MCPServer
from mcp.types import INVALID_REQUEST
from ray import serve


async def require_session(context: Any, call_next: Any) -> Any:
    """MCP has no sessions from version 2026-07-28. This refusal makes a client use an older one."""
    if context.method != "initialize" and "mcp-session-id" not in context.request.headers:
        raise MCPError(INVALID_REQUEST, "This server needs a session. Begin with `initialize`.")
    return await call_next(context)


def build_api() -> Any:
    """Runs in each replica."""
    server = MCPServer("notebook", middleware=[require_session])
    notes: dict[str, list[str]] = defaultdict(list)

    @server.tool()
    async def remember(note: str, context: Context) -> list[str]:
        """Add a note, and return all the notes of this session."""
        session = notes[context.request_context.request.headers["mcp-session-id"]]
        session.append(note)
        return session

    return server.streamable_http_app()


@serve.deployment(num_replicas=3, ray_actor_options={"num_cpus": 0})
@serve.ingress(build_api)
class Notebook:
    pass


app = Notebook.bind()
