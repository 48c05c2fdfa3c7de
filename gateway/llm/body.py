"""A model request's JSON, read with little work in each turn and in memory near its size.

A small body is parsed whole, by the call that Ray's ingress uses. Of a large one only the fields
that routing needs are built, because a value in memory can be thirty times its size in JSON.
"""

import json
import re
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import msgspec
import orjson
from pydantic_core import from_json

from gateway.base.errors import Failure, Reason
from gateway.llm.errors import Refusal, bad_request

T = TypeVar("T")
# Work that may be paused at each `yield`, to let other requests run.
Steps = Generator[None, None, T]

SMALL = 512 * 1024
MAX_VALUES = 400_000
_WINDOW = 1024 * 1024
_SETTINGS = ("model", "stream", "max_tokens", "max_completion_tokens", "n")
_PROMPTS = ("messages", "tools", "prompt")
_LONGEST_SETTING, _PROMPT_START = 8 * 1024, 128 * 1024
# The JSON string "model", in either case, and with any of its letters as an escape.
_MODEL_NAME = re.compile(rb'"(?:[model]|\\u00[46][45cdf]){5}"', re.IGNORECASE)
_LONGEST_MODEL_NAME = 32
_skim = msgspec.json.Decoder(
    msgspec.defstruct("Skimmed", [(name, msgspec.Raw, None) for name in _SETTINGS + _PROMPTS])
).decode


@dataclass(frozen=True, slots=True)
class Body:
    data: bytes
    fields: dict[str, Any]
    is_whole: bool = True  # or `fields` has only the settings, and the start of the prompt

    def with_fields(self, **changes: Any) -> "Body":
        fields = self.fields | changes
        if self.is_whole:
            return Body(encode(fields), fields)
        # Of two members with one name, JSON parsers keep the later.
        start = memoryview(self.data)[: self.data.rindex(b"}")]
        return Body(b"".join((start, b",", encode(changes)[1:])), fields, is_whole=False)


NO_BODY = Body(b"", {})


def read(data: bytes) -> Steps[Body]:
    if len(data) <= SMALL:
        return Body(data, _parse(json.loads, data))
    yield
    try:
        skimmed = _skim(data)
    except (ValueError, RecursionError):
        # Python takes more than strict JSON: a byte order mark, NaN, half a surrogate pair.
        yield from _count_values(data)
        return Body(data, _parse(json.loads, data))
    fields = {}
    for name in _SETTINGS + _PROMPTS:
        yield
        if (raw := getattr(skimmed, name)) is None:
            continue
        if name in _SETTINGS and len(raw) > _LONGEST_SETTING:
            raise bad_request(f"The request's {name} is too long.", name)
        fields[name] = _start_of(raw)
    return Body(data, fields, is_whole=False)


def read_whole(body: Body) -> Steps[dict[str, Any]]:
    if body.is_whole:
        return body.fields
    yield from _count_values(body.data)
    return _parse(msgspec.json.decode, body.data)


def refuse_two_models(data: bytes) -> Steps[None]:
    """A server behind an ingress may take the first of two members, or ignore their names' case."""
    count = 0
    for start in range(0, len(data), _WINDOW):
        count += len(_MODEL_NAME.findall(data, start, start + _WINDOW + _LONGEST_MODEL_NAME))
        yield
    if count > 1:
        yield from _count_values(data)
        if _parse(partial(json.loads, object_pairs_hook=_count_models), data)["models"] > 1:
            raise bad_request("The request's body names its model twice.", "model")


def _count_models(members: list[tuple[str, Any]]) -> dict[str, int]:
    return {"models": sum(name.lower() == "model" for name, _ in members)}


def encode(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # a huge integer, half a surrogate pair, or deep nesting
        return json.dumps(value, separators=(",", ":")).encode()


def _parse(loads: Any, data: bytes) -> dict[str, Any]:
    try:
        fields = loads(data)
    except RecursionError:
        raise bad_request("The request's body is nested too deeply.") from None
    except ValueError as error:
        raise bad_request(f"The request's body is not JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise bad_request("The request's body must be a JSON object.")
    return fields


def _start_of(raw: msgspec.Raw) -> Any:
    try:
        return from_json(bytes(memoryview(raw)[:_PROMPT_START]), allow_partial="trailing-strings")
    except ValueError:  # The replica validates the body, and says what is wrong with it.
        return None


def _count_values(data: bytes) -> Steps[None]:
    """Refuses a body that would be too costly to build. Marks inside strings count as well."""
    count = 0
    for start in range(0, len(data), _WINDOW):
        count += sum(data.count(mark, start, start + _WINDOW) for mark in b",[{")
        if count > MAX_VALUES:
            message = (
                f"A body with over {MAX_VALUES} commas and opening brackets must be a strict "
                "JSON object, and cannot be translated to chat completions."
            )
            raise Refusal(Failure(Reason.BODY_TOO_LARGE, message))
        yield
