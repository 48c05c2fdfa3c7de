"""A worker's measurements. It only appends; sums are made off the request path."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, Protocol

from gateway.errors import Failure
from gateway.request import GRPC, HTTP, WEBSOCKET, Header, Request
from gateway.settings import Settings

Labels = tuple[str, ...]


class Tracer(Protocol):
    def start(self, request: Request) -> Callable[[Request], None]:
        """Open a span and rewrite `traceparent`. The result ends the span."""


class Recorder:
    def __init__(self, settings: Settings) -> None:
        self.ongoing = {HTTP: 0, WEBSOCKET: 0, GRPC: 0}
        self.server_timing = settings.server_timing
        self.tracer: Tracer | None = None
        self._counts = Counter[tuple[str, Labels]]()
        self._values: defaultdict[tuple[str, Labels], list[float]] = defaultdict(list)

    def finished(self, request: Request, seconds: float, failure: Failure | None) -> None:
        """Called exactly once for every request."""
        self.ongoing[request.protocol] -= 1

    def refused(self, failure: Failure) -> None:
        """Bytes that never became a request."""

    def count(self, name: str, labels: Labels, amount: int = 1) -> None:
        self._counts[name, labels] += amount

    def observe(self, name: str, labels: Labels, value: float) -> None:
        self._values[name, labels].append(value)

    def timing_header(self, request: Request, seconds: float) -> Header:
        return b"server-timing", b"total;dur=%.2f" % (seconds * 1000)

    def take_report(self) -> Any:
        """Plain data on what happened since the last call. Called twice a second."""
        self._counts.clear()
        self._values.clear()

    def close(self) -> None:
        """The worker is stopping."""
