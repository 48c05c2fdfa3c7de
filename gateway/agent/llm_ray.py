"""ray.serve.llm's servers as models. Imported only in a replica that has loaded them already."""

import time
from collections.abc import AsyncGenerator, Callable
from contextvars import ContextVar
from typing import Any

from pydantic import TypeAdapter, ValidationError
from ray.llm._internal.serve.core.configs import openai_api_models
from ray.llm._internal.serve.core.ingress.ingress import _sanitize_chat_completion_request
from ray.llm._internal.serve.core.protocol import RawRequestInfo
from ray.llm._internal.serve.utils.server_utils import get_response_for_error

from ..wire import chunks
from .host import Host
from .llm_events import ModelError
from .llm_plain import Body, invalid

_REQUESTS: dict[str, TypeAdapter[Any]] = {
    "chat": TypeAdapter(openai_api_models.ChatCompletionRequest),
    "completions": TypeAdapter(openai_api_models.CompletionRequest),
    "embeddings": TypeAdapter(openai_api_models.EmbeddingRequest),
}

# Set only in the gateway's calls. For all others, the hooks below change nothing.
_steps: ContextVar[dict[bytes, float] | None] = ContextVar("steps", default=None)


class RayServer:
    def __init__(self, host: Host) -> None:
        server = self._server = host.wrapper.user_callable
        self.has_adapters = server._llm_config.lora_config is not None
        self.batch_seconds: float = server._get_batch_interval_ms() / 1000
        mro = type(server).__mro__
        self._orchestrator = next((c for c in mro if c.__name__ == "PDOrchestratorMixin"), None)

        # Ray's batcher holds the first token too. The call coalesces the later ones itself.
        batch = server._batch_output_stream
        server._batch_output_stream = lambda items: batch(items) if _steps.get() is None else items
        if hasattr(server, "_get_connector_backend"):
            connector = server._get_connector_backend
            server._get_connector_backend = lambda: _TimedConnector(connector())
        elif self._orchestrator is not None:  # Ray 2.55
            server._prepare_prefill_request = _before_prefill(server._prepare_prefill_request)
            server._prepare_decode_request = _before_decode(server._prepare_decode_request)

    async def generate(
        self, method: str, body: Body, headers: dict[str, str], leg: str, steps: dict[bytes, float]
    ) -> AsyncGenerator[Any, None]:
        """`steps` gets the times at which a decode server starts and ends its prefill."""
        _steps.set(steps)
        server = self._server
        if self._orchestrator is not None:
            if leg:
                # The gateway calls prefill, so this server must not do it again.
                server = super(self._orchestrator, server)
            else:
                body.pop("kv_transfer_params", None)
        options = body.get("stream_options") or {}
        if body.get("stream") and isinstance(options, dict) and not options.get("include_usage"):
            # For exact token counts. The chunk is dropped again before the client sees it.
            body["stream_options"] = {"include_usage": True, "continuous_usage_stats": False}
        request = _validate(method, body)
        handler = getattr(server, method)
        items: AsyncGenerator[Any, None] = await handler(request, RawRequestInfo(headers=headers))
        return items

    def explain(self, error: Exception, request_id: str) -> ModelError:
        """What the client may know about an exception."""
        cause = getattr(error, "cause", None) or error.__cause__
        for candidate in (error, cause):
            if isinstance(candidate, ValidationError):
                return invalid(candidate)
        return ModelError.yielded(get_response_for_error(error, request_id).error.model_dump())


def _validate(method: str, body: Body) -> Any:
    try:
        request = _REQUESTS[method].validate_python(body)
    except (TypeError, AttributeError, LookupError) as error:
        # Some of vLLM's validators run before the types are checked, and trip over a wrong one.
        raise ModelError(400, f"Invalid request: {error}", code="invalid_parameter") from error
    return _sanitize_chat_completion_request(request) if method == "chat" else request


class _TimedConnector:
    """A stand-in and not a patch, because the real one is pickled with the model's config."""

    def __init__(self, connector: Any) -> None:
        self._connector = connector
        self.prepare_prefill_request = _before_prefill(connector.prepare_prefill_request)
        self.prepare_decode_request = _before_decode(connector.prepare_decode_request)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connector, name)


def _before_prefill(prepare: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*arguments: Any, **keywords: Any) -> Any:
        if (steps := _steps.get()) is not None:
            steps[chunks.PREFILL_STARTED] = time.monotonic()
        return prepare(*arguments, **keywords)

    return timed


def _before_decode(prepare: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*arguments: Any, **keywords: Any) -> Any:
        if (steps := _steps.get()) is not None:
            steps[chunks.DECODE_STARTED] = time.monotonic()
            # A connector that runs both legs at once has no answer from prefill yet.
            if keywords.get("prefill_response", True) is not None:
                steps[chunks.PREFILL_ENDED] = steps[chunks.DECODE_STARTED]
        return prepare(*arguments, **keywords)

    return timed
