"""Serve's span around a request, as a child of the trace that the request's headers name."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ray.serve._private import tracing_utils


def span_factory(replica: Any) -> Callable[..., contextlib.AbstractContextManager[None]] | None:
    """None while Serve's tracing is off."""
    if not tracing_utils.is_tracing_enabled():
        return None

    @contextlib.contextmanager
    def span(request: Any, headers: Sequence[tuple[bytes, bytes]]) -> Iterator[None]:
        request.tracing_context = {
            name.decode(): value.decode("latin-1")
            for name, value in headers
            if name in (b"traceparent", b"tracestate")
        }
        with replica._tracing_context(request):
            try:
                yield
            except Exception as error:
                tracing_utils.set_span_exception(error, escaped=False)
                raise

    return span
