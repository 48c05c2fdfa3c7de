"""Runs gRPC handlers with Serve's `grpc_context`, and reads what they set on it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from grpc import StatusCode
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.grpc_util import RayServegRPCContext, gRPCInputStream


class WrapperGrpcEntry:
    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        # Calls already run on the user's loop, so skip the decorator that moves them there.
        self._call_method: Callable[..., Awaitable[Any]] = wrapper.call_user_method.__wrapped__

    def attach_context(self, request: Any, servicer_context: Any) -> None:
        request.grpc_context = RayServegRPCContext(servicer_context)

    def input_stream(self, messages: AsyncIterator[Any], cancelled: asyncio.Event) -> Any:
        return gRPCInputStream(messages, cancel_event=cancelled)

    def call_unary(self, request: Any, argument: Any) -> Awaitable[Any]:
        _, keywords = self._handler(request)
        return self._call_method(self._wrapper, request, (argument,), keywords)

    def call_streaming(self, request: Any, argument: Any) -> Any:
        handler, keywords = self._handler(request)
        return handler(argument, **keywords)

    def compression(self, request: Any) -> int | None:
        return request.grpc_context._compression  # type: ignore[no-any-return]

    def status(self, request: Any) -> tuple[Any, str, Sequence[Any]]:
        context = request.grpc_context
        return context.code(), context.details(), context.trailing_metadata()

    def explain(self, request: Any, error: Exception) -> tuple[Any, str]:
        context = request.grpc_context
        if context.code() in (None, StatusCode.OK):
            context.set_code(None)  # An OK that was set before the error must not hide it.
            details = f"{type(error).__name__}: {error}"
        else:
            details = str(error)
        if isinstance(error, BackPressureError):
            return StatusCode.RESOURCE_EXHAUSTED, error.message
        if isinstance(error, DeploymentUnavailableError):
            return StatusCode.UNAVAILABLE, error.message
        return StatusCode.INTERNAL, details

    def _handler(self, request: Any) -> tuple[Any, dict[str, Any]]:
        wrapper = self._wrapper
        method = wrapper.get_user_method_info(request.call_method)
        keywords = {"grpc_context": request.grpc_context} if method.takes_grpc_context_kwarg else {}
        return method.callable, keywords
