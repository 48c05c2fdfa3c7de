"""A plain deployment as a model: generators that take a dict and yield dicts."""

import inspect
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from pydantic import ValidationError

from ...ray_compat.adapter import StepTimes, UserCode
from .events import ModelError
from .handlers import is_sync, open_stream


class PlainModel:
    batch_seconds = 0.0

    def __init__(self, user_code: UserCode) -> None:
        self.has_adapters = user_code.is_multiplexed()
        self._instance = user_code.instance
        self._use_threads = user_code.runs_sync_in_threads
        # By method: whether it takes the headers, and whether it runs on a thread.
        self._forms: dict[str, tuple[bool, bool]] = {}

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
        if method not in self._forms:
            takes_headers = "headers" in inspect.signature(handler).parameters
            self._forms[method] = (takes_headers, self._use_threads and is_sync(handler))
        takes_headers, in_thread = self._forms[method]
        keywords = {"headers": headers} if takes_headers else {}
        return await open_stream(partial(handler, body, **keywords), in_thread)

    def explain(self, error: Exception, request_id: str) -> ModelError:
        if isinstance(error, ValidationError):
            return ModelError.invalid(error)
        status = getattr(error, "status_code", None)
        if isinstance(status, int) and 400 <= status <= 599 and status != 500:
            return ModelError(status, str(getattr(error, "detail", error)))
        return ModelError(500, f"Internal Server Error (Request ID: {request_id})")
