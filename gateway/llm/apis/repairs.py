"""Changes to a chat request that a model has refused, after which it is sent again.

The gateway cannot know whether a model sees images, or what its chat template takes. The model's
refusal says so, and it comes before any token is computed. Without a repair, an agent would send
the same history again with every later turn, and its session could never go on.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from gateway.llm.apis.chat import Json, LeftOut, later_system_text, text_and_images, text_part
from gateway.llm.body import Steps

# vLLM refuses with 400, FastAPI with 422, and llama.cpp with 500.
REFUSALS = (400, 422, 500)
Change = Callable[[Json, LeftOut], Steps[None]]  # a repair's `apply`, once it has its refusal


@dataclass(frozen=True, slots=True)
class Repair:
    refusal: re.Pattern[bytes]
    applies: Callable[[Json], bool]
    apply: Callable[[re.Match[bytes], Json, LeftOut], Steps[None]]


def _has_images(chat: Json) -> bool:
    return any(isinstance(message["content"], list) for message in chat["messages"])


def _drop_images(refusal: re.Match[bytes], chat: Json, left_out: LeftOut) -> Steps[None]:
    """If the model takes a few images, the newest ones stay."""
    room = int(refusal["most"] or 0)
    for message in reversed(chat["messages"]):
        if isinstance(message["content"], list):
            parts = []
            for part in reversed(message["content"]):
                room -= part["type"] != "text"
                stays = part["type"] == "text" or room >= 0
                parts.append(part if stays else left_out.note("image"))
            parts.reverse()
            text, images = text_and_images(parts)
            message["content"] = parts if images else text
        yield


def _drop_field(name: str, _: re.Match[bytes], chat: Json, left_out: LeftOut) -> Steps[None]:
    if chat.pop(name, None) is not None:
        left_out.add("field", name)
    yield


def _without(name: str, refusal: bytes = b"") -> Repair:
    pattern = re.compile(refusal or name.encode())
    return Repair(pattern, lambda chat: name in chat, partial(_drop_field, name))


def _rename_max_tokens(_: re.Match[bytes], chat: Json, left_out: LeftOut) -> Steps[None]:
    chat["max_completion_tokens"] = chat.pop("max_tokens")
    yield


def _has_reasoning(chat: Json) -> bool:
    return any("reasoning_content" in message for message in chat["messages"])


def _drop_reasoning(_: re.Match[bytes], chat: Json, left_out: LeftOut) -> Steps[None]:
    for message in chat["messages"]:
        if message.pop("reasoning_content", None):
            left_out.add("content", "reasoning")
        yield


def _is_system(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") in ("system", "developer")


def _has_later_system(chat: Json) -> bool:
    messages = chat.get("messages")
    return isinstance(messages, list) and any(map(_is_system, messages[1:]))


def _fold_system(_: re.Match[bytes], chat: Json, left_out: LeftOut) -> Steps[None]:
    """Joins the leading system messages, and makes a user's message of each later one."""
    leading: list[str] = []
    others: list[Any] = []
    for message in chat["messages"]:
        if not _is_system(message):
            others.append(message)
            continue
        content = message.get("content") or ""
        parts = content if isinstance(content, list) else [text_part(content)]
        text = "\n".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
        if others:
            others.append({"role": "user", "content": later_system_text(text)})
        else:
            leading.append(text)
        yield
    system = [{"role": "system", "content": "\n".join(leading)}] if leading else []
    chat["messages"] = system + others


_NO_IMAGES = (
    rb"(?i)not a multimodal model|at most (?P<most>\d{1,6}) image|image input is not supported"
    rb"|image_url is only supported|does not support image"
)
# Agents ask for more than many models have room for. With no limit, a model uses that room.
_TOO_MANY_TOKENS = (
    rb"max_(completion_)?tokens.{0,40}(too large|greater than)|requested \d+ (output )?tokens"
)

# The gateway has chosen these parts of a translated request, so it may choose again.
FOR_TRANSLATED = (
    Repair(re.compile(_NO_IMAGES), _has_images, _drop_images),
    _without("thinking_token_budget"),
    _without("reasoning_effort"),
    _without("max_tokens", _TOO_MANY_TOKENS),
    Repair(
        re.compile(rb"max_completion_tokens.? instead"),
        lambda chat: "max_tokens" in chat,
        _rename_max_tokens,
    ),
    # Some hosted APIs refuse earlier reasoning, or a user's id as long as Claude Code's.
    Repair(re.compile(rb"reasoning_content"), _has_reasoning, _drop_reasoning),
    _without("user", rb"\buser\b"),
)
# A client's own chat request loses nothing.
FOR_CHAT = (Repair(re.compile(rb"(?i)system message must be"), _has_later_system, _fold_system),)
