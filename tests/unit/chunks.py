"""Chunks of a chat completion stream."""

import json

ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 120, "completion_tokens": 34}}


def token(text):
    return {"choices": [{"delta": {"content": text}}]}


def event(chunk):
    return f"data: {json.dumps(chunk)}\n\n"
