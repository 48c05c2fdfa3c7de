"""The benchmark's engine, which runs no model and costs as little as it can.

It yields `max_tokens` tokens. The prompt is the number of seconds before each.
"""

import asyncio
import json

TOKEN = "word "


async def events(model, messages, count, wants_usage):
    common = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": model}

    def event(**fields):
        return f"data: {json.dumps(common | fields)}\n\n"

    gap = float(messages[-1]["content"])
    token = event(choices=[{"index": 0, "delta": {"content": TOKEN}, "finish_reason": None}])
    await asyncio.sleep(gap)
    yield event(choices=[{"index": 0, "delta": {"role": "assistant", "content": ""}}])
    yield token
    for _ in range(count - 1):
        await asyncio.sleep(gap)
        yield token
    if wants_usage:
        usage = {"prompt_tokens": 1, "completion_tokens": count, "total_tokens": count + 1}
        yield event(choices=[], usage=usage)
    yield "data: [DONE]\n\n"


class Paced:
    """The engine as a plain model."""

    def chat(self, body):
        return events(body["model"], body["messages"], body["max_tokens"], "stream_options" in body)


async def app(scope, receive, send):
    """The engine as an ASGI application. Any GET is a health check."""
    data, more = b"", True
    while more:
        message = await receive()
        data, more = data + message.get("body", b""), message.get("more_body", False)
    headers = [(b"content-type", b"text/event-stream")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    if scope["method"] == "POST":
        async for event in Paced().chat(json.loads(data)):
            await send({"type": "http.response.body", "body": event.encode(), "more_body": True})
    await send({"type": "http.response.body"})
