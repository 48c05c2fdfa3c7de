"""Engines for the real ray.serve.llm that run no model. They answer in the forms that vLLM does."""

import json

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from ray import serve
from ray.llm._internal.serve.core.configs import openai_api_models as api

from tests.apps import paced, scripted

DONE = "data: [DONE]\n\n"


class ScriptedEngine:
    """Follows tests.apps.scripted."""

    def __init__(self, llm_config):
        self._config = llm_config
        self._adapters = set()

    async def start(self):
        if "kv_transfer_config" in self._config.engine_kwargs:
            self._config.setup_engine_backend()

    async def check_health(self):
        pass

    async def shutdown(self):
        pass

    def routing_stats(self):
        return {}

    async def build_asgi_app(self):
        """For direct streaming, in place of vLLM's own server."""
        app = FastAPI()

        @app.post("/v1/chat/completions")
        async def chat(body: api.ChatCompletionRequest):
            items = self.chat(body)
            if body.stream:
                return StreamingResponse(items, media_type="text/event-stream")
            return (await anext(items)).model_dump()

        return app

    async def resolve_lora(self, adapter):
        self._adapters.add(adapter.model_id)

    def chat(self, request, raw_request_info=None):
        return self._run("chat", request, api.ChatCompletionResponse)

    def completions(self, request, raw_request_info=None):
        return self._run("completions", request, api.CompletionResponse)

    def embeddings(self, request, raw_request_info=None):
        return self._run("embeddings", request, api.EmbeddingResponse)

    async def tokenize(self, request, raw_request_info=None):
        """One token for each message and each tool, or for each byte of a plain prompt."""
        if hasattr(request, "messages"):
            tokens = list(range(len(request.messages) + len(request.tools or ())))
        else:
            tokens = list(request.prompt.encode())
        yield api.TokenizeResponse(count=len(tokens), max_model_len=99, tokens=tokens)

    async def score(self, request, raw_request_info=None):
        usage = {"prompt_tokens": len(request.text_2), "total_tokens": len(request.text_2)}
        yield api.ScoreResponse(model=request.model, data=[{"index": 0, "score": 0.5}], usage=usage)

    async def detokenize(self, request, raw_request_info=None):
        yield api.DetokenizeResponse(prompt=bytes(request.tokens).decode())

    async def transcriptions(self, request, raw_request_info=None):
        audio = await request.file.read()
        yield api.TranscriptionResponse(text=f"{len(audio)} bytes", usage={"seconds": 1})

    async def _run(self, method, request, response_class):
        body = request.model_dump(exclude_unset=True)
        body["model"] = request.model or self._config.model_id
        if ":" in body["model"] and body["model"] not in self._adapters:
            yield _error({"message": "Not loaded.", "type": "NotFoundError", "code": 404})
            return
        replica = serve.get_replica_context().replica_id.unique_id
        wants_usage = (body.get("stream_options") or {}).get("include_usage")
        begun = False
        async for item in scripted.generate(method, body, replica=replica):
            if "error" in item and not begun:
                yield _error(item["error"])
            elif not body.get("stream"):
                yield response_class(**item)
            elif "usage" not in item or wants_usage:
                begun = True
                yield f"data: {json.dumps(item)}\n\n"
        if begun:
            yield DONE


class PacedEngine(ScriptedEngine):
    """Follows tests.apps.paced."""

    def chat(self, request, raw_request_info=None):
        wants_usage = request.stream_options and request.stream_options.include_usage
        count = request.__dict__["max_tokens"]  # The attribute warns that it is deprecated.
        return paced.events(request.model, request.messages, count, wants_usage)


def _error(fields):
    return api.ErrorResponse(error=api.ErrorInfo(**fields))
