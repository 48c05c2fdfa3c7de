"""A deployment as a model, whether it is one of ray.serve.llm's servers or a plain one."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from functools import partial
from typing import Any, NamedTuple

from anyio import to_thread
from pydantic import ValidationError

from ...ray_compat.adapter import InvalidLlmRequest, LlmServer, StepTimes, UserCode
from ..generators import iterate_in_thread
from .events import ModelError

Items = AsyncGenerator[Any, None]


class ModelRequest(NamedTuple):
    method: str
    body: dict[str, Any]
    headers: dict[str, str]
    leg: str  # "prefill", "decode", or empty for a whole request
    steps: StepTimes  # Ray's decode server notes here when prefill and decode ran


class PlainModel:
    """Any deployment whose methods are generators that take a dict and yield dicts."""

    batch_seconds = 0.0

    def __init__(self, user_code: UserCode) -> None:
        self.has_adapters = user_code.is_multiplexed()
        self._instance = user_code.instance
        self._use_threads = user_code.runs_sync_in_threads
        # By method: whether it takes the headers, and whether it runs on a thread.
        self._forms: dict[str, tuple[bool, bool]] = {}

    async def generate(self, request: ModelRequest) -> Items:
        method, body = request.method, request.body
        handler = getattr(self._instance, method, None)
        if not callable(handler):
            raise ModelError(400, f"The model {body['model']} does not support {method}.")
        if method not in self._forms:
            takes_headers = "headers" in inspect.signature(handler).parameters
            self._forms[method] = (takes_headers, self._use_threads and _is_sync(handler))
        takes_headers, in_thread = self._forms[method]
        keywords = {"headers": request.headers} if takes_headers else {}
        return await _open_stream(partial(handler, body, **keywords), in_thread)

    def explain(self, error: Exception, request_id: str) -> ModelError:
        """What the client may know about an exception."""
        if isinstance(error, ValidationError):
            return ModelError.invalid(error)
        status = getattr(error, "status_code", None)
        if isinstance(status, int) and 400 <= status <= 599 and status != 500:
            return ModelError(status, str(getattr(error, "detail", error)))
        return ModelError(500, f"Internal Server Error (Request ID: {request_id})")


class RayModel:
    """One of ray.serve.llm's servers."""

    def __init__(self, server: LlmServer) -> None:
        self.has_adapters = server.has_adapters
        self.batch_seconds = server.batch_seconds  # how long tokens may wait, to leave together
        self._server = server

    async def generate(self, request: ModelRequest) -> Items:
        method, body, headers, leg, steps = request
        server = self._server
        if server.runs_prefill and not leg:
            body.pop("kv_transfer_params", None)  # The server sets these, never the client.
        options = body.get("stream_options") or {}
        if body.get("stream") and isinstance(options, dict) and not options.get("include_usage"):
            # For exact token counts. The chunk is dropped again before the client sees it.
            body["stream_options"] = {"include_usage": True, "continuous_usage_stats": False}
        try:
            parsed = server.parse(method, body)
        except InvalidLlmRequest as error:
            raise ModelError(400, f"Invalid request: {error}", code="invalid_parameter") from error
        call = partial(server.generate, method, parsed, headers, bool(leg), steps)
        return await _open_stream(call, in_thread=False)

    def explain(self, error: Exception, request_id: str) -> ModelError:
        for candidate in (error, self._server.cause_of(error)):
            if isinstance(candidate, ValidationError):
                return ModelError.invalid(candidate)
        return ModelError.yielded(self._server.explain(error, request_id))


ModelBackend = PlainModel | RayModel


def model_for(user_code: UserCode) -> ModelBackend:
    server = user_code.llm_server()
    return PlainModel(user_code) if server is None else RayModel(server)


def _is_sync(handler: Any) -> bool:
    return not any(
        inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        for function in (handler, inspect.unwrap(handler))
    )


async def _open_stream(call: Callable[[], Any], in_thread: bool) -> Items:
    """As in Serve, `call` may return a generator, async or not, or a coroutine that gives one."""
    result = await to_thread.run_sync(call) if in_thread else call()
    if inspect.isawaitable(result):
        result = await result
    if isinstance(result, AsyncGenerator):
        return result
    if not isinstance(result, Generator):
        raise TypeError(f"A model's method must be a generator, not return {type(result)}.")
    return iterate_in_thread(lambda: result) if in_thread else _on_the_loop(result)


async def _on_the_loop(items: Generator[Any, None, Any]) -> Items:
    with contextlib.closing(items):
        for item in items:
            yield item
            await asyncio.sleep(0)  # lets a cancel arrive
