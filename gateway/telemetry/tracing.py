"""The gateway's own OpenTelemetry spans. The standard `OTEL_*` variables say where they go."""

import os
from collections.abc import Callable

from gateway.base.errors import UserError
from gateway.base.logs import printable
from gateway.base.request import GRPC, Request
from gateway.telemetry.outcomes import method_label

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
_GRPC_FAULTS = {"UNKNOWN", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE"}


class SpanExporter:
    def __init__(self) -> None:
        named = "OTEL_SERVICE_NAME" in os.environ or "service.name=" in os.environ.get(
            "OTEL_RESOURCE_ATTRIBUTES", ""
        )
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
    return f"{method_label(request.protocol, request.method)} {request.info.route}"


def _end(span: trace.Span, request: Request) -> None:
    if span.is_recording():
        outcome = request.info.outcome
        if request.protocol == GRPC:
            span.set_attributes({"rpc.system": "grpc", "rpc.response.status_code": outcome})
        else:
            span.set_attribute("http.request.method", printable(request.method, 32))
            span.set_attribute("http.route", request.info.route)
            if len(outcome) == 3:
                span.set_attribute("http.response.status_code", int(outcome))
        span.set_attribute("gateway.application", request.info.app)
        span.set_attribute("gateway.request_id", printable(request.id, 128))
        if request.info.replica_id:
            span.set_attribute("gateway.replica", request.info.replica_id)
            span.set_attribute("gateway.queue_ms", request.info.queue_seconds * 1000)
        if request.info.replica_seconds is not None:
            span.set_attribute("gateway.replica_ms", request.info.replica_seconds * 1000)
        if outcome.startswith("5") or outcome in _GRPC_FAULTS:
            span.set_status(trace.StatusCode.ERROR)
    span.end()
