"""Plain deployments that serve as models."""

import json

from fastapi import HTTPException
from pydantic import BaseModel
from ray import serve
from starlette.responses import JSONResponse, StreamingResponse

from tests.apps import scripted
from tests.apps.probe import deployment


class Scripted:
    @serve.multiplexed(max_num_models_per_replica=4)
    async def load(self, model_id):
        if model_id.endswith(":missing"):
            raise HTTPException(404, f"There is no adapter {model_id}.")
        return model_id

    async def chat(self, body, headers):
        adapter = serve.get_multiplexed_model_id()
        if adapter:
            await self.load(adapter)
        replica = serve.get_replica_context().replica_id.unique_id
        facts = {"replica": replica, "adapter": adapter, "headers": headers}
        async for item in scripted.generate("chat", body, **facts):
            yield item

    def completions(self, body):
        return scripted.generate("completions", body)

    def embeddings(self, body):
        return scripted.generate("embeddings", body)


class Prompt(BaseModel):
    prompt: str


class Front:
    """An application's own ingress, with OpenAI routes of its own. Also a model, without async."""

    def __init__(self, *servers):
        self.servers = servers

    def completions(self, body):
        prompt = Prompt.model_validate(body).prompt
        for text in prompt.split() if body.get("stream") else [prompt]:
            yield {"object": "text_completion", "choices": [{"index": 0, "text": text.upper()}]}

    async def __call__(self, request):
        if not request.url.path.endswith("/v1/chat/completions"):
            return {"answered_by": "the ingress"}
        body = await request.json()
        items = scripted.generate("chat", body, replica="the ingress")
        if not body.get("stream"):
            return JSONResponse(await anext(items))
        events = (f"data: {json.dumps(item)}\n\n" async for item in items)
        return StreamingResponse(events, media_type="text/event-stream")


def models():
    """Front, two replicas of Chat, and Sleepy, which has none until it is asked."""
    scaling = {
        "min_replicas": 0,
        "max_replicas": 2,
        "target_ongoing_requests": 2,
        "metrics_interval_s": 0.2,
        "look_back_period_s": 1,
        "upscale_delay_s": 0,
        "downscale_delay_s": 3600,
    }
    return deployment(Front).bind(
        deployment(Scripted, name="Chat", num_replicas=2).bind(),
        deployment(Scripted, name="Sleepy", autoscaling_config=scaling).bind(),
    )
