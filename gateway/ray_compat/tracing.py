"""Serve's span around a request, as a child of the trace that the request's headers name."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any


def span_factory(replica: Any) -> Callable[..., contextlib.AbstractContextManager[None]] | None:
    """None while Serve's tracing is off, and in releases that have none."""
    if not hasattr(replica, "_tracing_context"):
        return None
    tracing = importlib.import_module("ray.serve._private.tracing_utils")
    if not tracing.is_tracing_enabled():
        return None

    def describe(request: Any, status: str | None) -> None:
        if request.is_http_request:
            tracing.set_http_span_attributes(request._http_method, status, request.route)
        else:
            service = replica._deployment_id.name
            system = request._request_protocol
            tracing.set_rpc_span_attributes(system, request.call_method, status, service)

    @contextlib.contextmanager
    def span(request: Any, call: Any) -> Iterator[None]:
        """`call` has the request's `head`, and by the end the response's `status`."""
        request.tracing_context = {
            name.decode(): value.decode("latin-1")
            for name, value in call.head.headers
            if name in (b"traceparent", b"tracestate")
        }
        with replica._tracing_context(request):
            try:
                yield
            except BaseException as error:
                tracing.set_span_exception(error, escaped=False)
                raise
            finally:
                describe(request, call.status or None)

    return span
