"""The replica that the agent lives in. One adapter over Serve's private names, 2.55 to 2.61."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from ray.serve import context as serve_context
from ray.serve._private import common, tracing_utils

logger = logging.getLogger("ray.serve")

HTTP = common.RequestProtocol.HTTP
GRPC = common.RequestProtocol.GRPC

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
        self.call_http: Callable[..., Awaitable[None]] = (
            self.wrapper._call_http_entrypoint.__wrapped__
        )
        self.call_method = self.wrapper.call_user_method.__wrapped__
        # Made now, to fail now and not on the first request if these two classes have changed.
        self.sample_metadata = self.describe(HTTP, "", ("", "", "", "", "", (), None))
        self._context_fields = vars(
            serve_context._RequestContext(
                route="",
                request_id="",
                _internal_request_id="",
                app_name=self.app_name,
                multiplexed_model_id="",
                grpc_context=None,
                _client="",
                cancel_on_parent_request_cancel=True,
            )
        )

    def describe(self, protocol: Any, internal_id: str, head: Sequence[Any]) -> Any:
        """Serve's metadata for one request."""
        method, route, request_id, model_id, session_id, _, client = head[:7]
        metadata = common.RequestMetadata(
            request_id,
            internal_id,
            route=route,
            app_name=self.app_name,
            multiplexed_model_id=model_id,
            is_streaming=True,
            _http_method=method,
            _request_protocol=protocol,
        )
        metadata.session_id = session_id
        metadata._client = _client_text(client)
        return metadata

    def enter(self, internal_id: str, head: Sequence[Any], grpc_context: Any) -> None:
        """Give the current task Serve's request context."""
        _, route, request_id, model_id, session_id, _, client = head[:7]
        # The class is frozen, which makes its constructor several times slower than this.
        context = object.__new__(serve_context._RequestContext)
        vars(context).update(
            self._context_fields,
            route=route,
            request_id=request_id,
            _internal_request_id=internal_id,
            multiplexed_model_id=model_id,
            session_id=session_id,
            grpc_context=grpc_context,
            _client=_client_text(client),
        )
        serve_context._serve_request_context.set(context)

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


def _client_text(client: tuple[str, int] | None) -> str:
    if not client:
        return ""
    return f"[{client[0]}]:{client[1]}" if ":" in client[0] else f"{client[0]}:{client[1]}"
