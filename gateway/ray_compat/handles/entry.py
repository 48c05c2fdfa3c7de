"""Runs a handle call in the callee, as Serve's replica does. On the user's loop."""

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any

from ray.serve import context as serve_context

from ..replica.adapter import ServeRequest
from ..replica.entry import WrapperMethods
from . import metadata
from .values import encode_error


class HandleEntry:
    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._wrapper = wrapper = actor._replica_impl._user_callable_wrapper
        self.call = WrapperMethods(wrapper).call
        # Calls already run on the user's loop, so skip the decorator that moves them there.
        self._call_generator = wrapper._call_user_generator.__wrapped__
        self._generators_use_threads = (
            wrapper._run_sync_methods_in_threadpool and wrapper._run_user_code_in_separate_thread
        )

    def read_request(self, pickled: bytes) -> ServeRequest:
        return metadata.decode(pickled)  # type: ignore[no-any-return]

    def name_client(self, request: Any) -> None:
        """Complete the request context with what a request's head has no field for."""
        vars(serve_context._serve_request_context.get())["_client"] = getattr(
            request, "_client", ""
        )

    def generate(
        self, request: Any, arguments: Any, keywords: Any
    ) -> Awaitable[AsyncGenerator[Any, None]]:
        return self._call_generator(self._wrapper, request, arguments, keywords)  # type: ignore[no-any-return]

    def threaded_generator(
        self, request: Any, arguments: Any, keywords: Any
    ) -> Callable[[], Generator[Any, None, Any]] | None:
        """What starts the generator, if Serve would run it on a thread."""
        if not self._generators_use_threads:
            return None
        info = self._wrapper.get_user_method_info(request.call_method)
        method = info.callable
        if not (inspect.isfunction(method) or inspect.ismethod(method)):
            return None
        if inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method):
            return None

        def start() -> Any:
            if not inspect.isgenerator(generator := method(*arguments, **keywords)):
                # Callers may match on the text, so it is the one that Serve raises.
                raise TypeError(
                    f"Called method '{info.name}' with `handle.options(stream=True)` "
                    "but it did not return a generator."
                )
            return generator

        return start

    def encode_error(self, error: BaseException) -> bytes:
        return encode_error(error, self._actor)
