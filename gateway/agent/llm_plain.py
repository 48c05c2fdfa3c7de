"""A plain deployment as a model: generators that take a dict and yield dicts."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncGenerator
from typing import Any

from pydantic import ValidationError
from starlette.concurrency import iterate_in_threadpool

from .host import Host
from .llm_events import ModelError

Body = dict[str, Any]


class PlainServer:
    batch_seconds = 0.0

    def __init__(self, host: Host) -> None:
        self.deployment = host.wrapper.user_callable
        self.has_adapters = any(
            _is_multiplexed(member)
            for cls in type(self.deployment).__mro__
            for member in vars(cls).values()
        )
        self._use_threads: bool = host.wrapper._run_sync_methods_in_threadpool
        self._takes_headers: dict[str, bool] = {}

    async def generate(
        self, method: str, body: Body, headers: dict[str, str], leg: str, steps: dict[bytes, float]
    ) -> AsyncGenerator[Any, None]:
        handler = getattr(self.deployment, method, None)
        if not callable(handler):
            raise ModelError(400, f"The model {body['model']} does not support {method}.")
        if method not in self._takes_headers:
            self._takes_headers[method] = "headers" in inspect.signature(handler).parameters
        result = handler(body, headers=headers) if self._takes_headers[method] else handler(body)
        if inspect.isawaitable(result):
            result = await result
        if isinstance(result, AsyncGenerator):
            return result
        if not inspect.isgenerator(result):
            raise TypeError(f"{method} must be a generator.")
        return self._from_sync(result)

    def explain(self, error: Exception, request_id: str) -> ModelError:
        """What the client may know about an exception."""
        if isinstance(error, ValidationError):
            return invalid(error)
        status = getattr(error, "status_code", None)
        if isinstance(status, int) and 400 <= status <= 599 and status != 500:
            return ModelError(status, str(getattr(error, "detail", error)))
        return ModelError(500, f"Internal Server Error (Request ID: {request_id})")

    async def _from_sync(self, items: Any) -> AsyncGenerator[Any, None]:
        try:
            if self._use_threads:
                async for item in iterate_in_threadpool(items):
                    yield item
            else:
                for item in items:
                    yield item
                    await asyncio.sleep(0)  # or a cancel could never arrive
        finally:
            # One that is in the middle of a step on its thread closes when it is collected.
            with contextlib.suppress(ValueError):
                items.close()


def invalid(error: ValidationError) -> ModelError:
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"]))
    message = f"Invalid request: {place}: {first['msg']}" if place else first["msg"]
    return ModelError(400, message, param=place or None, code="invalid_parameter")


def _is_multiplexed(member: Any) -> bool:
    while inspect.isfunction(member):
        if member.__code__.co_name == "_multiplex_wrapper":
            return True
        member = getattr(member, "__wrapped__", None)
    return False
