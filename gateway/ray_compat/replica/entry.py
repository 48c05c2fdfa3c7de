"""Runs a request in the deployment's code as Serve would: its context, its method, and gRPC.

Import it only if `names.LINK` is not lost.
"""

import asyncio
import inspect
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from types import AsyncGeneratorType, GeneratorType, SimpleNamespace
from typing import Any

from grpc import StatusCode
from ray.serve import context as serve_context
from ray.serve import grpc_util
from ray.serve._private import common
from ray.serve._private.http_util import ASGIAppReplicaWrapper, ASGIArgs
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from starlette.requests import Request
from starlette.responses import Response

from .adapter import CallKind, Head, ServeRequest
from .older import DirectMethods, needs_the_proxy

_logger = logging.getLogger("ray.serve")
_GENERATORS = (GeneratorType, AsyncGeneratorType)
_HTTP = common.RequestProtocol.HTTP
_GRPC = common.RequestProtocol.GRPC
_BLANK_HEAD: Any = SimpleNamespace(
    method="", route="", request_id="", model_id="", session_id="", client=None
)


class ReplicaContexts:
    """Makes Serve's metadata for a request, and the context that user code and handles read."""

    def __init__(self, app_name: str) -> None:
        self._app_name = app_name
        # Both are made now, so that a change in either class fails the install and no request.
        self.blank_request = self.describe("http", "", _BLANK_HEAD, "__call__")
        self._context_fields = vars(
            serve_context._RequestContext(
                route="",
                request_id="",
                _internal_request_id="",
                app_name=app_name,
                multiplexed_model_id="",
                grpc_context=None,
            )
        )
        # Assigned, because not every release's constructor takes it.
        self._context_fields["cancel_on_parent_request_cancel"] = True

    def describe(
        self, kind: CallKind, internal_id: str, head: Head, method_name: str
    ) -> ServeRequest:
        is_grpc = kind == "grpc"
        metadata = common.RequestMetadata(
            head.request_id,
            internal_id,
            call_method=method_name,
            route=head.route,
            app_name=self._app_name,
            multiplexed_model_id=head.model_id,
            is_streaming=True,
            _request_protocol=_GRPC if is_grpc else _HTTP,
        )
        # Assigned, because not every release's constructor takes them.
        metadata._http_method = "" if is_grpc else "WS" if kind == "websocket" else head.method
        metadata.session_id = head.session_id
        metadata._client = _client_text(head.client)
        return metadata  # type: ignore[no-any-return]

    def enter(self, internal_id: str, head: Head, request: Any) -> None:
        # The class is frozen, which makes its constructor several times slower than this.
        context = object.__new__(serve_context._RequestContext)
        fields = context.__dict__
        fields.update(self._context_fields)
        fields["route"] = head.route
        fields["request_id"] = head.request_id
        fields["_internal_request_id"] = internal_id
        fields["multiplexed_model_id"] = head.model_id
        fields["session_id"] = head.session_id
        fields["_client"] = _client_text(head.client)
        if request is not None:
            fields["grpc_context"] = request.grpc_context
        serve_context._serve_request_context.set(context)


def _client_text(client: tuple[str, int] | None) -> str:
    if not client:
        return ""
    host, port = client
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class WrapperMethods:
    """Runs the deployment's methods through the replica's own entry points. User loop only.

    Those entry points inspect a method on every call, which is slow, so async methods are awaited
    here instead. With debug logs on, every call goes through Serve, which logs it.
    """

    def __init__(self, wrapper: Any) -> None:
        self.loop: asyncio.AbstractEventLoop = wrapper.event_loop
        self._wrapper = wrapper
        # Calls already run on the user's loop, so skip the decorator that moves them there.
        self._call: Callable[..., Awaitable[Any]] = wrapper.call_user_method.__wrapped__
        self._call_http: Callable[..., Awaitable[None]] = wrapper._call_http_entrypoint.__wrapped__
        self._is_async: dict[str, bool] = {}  # by the name of a method

    def info(self, name: str) -> Any:
        return self._wrapper.get_user_method_info(name)

    def call(
        self, request: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Awaitable[Any]:
        method = self._wrapper.get_user_method_info(request.call_method)
        if self._may_await(request.call_method, method):
            return self._await_result(method, arguments, keywords)
        return self._call(self._wrapper, request, arguments, keywords)

    def call_http(self, scope: dict[str, Any], receive: Any, send: Any) -> Awaitable[None]:
        method = self._wrapper.get_user_method_info("__call__")
        entry = method.callable
        if self._may_await("__call__", method):
            if getattr(entry, "__func__", None) is ASGIAppReplicaWrapper.__call__:
                return entry(scope, receive, send)  # type: ignore[no-any-return]
            if method.takes_any_args and not method.is_asgi_app:
                return self._await_response(method, scope, receive, send)
        return self._call_http(self._wrapper, method, scope, receive, send)

    def _may_await(self, name: str, method: Any) -> bool:
        is_async = self._is_async.get(name)
        if is_async is None:
            is_async = self._is_async[name] = inspect.iscoroutinefunction(method.callable)
        return is_async and not _logger.isEnabledFor(logging.DEBUG)

    async def _await_result(self, method: Any, arguments: Any, keywords: Any) -> Any:
        result = await method.callable(*arguments, **keywords)
        if isinstance(result, _GENERATORS):
            await self._leave_to_serve(result, method, None)
        return result

    async def _await_response(self, method: Any, scope: Any, receive: Any, send: Any) -> None:
        try:
            result = await method.callable(Request(scope, receive, send))
            if isinstance(result, Response):
                await result(scope, receive, send)
            else:
                await self._leave_to_serve(result, method, ASGIArgs(scope, receive, send))
        except Exception as error:
            wrapper, connection = self._wrapper, ASGIArgs(scope, receive, send)
            await wrapper._send_user_result_over_asgi(wrapper.handle_exception(error), connection)
            raise

    def _leave_to_serve(self, result: Any, method: Any, connection: Any) -> Awaitable[Any]:
        """Serve makes a response of it or, with no connection, raises its error for a generator."""
        return self._wrapper._handle_user_method_result(  # type: ignore[no-any-return]
            result,
            method,
            is_streaming=connection is not None,
            is_http_request=connection is not None,
            sync_gen_consumed=False,
            generator_result_callback=connection and connection.send,
            asgi_args=connection,
        )


def methods_class(wrapper: Any) -> type[WrapperMethods | DirectMethods]:
    """The class that can call the deployment's methods through this `UserCallableWrapper`."""
    return DirectMethods if needs_the_proxy(wrapper) else WrapperMethods


class _NoClientStreams(Exception):
    pass


class WrapperGrpcEntry:
    """Runs gRPC handlers with Serve's `grpc_context`, and reads what they set on it."""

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
