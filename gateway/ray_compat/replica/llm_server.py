"""Calls ray.serve.llm's servers. Imported only in a replica that has loaded them already."""

import contextlib
import inspect
import time
from collections.abc import AsyncGenerator, Callable
from contextvars import ContextVar
from typing import Any

from pydantic import TypeAdapter
from ray.llm._internal.serve.core.configs import openai_api_models
from ray.llm._internal.serve.core.ingress.ingress import _sanitize_chat_completion_request
from ray.llm._internal.serve.core.protocol import RawRequestInfo
from ray.llm._internal.serve.utils.server_utils import get_response_for_error

from .. import names
from .adapter import InvalidLlmRequest, StepTimes
from .hooks import Hooks

_REQUESTS: dict[str, TypeAdapter[Any]] = {
    "chat": TypeAdapter(openai_api_models.ChatCompletionRequest),
    "completions": TypeAdapter(openai_api_models.CompletionRequest),
    "embeddings": TypeAdapter(openai_api_models.EmbeddingRequest),
}
if hasattr(openai_api_models, "TokenizeRequest"):
    _REQUESTS["tokenize"] = TypeAdapter(openai_api_models.TokenizeRequest)

# Set only in the gateway's calls. For all others, the hooks below change nothing.
_steps: ContextVar[StepTimes | None] = ContextVar("steps", default=None)


class RayLlmServer:
    def __init__(self, server: Any) -> None:
        self._server = server
        config = getattr(server, "_llm_config", None)
        self.has_adapters: bool = config is None or config.lora_config is not None
        self.batch_seconds = 0.0
        mro = type(server).__mro__
        self._orchestrator = next((c for c in mro if c.__name__ == "PDOrchestratorMixin"), None)
        self.runs_prefill = self._orchestrator is not None
        if self.runs_prefill:
            names.PREFILL_SERVERS.require()

        hooks = Hooks()
        if batch := getattr(server, "_batch_output_stream", None):  # SGLang's server has none.
            self.batch_seconds = server._get_batch_interval_ms() / 1000
            hooks.replace(server, "_batch_output_stream", _unbatched(batch))
        if connector := getattr(server, "_get_connector_backend", None):
            hooks.replace(server, "_get_connector_backend", _timed(connector))
        elif self.runs_prefill:  # Ray 2.55 has no connectors.
            prefill, decode = server._prepare_prefill_request, server._prepare_decode_request
            hooks.replace(server, "_prepare_prefill_request", _before_prefill(prefill))
            hooks.replace(server, "_prepare_decode_request", _before_decode(decode))

    def parse(self, method: str, body: dict[str, Any]) -> Any:
        try:
            request = _REQUESTS[method].validate_python(body)
        except (TypeError, AttributeError, LookupError) as error:
            # Some of vLLM's validators run before the types are checked, and fail on a wrong one.
            raise InvalidLlmRequest(str(error)) from error
        return _sanitize_chat_completion_request(request) if method == "chat" else request

    async def generate(
        self, method: str, parsed: Any, headers: dict[str, str], one_phase: bool, steps: StepTimes
    ) -> AsyncGenerator[Any, None]:
        _steps.set(steps)
        server = self._server
        if one_phase and self._orchestrator is not None:
            server = super(self._orchestrator, server)  # skips the mixin that calls prefill
        items = getattr(server, method)(parsed, RawRequestInfo(headers=headers))
        return await items if inspect.isawaitable(items) else items  # type: ignore[no-any-return]

    def cause_of(self, error: Exception) -> BaseException | None:
        return getattr(error, "cause", None) or error.__cause__

    def explain(self, error: Exception, request_id: str) -> dict[str, Any]:
        fields: dict[str, Any] = get_response_for_error(error, request_id).error.model_dump()
        return fields


def _unbatched(batch: Callable[..., Any]) -> Callable[..., Any]:
    """Ray's batcher delays the first token too, so the agent batches the later ones itself."""
    return lambda items, *others, **keywords: (
        batch(items, *others, **keywords) if _steps.get() is None else _one_by_one(items)
    )


async def _one_by_one(items: AsyncGenerator[Any, None]) -> AsyncGenerator[list[Any], None]:
    """Yields batches of one item, because a subclass of the server may expect batches."""
    async with contextlib.aclosing(items):
        async for item in items:
            yield [item]


def _timed(get_connector: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **keywords: _TimedConnector(get_connector(*arguments, **keywords))


class _TimedConnector:
    """Times Ray's connector, the object that prepares a request for prefill and then for decode.

    It is wrapped, because patching it would break the pickling of the model's config.
    """

    def __init__(self, connector: Any) -> None:
        self._connector = connector

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._connector, name)
        if name == "prepare_prefill_request":
            return _before_prefill(found)
        return _before_decode(found) if name == "prepare_decode_request" else found


def _before_prefill(prepare: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*arguments: Any, **keywords: Any) -> Any:
        if (steps := _steps.get()) is not None:
            steps["prefill_started"] = time.monotonic()
        return prepare(*arguments, **keywords)

    return timed


def _before_decode(prepare: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*arguments: Any, **keywords: Any) -> Any:
        if (steps := _steps.get()) is not None:
            steps["decode_started"] = time.monotonic()
            # A connector that runs prefill and decode at once has no answer from prefill yet.
            if keywords.get("prefill_response", True) is not None:
                steps["prefill_ended"] = steps["decode_started"]
        return prepare(*arguments, **keywords)

    return timed
