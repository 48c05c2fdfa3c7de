"""Puts together the adapter for a running replica of Ray 2.55 to 2.61."""

import asyncio
from operator import attrgetter
from typing import Any

from .adapter import ReplicaAdapter
from .child_calls import ChildCalls
from .grpc_entry import WrapperGrpcEntry
from .http_entry import WrapperHttpEntry
from .replica_load import ReplicaLoad
from .request_context import ReplicaContexts
from .serve_metrics import ReplicaMetrics
from .slots import SemaphoreSlots
from .tracing import span_factory
from .user_code import WrappedUserCode

# Checked before the agent listens, so that a name that has moved fails no request.
REQUIRED_NAMES = (
    "_can_accept_request",
    "_deployment_config.autoscaling_config",
    "_deployment_config.logging_config",
    "_deployment_config.request_router_config.max_backoff_s",
    "_deployment_id.app_name",
    "_deployment_id.name",
    "_event_loop",
    "_metrics_manager.dec_num_ongoing_requests",
    "_metrics_manager.inc_num_ongoing_requests",
    "_metrics_manager.record_request_metrics",
    "_metrics_manager.should_collect_ongoing_requests",
    "_record_errors_and_metrics",
    "_replica_id.unique_id",
    "_semaphore._value",
    "_semaphore.locked",
    "_shutting_down",
    "_tracing_context",
    "_user_callable_wrapper._call_http_entrypoint.__wrapped__",
    "_user_callable_wrapper._run_sync_methods_in_threadpool",
    "_user_callable_wrapper.call_user_method.__wrapped__",
    "_user_callable_wrapper.event_loop",
    "_user_callable_wrapper.get_user_method_info",
    "_user_callable_wrapper.user_callable",
    "get_num_ongoing_requests",
    "max_ongoing_requests",
    "perform_graceful_shutdown",
)


def system_loop_of(actor: Any) -> asyncio.AbstractEventLoop:
    """Raises if the actor's replica lacks a name that the adapter needs."""
    replica = actor._replica_impl
    for name in REQUIRED_NAMES:
        try:
            attrgetter(name)(replica)
        except AttributeError:
            raise RuntimeError(f"this Ray version lacks Replica.{name}") from None
    loop: asyncio.AbstractEventLoop = replica._event_loop
    return loop


def adapt(actor: Any) -> ReplicaAdapter:
    """Call it on the loop that `system_loop_of` returns."""
    replica = actor._replica_impl
    wrapper = replica._user_callable_wrapper
    contexts = ReplicaContexts(replica._deployment_id.app_name)
    return ReplicaAdapter(
        system_loop=replica._event_loop,
        user_loop=wrapper.event_loop,
        slots=SemaphoreSlots(replica),
        contexts=contexts,
        user_code=WrappedUserCode(wrapper),
        serve_metrics=ReplicaMetrics(replica, contexts.blank_request),
        grpc=WrapperGrpcEntry(wrapper),
        call_http=WrapperHttpEntry(wrapper).call,
        span=span_factory(replica),
        cancel_children=ChildCalls(replica._event_loop).cancel,
        report_load=ReplicaLoad(replica).report,
    )
