"""A model request's JSON, and what routing and limits need to know about its prompt.

A small body is parsed whole, by the call that Ray's ingress uses. Of a large one only the fields
that routing needs are built, because a value in memory can be thirty times its size in JSON.
Long work is written as generators, so that other requests can run between its steps.
"""

import json
import re
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, replace
from email.message import Message
from email.parser import BytesHeaderParser
from functools import partial
from hashlib import blake2b
from typing import Any, TypeVar

import msgspec
import orjson
from pydantic_core import from_json

from gateway.base.errors import Failure, Reason
from gateway.base.request import Request
from gateway.llm.errors import Refusal, bad_request

T = TypeVar("T")
# Work that may be paused at each `yield`, to let other requests run.
Steps = Generator[None, None, T]

SMALL = 512 * 1024
MAX_VALUES = 400_000
_WINDOW = 256 * 1024  # the bytes that one step scans
_SETTINGS = (
    *("model", "stream", "stream_options", "prompt_cache_key"),
    *("max_tokens", "max_completion_tokens", "n"),
)
_PROMPTS = ("messages", "tools", "prompt")
_LONGEST_SETTING, _PROMPT_START = 8 * 1024, 128 * 1024
# The JSON string "model", in either case, and with any of its letters as an escape.
_MODEL_NAME = re.compile(rb'"(?:[model]|\\u00[46][45cdf]){5}"', re.IGNORECASE)
_LONGEST_MODEL_NAME = 32
_skim = msgspec.json.Decoder(
    msgspec.defstruct("Skimmed", [(name, msgspec.Raw, None) for name in _SETTINGS + _PROMPTS])
).decode

_SYSTEM_ROLES = ("system", "developer")
# The bytes that affinity hashes: of a plain prompt, of a chat's first turn, and of a conversation.
_SHARED_START, _OPENING_START, _OPENING = 256, 1024, 8192
# Where Codex, Claude Code and opencode name their session. Serve's own header comes before these.
_SESSION_HEADERS = (
    b"session-id",
    b"session_id",
    b"x-claude-code-session-id",
    b"x-session-affinity",
)
BYTES_PER_TOKEN = 4
_AUDIO_BYTES_PER_TOKEN = 1000
_MAX_PARTS, _LONGEST_PART_HEAD = 256, 4096
_BOUNDARY = re.compile(r"[\w'()+,./:=? -]{1,200}", re.ASCII)
_NOT_TEXT = frozenset({"role", "type", "image_url", "video_url", "audio_url", "input_audio"})
_PROMPT_FIELDS = (
    *("messages", "prompt", "input", "tools", "system", "instructions", "content", "tokens"),
    *("text_1", "text_2", "data_1", "data_2", "query", "queries", "documents", "items", "texts"),
)
_MEDIA = re.compile(rb'"(?:url|data|image_url)": ?"')


@dataclass(frozen=True, slots=True)
class Body:
    data: bytes
    fields: dict[str, Any]
    is_whole: bool = True  # if False, `fields` has only the settings, and the start of the prompt
    error: Failure | None = None  # why it could not be read; an ingress may still accept it
    content_type: bytes = b"application/json"

    def with_fields(self, **changes: Any) -> "Body":
        fields = self.fields | changes
        if self.is_whole:
            return Body(encode(fields), fields)
        # Of two members with one name, JSON parsers keep the later.
        start = memoryview(self.data)[: self.data.rindex(b"}")]
        return Body(b"".join((start, b",", encode(changes)[1:])), fields, is_whole=False)


@dataclass(frozen=True, slots=True)
class Form(Body):
    """An upload of audio, as multipart/form-data. `fields` has only `model` and `stream`."""

    delimiter: bytes = b""
    parts: tuple[memoryview, ...] = ()  # all but the model's, each with its delimiter before it

    def with_fields(self, **changes: Any) -> "Body":
        """Only `model` can change. It goes last, because servers keep the last of a name."""
        head = b'\r\nContent-Disposition: form-data; name="model"\r\n\r\n'
        name = changes["model"].encode(errors="replace")
        end = (self.delimiter, head, name, b"\r\n", self.delimiter, b"--\r\n")
        return replace(self, data=b"".join((*self.parts, *end)), fields=self.fields | changes)


NO_BODY = Body(b"", {})


