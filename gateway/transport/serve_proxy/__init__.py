"""Forwards to Serve's own proxy, for applications that cannot take the link."""

import random
from collections.abc import Sequence

from gateway.base.request import GRPC, HTTP, Request
from gateway.base.stream import Downstream, Upstream
from gateway.control.records import ClusterOptions
from gateway.transport.memory import BufferAccount
from gateway.transport.serve_proxy.grpc import Channels, GrpcRelay
from gateway.transport.serve_proxy.http import HttpRelay, Lingering, Origin, WebSocketRelay


class ProxyClient:
    def __init__(self) -> None:
        self._lingering = Lingering()
        self._channels = Channels()

    def relay(
        self,
        request: Request,
        downstream: Downstream,
        hosts: Sequence[str],
        options: ClusterOptions,
        buffers: BufferAccount,
    ) -> Upstream:
        host, proxy = random.choice(hosts), options.proxy
        http_port, grpc_port = proxy.moved.get(host, (proxy.http_port, proxy.grpc_port))
        if request.protocol == GRPC:
            channel = self._channels.to(host, grpc_port)
            return GrpcRelay(request, downstream, buffers, channel)
        origin = Origin(host, http_port, options.tls_files is not None)
        kind = HttpRelay if request.protocol == HTTP else WebSocketRelay
        return kind(request, downstream, buffers, self._lingering, origin)

    async def close(self) -> None:
        self._lingering.close()
        await self._channels.close()
