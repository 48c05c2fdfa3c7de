"""Runs the deployment's methods through the replica's own entry points. User loop only."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from ray.serve._private.http_util import ASGIAppReplicaWrapper

from .older.user_methods import DirectMethods, needs_the_proxy

_logger = logging.getLogger("ray.serve")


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
    REQUIRED_NAMES = (
        "_user_callable_wrapper._call_http_entrypoint.__wrapped__",
        "_user_callable_wrapper.call_user_method.__wrapped__",
        "_user_callable_wrapper.event_loop",
        "_user_callable_wrapper.get_user_method_info",
    )

    def __init__(self, wrapper: Any) -> None:
        self.loop: asyncio.AbstractEventLoop = wrapper.event_loop
        self._wrapper = wrapper
        # Calls already run on the user's loop, so skip the decorator that moves them there.
        self._call: Callable[..., Awaitable[Any]] = wrapper.call_user_method.__wrapped__
        self._call_http: Callable[..., Awaitable[None]] = wrapper._call_http_entrypoint.__wrapped__

    def info(self, name: str) -> Any:
        return self._wrapper.get_user_method_info(name)

    def call(
        self, request: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Awaitable[Any]:
        return self._call(self._wrapper, request, arguments, keywords)

    def call_http(self, scope: dict[str, Any], receive: Any, send: Any) -> Awaitable[None]:
        wrapper = self._wrapper
        method = wrapper.get_user_method_info("__call__")
        entry = method.callable
        # For an ASGI application, Serve's entry point only inspects this method and calls it.
        if getattr(entry, "__func__", None) is ASGIAppReplicaWrapper.__call__ and not (
            _logger.isEnabledFor(logging.DEBUG)
        ):
            return entry(scope, receive, send)  # type: ignore[no-any-return]
        return self._call_http(wrapper, method, scope, receive, send)


def methods_class(wrapper: Any) -> type[WrapperMethods | DirectMethods]:
    """The `UserMethods` that suit this `UserCallableWrapper`."""
    return DirectMethods if needs_the_proxy(wrapper) else WrapperMethods
