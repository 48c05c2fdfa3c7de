"""Runs the deployment's methods through the replica's own entry points. User loop only."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from types import AsyncGeneratorType, GeneratorType
from typing import Any, Protocol

from ray.serve._private.http_util import ASGIAppReplicaWrapper, ASGIArgs
from starlette.requests import Request
from starlette.responses import Response

from .older.user_methods import DirectMethods, needs_the_proxy

_logger = logging.getLogger("ray.serve")
_GENERATORS = (GeneratorType, AsyncGeneratorType)


class UserMethods(Protocol):
    loop: asyncio.AbstractEventLoop

    def info(self, name: str) -> Any:
        """Serve's `UserMethodInfo`. Raises if the deployment has no such method."""

    def call(
        self, request: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Awaitable[Any]:
        """Runs the method that the request names, which must not be a generator."""

    def call_http(self, scope: dict[str, Any], receive: Any, send: Any) -> Awaitable[None]: ...


class WrapperMethods:
    """Serve's entry points inspect a method on every call, so async ones are awaited here.

    With debug logs on, all go through Serve, which logs each call.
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
    """The `UserMethods` that suit this `UserCallableWrapper`."""
    return DirectMethods if needs_the_proxy(wrapper) else WrapperMethods
