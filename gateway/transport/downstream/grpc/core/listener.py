"""Takes up calls, and starts a task for each."""

import asyncio
from typing import Any

import grpc
from grpc._cython import cygrpc

from gateway.transport.downstream.grpc.core.completions import Completions
from gateway.transport.downstream.grpc.core.context import CoreContext
from gateway.transport.downstream.grpc.methods import FindMethod, Options

# grpcio holds further calls until offers are renewed, which is cheapest by the batch.
_CALLS_OFFERED = 64
_OFFERS_AT_ONCE = 16
_CANCEL_SECONDS = 2.0


class CoreListener:
    def __init__(self, find: FindMethod, options: Options) -> None:
        self._find = find
        self._loop = asyncio.get_running_loop()
        self._queue = cygrpc.CompletionQueue()
        self._server = cygrpc.Server(tuple(options.items()), False)
        self._server.register_completion_queue(self._queue)
        self.completions = Completions(self._queue)
        self._offers = 0
        self._stopping = False

    def bind(self, address: str, credentials: grpc.ServerCredentials | None) -> int:
        secrets = None if credentials is None else credentials._credentials
        port: int = self._server.add_http2_port(address.encode(), secrets)
        if not port:
            raise RuntimeError(f"grpcio cannot bind to {address}")
        return port

    def open(self) -> None:
        """Calls are served once something delivers the `completions`."""
        self._server.start()
        self._renew_offers()

    async def start(self) -> None:
        self.open()
        self.completions.start()

    async def stop(self, timeout: float) -> None:
        self._stopping = True
        stopped = self._loop.create_future()
        self._server.shutdown(self._queue, stopped.set_result)
        await asyncio.wait([stopped], timeout=timeout)
        self._server.cancel_all_calls()
        await asyncio.wait([stopped], timeout=_CANCEL_SECONDS)

    def _renew_offers(self) -> None:
        while self._offers < _CALLS_OFFERED and not self._stopping:
            self._server.request_call(self._queue, self._queue, self._on_call)
            self._offers += 1

    def _on_call(self, event: Any) -> None:
        self._offers -= 1
        if self._offers <= _CALLS_OFFERED - _OFFERS_AT_ONCE:
            self._renew_offers()
        if event.success:
            method = self._find(event.call_details.method.decode("utf-8", "replace"))
            CoreContext(event, self._loop).start(method)
