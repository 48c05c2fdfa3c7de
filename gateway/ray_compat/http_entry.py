"""Runs HTTP and WebSocket requests through the replica's own entry point."""

from collections.abc import Awaitable, Callable
from typing import Any


class WrapperHttpEntry:
    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        # Calls already run on the user's loop, so skip the decorator that moves them there.
        self._entry: Callable[..., Awaitable[None]] = wrapper._call_http_entrypoint.__wrapped__

    def call(self, scope: dict[str, Any], receive: Any, send: Any) -> Awaitable[None]:
        wrapper = self._wrapper
        return self._entry(wrapper, wrapper.get_user_method_info("__call__"), scope, receive, send)
