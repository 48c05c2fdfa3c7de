"""Puts together the adapter for a running replica, from the parts that suit its Ray.

Parts are imported only once their names are known to exist.
"""

import asyncio
from typing import Any

from . import names
from .adapter import ReplicaAdapter, ServeMetrics, ServeRequest
from .older.slots import CountedSlots, admits_by_count
from .replica_load import ReplicaLoad
from .serve_metrics import ReplicaMetrics
from .slots import SemaphoreSlots
from .tracing import span_factory
from .user_code import WrappedUserCode


def system_loop_of(actor: Any) -> asyncio.AbstractEventLoop:
    """Raises if this Ray lacks a name that no request can do without."""
    names.LINK.require()
    loop: asyncio.AbstractEventLoop = actor._replica_impl._event_loop
    return loop


def adapt(actor: Any) -> ReplicaAdapter:
    """Call it on the loop that `system_loop_of` returns."""
    from .grpc_entry import WrapperGrpcEntry
    from .request_context import ReplicaContexts
    from .user_methods import methods_class

    replica = actor._replica_impl
    wrapper = replica._user_callable_wrapper
    contexts = ReplicaContexts(replica._deployment_id.app_name)
    methods = methods_class(wrapper)(wrapper)
    return ReplicaAdapter(
        system_loop=replica._event_loop,
        user_loop=methods.loop,
        slots=CountedSlots(replica) if admits_by_count(replica) else SemaphoreSlots(replica),
        contexts=contexts,
        user_code=WrappedUserCode(wrapper),
        serve_metrics=_serve_metrics(replica, contexts.blank_request),
        grpc=WrapperGrpcEntry(wrapper),
        call_http=methods.call_http,
        span=None if names.SPANS.lost else span_factory(replica),
        cancel_children=_child_canceller(),
        report_load=_do_nothing if names.AUTOSCALING.lost else ReplicaLoad(replica).report,
        find_route=_route_finder(replica),
    )


def _serve_metrics(replica: Any, blank_request: ServeRequest) -> ServeMetrics:
    if not admits_by_count(replica):
        return ReplicaMetrics(replica, blank_request)
    from .older.serve_metrics import CountedMetrics

    return CountedMetrics(replica, blank_request)


def _child_canceller() -> Any:
    if names.CHILD_CALLS.lost:
        return _do_nothing
    from .child_calls import ChildCalls

    return ChildCalls().cancel


def _route_finder(replica: Any) -> Any:
    if not names.IS_OLDER:
        return None
    from .older.routes import route_finder

    return route_finder(replica)


def _do_nothing(_: object) -> None:
    pass
