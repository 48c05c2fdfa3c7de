"""One of ray.serve.llm's servers as a model."""

from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from pydantic import ValidationError

from ...ray_compat.adapter import InvalidLlmRequest, LlmServer, StepTimes
from .events import ModelError
from .handlers import open_stream


class RayModel:
    def __init__(self, server: LlmServer) -> None:
        self.has_adapters = server.has_adapters
        self.batch_seconds = server.batch_seconds
        self._server = server

    async def generate(
        self,
        method: str,
        body: dict[str, Any],
        headers: dict[str, str],
        phase: str,
        steps: StepTimes,
    ) -> AsyncGenerator[Any, None]:
        server = self._server
        if server.runs_prefill and not phase:
            body.pop("kv_transfer_params", None)  # The server sets these, never the client.
        options = body.get("stream_options") or {}
        if body.get("stream") and isinstance(options, dict) and not options.get("include_usage"):
            # For exact token counts. The chunk is dropped again before the client sees it.
            body["stream_options"] = {"include_usage": True, "continuous_usage_stats": False}
        try:
            parsed = server.parse(method, body)
        except InvalidLlmRequest as error:
            raise ModelError(400, f"Invalid request: {error}", code="invalid_parameter") from error
        call = partial(server.generate, method, parsed, headers, bool(phase), steps)
        return await open_stream(call, in_thread=False)

    def explain(self, error: Exception, request_id: str) -> ModelError:
        for candidate in (error, self._server.cause_of(error)):
            if isinstance(candidate, ValidationError):
                return ModelError.invalid(candidate)
        return ModelError.yielded(self._server.explain(error, request_id))
