"""A stateful MCP server on three replicas: `gateway run examples.mcp_server:app`.

It needs `pip install mcp`. Point a client at http://127.0.0.1:8000/mcp. Each session's notes
live in one replica's memory, and the gateway sends the whole session there.
"""

from collections import defaultdict
from typing import Any

from mcp.server.mcpserver import Context, MCPServer
from ray import serve


def build_api() -> Any:
    """Runs in each replica."""
    server = MCPServer("notebook")
    notes: dict[str, list[str]] = defaultdict(list)

    @server.tool()
    async def remember(note: str, context: Context) -> list[str]:
        """Add a note, and return all the notes of this session."""
        session = notes[context.request_context.request.headers.get("mcp-session-id")]
        session.append(note)
        return session

    return server.streamable_http_app()


@serve.deployment(num_replicas=3, ray_actor_options={"num_cpus": 0})
@serve.ingress(build_api)
class Notebook:
    pass


app = Notebook.bind()
