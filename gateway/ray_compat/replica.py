"""Puts together the adapter for a running replica, from the parts that suit its Ray."""

import asyncio
from operator import attrgetter
from typing import Any

from .adapter import ReplicaAdapter
from .child_calls import ChildCalls
from .grpc_entry import WrapperGrpcEntry
from .older.routes import route_finder
from .older.serve_metrics import CountedMetrics
from .older.slots import CountedSlots, admits_by_count
from .replica_load import ReplicaLoad
from .request_context import ReplicaContexts
from .serve_metrics import ReplicaMetrics
from .slots import SemaphoreSlots
from .tracing import span_factory
from .user_code import WrappedUserCode
from .user_methods import methods_class

_NAMES_ON_EVERY_RAY = (
    "_deployment_config.autoscaling_config",
    "_deployment_config.logging_config",
    "_deployment_id.app_name",
    "_deployment_id.name",
    "_event_loop",
    "_metrics_manager.dec_num_ongoing_requests",
    "_metrics_manager.inc_num_ongoing_requests",
    "_metrics_manager.record_request_metrics",
    "_replica_id.unique_id",
    "_shutting_down",
    "_user_callable_wrapper._run_sync_methods_in_threadpool",
    "_user_callable_wrapper.user_callable",
    "get_num_ongoing_requests",
    "perform_graceful_shutdown",
)


def required_names(replica: Any) -> list[str]:
    """Checked before the agent listens, so that a name that has moved fails no request."""
    names = list(_NAMES_ON_EVERY_RAY)
    for part in (*_slots_and_metrics(replica), methods_class(replica._user_callable_wrapper)):
        names += part.REQUIRED_NAMES
    return names


def system_loop_of(actor: Any) -> asyncio.AbstractEventLoop:
    """Raises if the actor's replica lacks a name that the adapter needs."""
    replica = actor._replica_impl
    for name in required_names(replica):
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
    slots_class, metrics_class = _slots_and_metrics(replica)
    methods = methods_class(wrapper)(wrapper)
    return ReplicaAdapter(
        system_loop=replica._event_loop,
        user_loop=methods.loop,
        slots=slots_class(replica),
        contexts=contexts,
        user_code=WrappedUserCode(wrapper),
        serve_metrics=metrics_class(replica, contexts.blank_request),
        grpc=WrapperGrpcEntry(wrapper),
        call_http=methods.call_http,
        span=span_factory(replica),
        cancel_children=ChildCalls().cancel,
        report_load=ReplicaLoad(replica).report,
        find_route=route_finder(replica),
    )


def _slots_and_metrics(
    replica: Any,
) -> tuple[type[SemaphoreSlots | CountedSlots], type[ReplicaMetrics]]:
    """A release that is unlike all known ones gets the newest parts, and fails their check."""
    if admits_by_count(replica):
        return CountedSlots, CountedMetrics
    return SemaphoreSlots, ReplicaMetrics