def read(data: bytes, form_type: bytes | None = None) -> Steps[Body]:
    """`form_type` is the request's Content-Type, on a route that takes a form."""
    try:
        return (yield from _read_json(data) if form_type is None else _read_form(data, form_type))
    except Refusal as refusal:
        return Body(data, {}, is_whole=False, error=refusal.failure)


def _read_json(data: bytes) -> Steps[Body]:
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


def _read_form(data: bytes, content_type: bytes) -> Steps[Body]:
    header = Message()
    header["content-type"] = content_type.decode("latin-1")
    boundary = header.get_boundary("")
    if header.get_content_type() != "multipart/form-data" or not _BOUNDARY.fullmatch(boundary):
        raise bad_request("The request's body must be multipart/form-data.")
    delimiter, fields, parts = b"--" + boundary.encode(), dict[str, Any](), list[memoryview]()
    start = data.find(delimiter)
    while not data.startswith(b"--", head := start + len(delimiter)):
        end = data.find(b"\r\n" + delimiter, head)
        gap = data.find(b"\r\n\r\n", head, min(head + _LONGEST_PART_HEAD, end + 2))
        if min(start, end, gap) < 0 or len(parts) == _MAX_PARTS:
            raise bad_request(f"The request's form is malformed, or has over {_MAX_PARTS} parts.")
        headers = BytesHeaderParser().parsebytes(data[head:gap].lstrip())
        name = headers.get_param("name", header="content-disposition")
        value = data[gap + 4 : min(end, gap + _LONGEST_SETTING)].decode(errors="replace")
        if name != "model":
            parts.append(memoryview(data)[start : end + 2])
        elif fields.setdefault("model", value) != value:
            raise bad_request("The request's body names its model twice.", "model")
        if name == "stream":
            fields["stream"] = value.lower() in ("true", "1")
        start = end + 2
        yield
    content_type = b'multipart/form-data; boundary="%b"' % boundary.encode()
    return Form(data, fields, content_type=content_type, delimiter=delimiter, parts=tuple(parts))


def read_whole(body: Body) -> Steps[dict[str, Any]]:
    if body.error is not None:
        raise Refusal(body.error)
    if body.is_whole:
        return body.fields
    yield from _count_values(body.data)
    return _parse(msgspec.json.decode, body.data)


def refuse_two_models(data: bytes) -> Steps[None]:
    """Refuses a body that names `model` twice, as a server might use the one we did not check."""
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


def _parse(loads: Callable[[bytes], Any], data: bytes) -> dict[str, Any]:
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


# The prompt. The body has not been validated, so any field may have any type.


def session_of(request: Request, body: Body) -> str:
    """The id that an agent gives its own session. Unlike its prompt, it never changes."""
    found = next(filter(None, map(request.header, _SESSION_HEADERS)), None)
    if found is None and isinstance(key := body.fields.get("prompt_cache_key"), str):
        found = _dump(key)
    return found[:256].decode(errors="replace") if found else ""


def affinity(body: Mapping[str, Any], size: int) -> tuple[bytes, ...]:
    """Two keys for `balance: prefix`. Requests with the same key go to the same replica.

    The first stands for the prefix that is most worth finding in a replica's cache. That is the
    system prompt while it is over half of the request's `size`, and otherwise also the start of
    the first turn. The second stands for this conversation, and is used if that replica is busy.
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
    """The prompt's tokens, before any model has counted them. A chat's media are left out."""
    if isinstance(body, Form):
        return -(-len(body.data) // _AUDIO_BYTES_PER_TOKEN)
    if len(body.data) <= SMALL:
        size = yield from _count_text_bytes(body.fields)
    else:
        size = yield from _count_bytes_outside_media(body.data)
    return -(-size // BYTES_PER_TOKEN)


def _count_text_bytes(fields: Mapping[str, Any]) -> Steps[int]:
    size = 0
    values = [fields[name] for name in _PROMPT_FIELDS if name in fields]
    for number, value in enumerate(values, 1):  # The list grows as it is read.
        if isinstance(value, str):
            size += len(value if value.isascii() else value.encode(errors="surrogatepass"))
        elif isinstance(value, list):
            if value and isinstance(value[0], int):
                size += len(value) * BYTES_PER_TOKEN
            else:
                values += value
        elif isinstance(value, dict):
            values += [item for name, item in value.items() if name not in _NOT_TEXT]
        if not number % 256:
            yield
    return size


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
