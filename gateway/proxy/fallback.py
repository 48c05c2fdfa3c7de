"""Decides whether Serve's own proxy can take a request that the link cannot."""

from typing import TYPE_CHECKING

from gateway.base.errors import Failure, Reason
from gateway.base.request import GRPC, Request
from gateway.base.stream import Downstream, Upstream
from gateway.proxy.table import OWN_PATHS, Table
from gateway.transport.buffers import BufferAccount

if TYPE_CHECKING:
    from gateway.transport.upstream.serve_proxy import ProxyClient


class Fallback:
    def __init__(self, table: Table) -> None:
        self.bridge_is_local = False
        self._table = table
        self._client: ProxyClient | None = None

    def connect(
        self, request: Request, downstream: Downstream, reason: str, buffers: BufferAccount
    ) -> Upstream | Failure:
        table = self._table
        hosts = table.options.proxy.reachable_hosts(self.bridge_is_local)
        if not hosts:
            message = (
                f"{request.info.app} needs Serve's proxy, because {reason}, and that proxy is off "
                "or listens only on another machine's loopback."
            )
            return Failure(Reason.UNAVAILABLE, message)
        # The proxy matches the path again. After a split, that must not take it to a different
        # application, or to its own list of them all.
        if request.protocol != GRPC:
            app = None if request.path in OWN_PATHS else table.match(request.path)
            if app is None or app.name != request.info.app:
                return table.not_found(request)
        if self._client is None:
            # Imported late: most workers never need the client libraries' memory.
            from gateway.transport.upstream.serve_proxy import ProxyClient

            self._client = ProxyClient()
        return self._client.relay(request, downstream, hosts, table.options, buffers)

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()
