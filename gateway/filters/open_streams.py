"""Ends WebSockets and gRPC client streams whose credential has expired or been withdrawn.

Their clients could otherwise send new work for ever. Any other request is left to finish.
"""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from gateway.base.errors import Failure
from gateway.base.request import GRPC, Request
from gateway.filters import verdicts
from gateway.filters.identity import Identity
from gateway.proxy.exchange import Exchange
from gateway.proxy.route import RouteConfig

SWEEP_SECONDS = 0.5
# Checking a token again costs a signature, so many streams are spread over several sweeps.
_SWEEP_BUDGET_SECONDS = 0.02


@dataclass(slots=True, eq=False)
class _Stream:
    exchange: Exchange
    route: RouteConfig
    check_at: float = 0.0  # in seconds since the epoch


class OpenStreams:
    def __init__(self, verify_again: Callable[[Request], Identity | Failure]) -> None:
        self._verify_again = verify_again
        self._streams: list[_Stream] = []

    def watch(self, exchange: Exchange, route: RouteConfig) -> None:
        """For a WebSocket or a gRPC call that `route` has admitted."""
        if exchange.request.protocol == GRPC:
            method = exchange.router.table.options.grpc.methods.get(exchange.request.method)
            if method is None or not method.client_streams:
                return
        if not self._streams:
            asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._sweep)
        self._streams.append(_Stream(exchange, route))

    def check_all_soon(self) -> None:
        for stream in self._streams:
            stream.check_at = 0.0

    def _sweep(self) -> None:
        self._streams = [each for each in self._streams if _takes_messages(each.exchange)]
        if self._streams:
            asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._sweep)
        now, stop_at = time.time(), time.monotonic() + _SWEEP_BUDGET_SECONDS
        for stream in [each for each in self._streams if each.check_at <= now]:
            self._check(stream)
            if time.monotonic() > stop_at:
                break

    def _check(self, stream: _Stream) -> None:
        exchange = stream.exchange
        # After a split, the application that serves the stream is not the one that admitted it.
        opened = (stream.route, exchange.route or stream.route)
        routes = [exchange.router.route(route.app.name) or route for route in opened]
        found = self._verify_again(exchange.request)
        if isinstance(found, Identity):
            stream.check_at = found.expires_at
            if not all(route.admits(found.caller) for route in routes):
                exchange.fail(verdicts.WITHDRAWN)
        elif found is verdicts.KEYS_UNAVAILABLE or exchange.upstream is None:
            # It is too early to tell: a new source's keys have not come, or a guard still decides.
            stream.check_at = time.time() + 1
        elif any(route.guarded for route in routes):
            exchange.fail(found)
        else:
            stream.check_at = math.inf


def _takes_messages(exchange: Exchange) -> bool:
    return not (exchange.ended or (exchange.request.protocol == GRPC and exchange.body_complete))
