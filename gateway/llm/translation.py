"""Checking a request of a translated API, and the pieces of a chat completion request."""

import re
from collections.abc import Collection
from typing import Any

import msgspec

from gateway.llm.errors import Refusal, bad_request

Json = dict[str, Any]

# These mean the same in chat completions, or are vLLM's additions to it.
SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "chat_template_kwargs"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
_PROBLEM = re.compile(r"(.*?)(?: - at `\$(.*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(\w+)`")


def checked(value: Any, kind: Any, path: str = "") -> Any:
    """`value` as an instance of `kind`, or a 400 that names the field at fault."""
    try:
        return msgspec.convert(value, kind)
    except UnicodeEncodeError:
        raise bad_request("The request holds half of a surrogate pair.", path or None) from None
    except msgspec.ValidationError as error:
        match = _PROBLEM.fullmatch(str(error))
        assert match is not None
        problem, path = match[1], path + (match[2] or "")
        if missing := _MISSING.fullmatch(problem):
            problem, path = "It is required", f"{path}.{missing[1]}"
        elif path.endswith(".type") and problem.startswith("Invalid value"):
            raise untranslatable(path.lstrip("."), problem.removeprefix("Invalid value ")) from None
        path = path.lstrip(".")
        raise bad_request(f"Invalid {path}: {problem}.", path) from None


def untranslatable(path: str, value: str = "") -> Refusal:
    subject = f"{path} {value[:100]}".rstrip()
    return bad_request(f"{subject} cannot be translated to the model's chat completions.", path)


def needs_state(path: str) -> Refusal:
    message = f"{path} needs stored state, and the gateway keeps none; send the whole conversation."
    return bad_request(message, path)


def start_chat(fields: Json, known: Collection[str], stateful: Collection[str]) -> Json:
    """The fields that need no translation. Refuses any other that is set and is not `known`."""
    chat = {}
    for name, value in fields.items():
        if value is None or value is False or name in known:
            continue
        if name not in SAMPLING and name != "model":
            raise needs_state(name) if name in stateful else untranslatable(name)
        chat[name] = value
    if checked(fields.get("stream"), bool | None, "stream"):
        chat.update(stream=True, stream_options={"include_usage": True})
    return chat


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def content_of(parts: list[Json]) -> str | list[Json]:
    """Text alone becomes one string, which every model takes."""
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def tool_result(call_id: str, parts: list[Json]) -> tuple[Json, list[Json]]:
    """A tool's message, and its images. Chat completions take images only from the user."""
    text = content_of([part for part in parts if part["type"] == "text"])
    images = [part for part in parts if part["type"] != "text"]
    return {"role": "tool", "tool_call_id": call_id, "content": text}, images


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
