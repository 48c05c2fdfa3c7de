"""What routing and limits need from a prompt. The body is not validated yet, so trust nothing."""

import re
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

import orjson

from gateway.llm.body import SMALL, Body, Steps

_SYSTEM_ROLES = ("system", "developer")
_SHARED_START = 256  # of a plain prompt, in bytes
_OPENING_START = 1024
_OPENING = 8192
CHARACTERS_PER_TOKEN = 4
_NOT_TEXT = frozenset({"role", "type", "image_url", "video_url", "audio_url", "input_audio"})
_PROMPT_FIELDS = ("messages", "prompt", "input", "tools", "system", "instructions")
_MEDIA = re.compile(rb'"(?:url|data|image_url)": ?"')
_WINDOW = 256 * 1024


def affinity(body: Mapping[str, Any], size: int) -> tuple[bytes, ...]:
    """The key of the prefix most worth finding cached, then the key of this conversation.

    A system prompt is that prefix while it is most of the request, which has `size` bytes. After
    that it is the conversation's start, which every later turn repeats.
    """
    messages = body.get("messages")
    if not isinstance(messages, list):
        prompt = _dump(body.get("prompt"))
        return (_key(prompt[:_SHARED_START]), _key(prompt[:_OPENING])) if prompt else ()
    shared, opening = [_dump(body.get("tools"))], b""
    for message in messages[:16]:
        if not isinstance(message, dict):
            return ()
        if message.get("role") not in _SYSTEM_ROLES:
            opening = _dump(message.get("content"))
            break
        shared.append(_dump(message.get("content")))
    system = b"".join(shared)
    system_key = _key(system)
    conversation = _key(system_key + opening[:_OPENING])
    if 2 * len(system) > size:
        return system_key, conversation
    return _key(system_key + opening[:_OPENING_START]), conversation


def estimate_tokens(body: Body) -> Steps[int]:
    """The prompt's tokens, before any model has counted them. Images and audio are left out."""
    if len(body.data) <= SMALL:
        characters = yield from _count_characters(body.fields)
    else:
        characters = yield from _count_bytes_outside_media(body.data)
    return -(-characters // CHARACTERS_PER_TOKEN)


def _count_characters(fields: Mapping[str, Any]) -> Steps[int]:
    characters = 0
    pending = [fields.get(name) for name in _PROMPT_FIELDS]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            characters += len(value)
        elif isinstance(value, list):
            if value and isinstance(value[0], int):
                characters += len(value) * CHARACTERS_PER_TOKEN
            else:
                pending += value
        elif isinstance(value, dict):
            pending += [item for name, item in value.items() if name not in _NOT_TEXT]
        yield
    return characters


def _count_bytes_outside_media(data: bytes) -> Steps[int]:
    size, at = len(data), 0
    while at < len(data):
        if media := _MEDIA.search(data, at, at + _WINDOW + 16):
            at = max(data.find(b'"', media.end()), media.end())
            size -= at - media.end()
        else:
            at += _WINDOW
        yield
    return size


def _dump(value: Any) -> bytes:
    if isinstance(value, str):
        return value[:SMALL].encode(errors="surrogatepass")
    try:
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS) if value else b""
    except orjson.JSONEncodeError:  # nested too deeply, or not strict JSON
        return b""


def _key(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()
