"""The replica that the agent lives in. One adapter over Serve's private names, 2.55 to 2.61."""

import asyncio
import contextlib
import dataclasses
import inspect
import logging
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

from ray.serve import context as serve_context
from ray.serve._private import common, tracing_utils

logger = logging.getLogger("ray.serve")

HTTP = common.RequestProtocol.HTTP
GRPC = common.RequestProtocol.GRPC

# A handle's router has a thread of its own, and may register a call after its caller's end.
_CHILD_SWEEP_PAUSES = (0.25, 2.0)

REQUIRED_NAMES = (
    "_can_accept_request",
    "_deployment_config.autoscaling_config",
    "_deployment_config.logging_config",
    "_deployment_config.request_router_config.max_backoff_s",
    "_deployment_id.app_name",
    "_event_loop",
    "_metrics_manager._controller_handle",
    "_metrics_manager.dec_num_ongoing_requests",
    "_metrics_manager.inc_num_ongoing_requests",
    "_metrics_manager.record_request_metrics",
    "_metrics_manager.should_collect_ongoing_requests",
    "_record_errors_and_metrics",
    "_replica_id.to_full_id_str",
    "_semaphore._value",
    "_semaphore.locked",
    "_shutting_down",
    "_tracing_context",
    "_user_callable_wrapper._call_http_entrypoint.__wrapped__",
    "_user_callable_wrapper._run_sync_methods_in_threadpool",
    "_user_callable_wrapper.call_user_method.__wrapped__",
    "_user_callable_wrapper.event_loop",
    "_user_callable_wrapper.get_user_method_info",
    "get_num_ongoing_requests",
    "max_ongoing_requests",
    "perform_graceful_shutdown",
)


def missing_names(replica: Any) -> list[str]:
    missing = []
    for name in REQUIRED_NAMES:
        try:
            attrgetter(name)(replica)
        except AttributeError:
            missing.append(name)
    return missing


class Host:
    def __init__(self, replica: Any) -> None:
        self.replica = replica
        self.wrapper = replica._user_callable_wrapper
        self.metrics = replica._metrics_manager
        self.system_loop: asyncio.AbstractEventLoop = replica._event_loop
        self.user_loop: asyncio.AbstractEventLoop = self.wrapper.event_loop
        self.app_name: str = replica._deployment_id.app_name
        self.tracing: bool = tracing_utils.is_tracing_enabled()
        # Calls already run on the user's loop, so skip the decorator that hops there.
        self.call_http = self.wrapper._call_http_entrypoint.__wrapped__
        self.call_method = self.wrapper.call_user_method.__wrapped__
        self._unassigned_children = serve_context._get_requests_pending_assignment
        self._running_children = serve_context._get_in_flight_requests

        self._has_sessions = any(
            field.name == "session_id" for field in dataclasses.fields(common.RequestMetadata)
        )
        parameters = inspect.signature(self.metrics.record_request_metrics).parameters
        self._no_error = {"is_error" if "is_error" in parameters else "was_error": False}
        self._logging_of: Any = None
        self._logs_access = True
        # Fail now, and not on the first request, if these two classes have changed.
        self._context_for(self.describe(HTTP, "", "", "", "", "", None))

    def describe(
        self,
        protocol: Any,
        request_id: str,
        internal_id: str,
        route: str,
        model_id: str,
        session_id: str,
        client: Sequence[Any] | None,
    ) -> Any:
        """Serve's metadata for one request."""
        metadata = common.RequestMetadata(
            request_id,
            internal_id,
            route=route,
            app_name=self.app_name,
            multiplexed_model_id=model_id,
            is_streaming=True,
            _request_protocol=protocol,
        )
        metadata.session_id = session_id
        if client:
            host = f"[{client[0]}]" if ":" in client[0] else client[0]
            metadata._client = f"{host}:{client[1]}"
        return metadata

    def enter(self, metadata: Any) -> None:
        """Give the current task Serve's request context."""
        serve_context._serve_request_context.set(self._context_for(metadata))

    @contextlib.contextmanager
    def span(self, metadata: Any, headers: Sequence[tuple[bytes, bytes]]) -> Iterator[None]:
        metadata.tracing_context = {
            name.decode(): value.decode("latin-1")
            for name, value in headers
            if name in (b"traceparent", b"tracestate")
        }
        with self.replica._tracing_context(metadata):
            try:
                yield
            except Exception as error:
                tracing_utils.set_span_exception(error, escaped=False)
                raise

    def record(self, metadata: Any, error: BaseException | None, status: str, ms: float) -> None:
        """Serve's own access log line and metrics."""
        if error is None and not self._wants_access_log():
            # Serve would build the log record only to filter it out.
            self.metrics.record_request_metrics(
                route=metadata.route, latency_ms=ms, **self._no_error
            )
            return
        if isinstance(error, asyncio.CancelledError):
            self._cancel_children(metadata.internal_request_id, _CHILD_SWEEP_PAUSES)
        self.replica._record_errors_and_metrics(error, status or None, ms, metadata)

    def _cancel_children(self, request_id: str, pauses: Sequence[float]) -> None:
        """Cancel a request's calls to other deployments, now and again after each pause."""
        for task in list(self._unassigned_children(request_id).values()):
            task.get_loop().call_soon_threadsafe(task.cancel)
        for call in list(self._running_children(request_id).values()):
            call.cancel()
        if pauses:
            self.system_loop.call_later(pauses[0], self._cancel_children, request_id, pauses[1:])

    def _wants_access_log(self) -> bool:
        config = self.replica._deployment_config
        if config is not self._logging_of:
            self._logging_of = config
            self._logs_access = dict(config.logging_config or {}).get("enable_access_log", True)
        return self._logs_access

    def _context_for(self, metadata: Any) -> Any:
        session = {"session_id": metadata.session_id} if self._has_sessions else {}
        return serve_context._RequestContext(
            route=metadata.route,
            request_id=metadata.request_id,
            _internal_request_id=metadata.internal_request_id,
            app_name=self.app_name,
            multiplexed_model_id=metadata.multiplexed_model_id,
            grpc_context=metadata.grpc_context,
            _client=metadata._client,
            cancel_on_parent_request_cancel=True,
            **session,
        )
