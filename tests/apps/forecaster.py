"""A model that reasons, calls its first tool for two cities at once, and then reads the results."""

import json

CITIES = ("Oslo", "São Paulo")
THOUGHT, PREAMBLE = "Two cities, so two calls.", "Let me look."
USAGE = {
    "prompt_tokens": 40,
    "completion_tokens": 9,
    "total_tokens": 49,
    "prompt_tokens_details": {"cached_tokens": 16},
}


def answer(body):
    return reply(body, _message(body))


async def reply(body, message):
    """Yields the assistant's `message` as vLLM would, whole or in small chunks."""
    reason = "tool_calls" if "tool_calls" in message else "stop"
    head = {"id": "chatcmpl-1", "created": 1, "model": body["model"]}
    if not body.get("stream"):
        choice = {"index": 0, "message": message, "finish_reason": reason}
        yield {**head, "object": "chat.completion", "choices": [choice], "usage": USAGE}
        return
    head["object"] = "chat.completion.chunk"
    for delta in _deltas(message):
        yield {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}
    yield {**head, "choices": [], "usage": USAGE}


def _message(body):
    messages = body["messages"]
    results = {m["tool_call_id"]: m["content"] for m in messages if m["role"] == "tool"}
    if results:
        # From the history, so that a call that lost its result or its arguments shows.
        (calls,) = [list(m["tool_calls"]) for m in messages if m.get("tool_calls")]
        lines = [
            f"{json.loads(c['function']['arguments'])['city']}: {results[c['id']]}" for c in calls
        ]
        return {"role": "assistant", "content": "; ".join(lines)}
    name = body["tools"][0]["function"]["name"]
    calls = [
        {
            "id": f"call_{number}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps({"city": city}, ensure_ascii=False)},
        }
        for number, city in enumerate(CITIES)
    ]
    return {"role": "assistant", "reasoning": THOUGHT, "content": PREAMBLE, "tool_calls": calls}


def _deltas(message):
    yield {"role": "assistant", "content": ""}
    for field in ("reasoning", "content"):
        yield from ({field: piece} for piece in _pieces(message.get(field, "")))
    for index, call in enumerate(message.get("tool_calls", ())):
        function = call["function"]
        yield {"tool_calls": [{**call, "index": index, "function": function | {"arguments": ""}}]}
        for piece in _pieces(function["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}


def _pieces(text):
    return [text[at : at + 5] for at in range(0, len(text), 5)]
