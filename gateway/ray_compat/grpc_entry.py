"""Runs gRPC handlers with Serve's `grpc_context`, and reads what they set on it."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Iterator, Sequence
from typing import Any

from grpc import StatusCode
from ray.serve import grpc_util
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError

from .user_methods import methods_class


class _NoClientStreams(Exception):
    pass


class WrapperGrpcEntry:
    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._methods = methods_class(wrapper)(wrapper)

    def attach_context(self, request: Any, servicer_context: Any) -> None:
        request.grpc_context = grpc_util.RayServegRPCContext(servicer_context)

    def input_stream(self, messages: AsyncIterator[Any], cancelled: asyncio.Event) -> Any:
        stream_class = getattr(grpc_util, "gRPCInputStream", None)
        if stream_class is None:
            raise _NoClientStreams
        return stream_class(messages, cancel_event=cancelled)

    def call_unary(self, request: Any, argument: Any) -> Awaitable[Any]:
        _, keywords = self._handler(request)
        return self._methods.call(request, (argument,), keywords)

    def call_streaming(self, request: Any, argument: Any) -> Any:
        handler, keywords = self._handler(request)
        if not (self._wrapper._run_sync_methods_in_threadpool and _is_sync(handler)):
            return handler(argument, **keywords)

        def call_at_first_item() -> Iterator[Any]:
            """So that a plain function which returns a generator runs in the thread too."""
            results = handler(argument, **keywords)
            if not inspect.isgenerator(results):
                raise TypeError(f"{request.call_method} must return a generator.")
            yield from results

        return call_at_first_item()

    def compression(self, request: Any) -> int | None:
        return request.grpc_context._compression  # type: ignore[no-any-return]

    def status(self, request: Any) -> tuple[Any, str, Sequence[Any]]:
        context = request.grpc_context
        return context.code(), context.details(), context.trailing_metadata()

    def explain(self, request: Any, error: Exception) -> tuple[Any, str]:
        context = request.grpc_context
        if context.code() and context.code() is not StatusCode.OK:
            return context.code(), str(error)
        context.set_code(None)  # An OK that was set before the error must not hide it.
        if isinstance(error, _NoClientStreams):
            return StatusCode.UNIMPLEMENTED, "Client streams need Ray 2.55 or later."
        if isinstance(error, BackPressureError):
            return StatusCode.RESOURCE_EXHAUSTED, error.message
        if isinstance(error, DeploymentUnavailableError):
            return StatusCode.UNAVAILABLE, error.message
        code = StatusCode.DEADLINE_EXCEEDED if isinstance(error, TimeoutError) else None
        return code or StatusCode.INTERNAL, f"{type(error).__name__}: {error}"

    def _handler(self, request: Any) -> tuple[Any, dict[str, Any]]:
        method = self._methods.info(request.call_method)
        keywords = {"grpc_context": request.grpc_context} if method.takes_grpc_context_kwarg else {}
        return method.callable, keywords


def _is_sync(handler: Any) -> bool:
    return (inspect.isfunction(handler) or inspect.ismethod(handler)) and not (
        inspect.iscoroutinefunction(handler) or inspect.isasyncgenfunction(handler)
    )
