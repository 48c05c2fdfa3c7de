"""A plain deployment as a model: generators that take a dict and yield dicts."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncGenerator
from typing import Any

from pydantic import ValidationError
from starlette.concurrency import iterate_in_threadpool

from ...ray_compat.adapter import StepTimes, UserCode
from .events import ModelError


class PlainModel:
    batch_seconds = 0.0

    def __init__(self, user_code: UserCode) -> None:
        self.has_adapters = user_code.is_multiplexed()
        self._instance = user_code.instance
        self._use_threads = user_code.runs_sync_in_threads
        self._takes_headers: dict[str, bool] = {}

    async def generate(
        self,
        method: str,
        body: dict[str, Any],
        headers: dict[str, str],
        phase: str,
        steps: StepTimes,
    ) -> AsyncGenerator[Any, None]:
        handler = getattr(self._instance, method, None)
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
        if isinstance(error, ValidationError):
            return ModelError.invalid(error)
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
                    await asyncio.sleep(0)  # lets a cancel arrive
        finally:
            # A generator that is still running on its thread closes when it is collected.
            with contextlib.suppress(ValueError):
                items.close()
