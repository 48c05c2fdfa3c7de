"""The gateway's own OpenTelemetry spans. The standard `OTEL_*` variables say where they go.

Names and attributes follow the stable semantic conventions for HTTP and RPC servers.
"""

import os
from collections.abc import Callable

from gateway.base.errors import UserError
from gateway.base.logs import printable
from gateway.base.request import GRPC, Request
from gateway.wire.frames import EXCEPTION

try:
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError:
    raise UserError("--trace needs OpenTelemetry; install serve-gateway[otel].") from None

_HEADERS = (b"traceparent", b"tracestate")
_METHODS = {"CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "TRACE"}
_GRPC_FAULTS = {
    "UNKNOWN",
    "DEADLINE_EXCEEDED",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
}


class SpanExporter:
    def __init__(self) -> None:
        attributes = os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
        named = "OTEL_SERVICE_NAME" in os.environ or "service.name=" in attributes
        resource = Resource.create({} if named else {"service.name": "serve-gateway"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("gateway")
        self._propagator = TraceContextTextMapPropagator()

    def start(self, request: Request) -> Callable[[Request], None]:
        headers = request.headers
        given = {n.decode(): v.decode("latin-1") for n, v in headers if n in _HEADERS}
        span = self._tracer.start_span(
            _name(request), self._propagator.extract(given), trace.SpanKind.SERVER
        )
        passed: dict[str, str] = {}
        self._propagator.inject(passed, trace.set_span_in_context(span))
        if passed:
            headers[:] = [header for header in headers if header[0] not in _HEADERS]
            headers += [(name.encode(), value.encode()) for name, value in passed.items()]
        return lambda request: _end(span, request)

    def close(self) -> None:
        self._provider.shutdown()


def _name(request: Request) -> str:
    if request.protocol == GRPC:
        return request.method.removeprefix("/")
    return f"{_method(request) or 'HTTP'} {request.info.route}"


def _method(request: Request) -> str | None:
    return request.method if request.method in _METHODS else None


def _end(span: trace.Span, request: Request) -> None:
    if span.is_recording():
        outcome = request.info.outcome
        span.set_attributes(_rpc(request) if request.protocol == GRPC else _http(request))
        span.set_attribute("gateway.application", request.info.app)
        span.set_attribute("gateway.request_id", printable(request.id, 128))
        if request.info.source_app:
            span.set_attribute("gateway.split_from", request.info.source_app)
        if request.info.cluster:
            span.set_attribute("gateway.cluster", request.info.cluster)
        if request.info.replica_id:
            span.set_attribute("gateway.replica", request.info.replica_id)
            span.set_attribute("gateway.queue_ms", request.info.queue_seconds * 1000)
        if request.info.replica_seconds is not None:
            span.set_attribute("gateway.replica_ms", request.info.replica_seconds * 1000)
        if exception := (request.info.log_fields or {}).get(EXCEPTION):
            span.set_attribute("exception.type", printable(str(exception), 128))
        if outcome.startswith("5") or outcome in _GRPC_FAULTS:
            span.set_attribute("error.type", outcome)
            span.set_status(trace.StatusCode.ERROR)
    span.end()


def _rpc(request: Request) -> dict[str, str | int]:
    return {
        "rpc.system.name": "grpc",
        "rpc.method": _name(request),
        "rpc.status_code": request.info.outcome,
    }


def _http(request: Request) -> dict[str, str | int]:
    outcome, method = request.info.outcome, _method(request)
    attributes: dict[str, str | int] = {
        "http.request.method": method or "_OTHER",
        "http.route": request.info.route,
        "url.path": printable((request.info.sent_path or request.raw_path).decode("latin-1"), 1024),
        "url.scheme": request.scheme,
    }
    if not method:
        attributes["http.request.method_original"] = printable(request.method, 32)
    # A WebSocket's outcome is its close code, which has four digits.
    attributes["http.response.status_code"] = int(outcome) if len(outcome) == 3 else 101
    return attributes
