"""OpenAI's Responses API, without stored state, translated to and from chat completions."""

import time
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from gateway.base.errors import Failure
from gateway.llm.apis.chat import (
    REASONING,
    REFUSAL,
    TEXT,
    TOOL_CALL,
    Block,
    Json,
    Translator,
    checked,
    content_of,
    event,
    function_tool,
    needs_state,
    new_id,
    present,
    start_chat,
    text_part,
    tool_call,
    tool_result,
    untranslatable,
)
from gateway.llm.body import Steps, encode
from gateway.llm.errors import bad_request, openai_error

# These only tune OpenAI's own service.
_IGNORED = (
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "service_tier"),
    *("safety_identifier", "stream_options", "max_tool_calls", "client_metadata"),
)
_STATEFUL = (
    *("previous_response_id", "conversation", "prompt", "store", "background"),
    "context_management",
)
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# For each kind of block: the start of its item's id, its events' name, and its text's field.
_SPELLINGS = {
    REASONING: ("rs", "reasoning_text", "text"),
    TEXT: ("msg", "output_text", "text"),
    REFUSAL: ("msg", "refusal", "refusal"),
    TOOL_CALL: ("fc", "function_call_arguments", "arguments"),
}


class _InputText(Struct, tag="input_text"):
    text: str


class _OutputText(_InputText, tag="output_text"): ...


class _Refusal(Struct, tag="refusal"):
    refusal: str


class _Image(Struct, tag="input_image"):
    image_url: str | None = None
    detail: str | None = None


_Content = str | list[_InputText | _OutputText | _Refusal | _Image]


class _Message(Struct, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content


class _Call(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str


class _CallOutput(Struct, tag="function_call_output"):
    call_id: str
    output: _Content


class _Thought(Struct):
    text: str


class _Reasoning(Struct, tag="reasoning"):
    content: list[_Thought] | None = None
    summary: list[_Thought] | None = None


class _Tool(Struct, tag="function"):
    name: str
    parameters: Json | None = None
    description: str | None = None
    strict: bool | None = None


class _NamedTool(Struct, tag="function"):
    name: str


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "output"
    schema: Json | None = None
    description: str | None = None
    strict: bool | None = None


class _TextConfig(Struct):
    format: _Format | None = None


class _ReasoningConfig(Struct):
    effort: str | None = None


class _Request(Struct):
    input: str | Annotated[list[Json], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(gt=0)] | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedTool | None = None
    parallel_tool_calls: bool | None = None
    text: _TextConfig | None = None
    reasoning: _ReasoningConfig | None = None
    # There is nothing to encrypt: reasoning comes, and goes back, as plain text.
    include: list[Literal["reasoning.encrypted_content"]] | None = None
    truncation: Literal["disabled"] | None = None
    top_logprobs: Literal[0] | None = None
    metadata: dict[str, str] | None = None
    user: str | None = None
    stream: bool | None = None


_KNOWN = frozenset((*_Request.__struct_fields__, *_IGNORED))
_Item = _Message | _Call | _CallOutput | _Reasoning
_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"),
    *("temperature", "text", "tool_choice", "tools", "top_p", "user"),
)


def to_chat(fields: Json) -> Steps[tuple[Json, Json]]:
    """The chat request, and the fields that a response repeats."""
    chat = start_chat(fields, _KNOWN, _STATEFUL)
    request: _Request = checked(fields, _Request)
    items = request.input
    system = [{"role": "system", "content": request.instructions}] if request.instructions else []
    chat["messages"] = system + (
        [{"role": "user", "content": items}]
        if isinstance(items, str)
        else (yield from _messages(items))
    )
    for tool in request.tools or ():
        chat.setdefault("tools", []).append(function_tool(**structs.asdict(tool)))
        yield
    if request.tools:
        choice: Any = request.tool_choice or "auto"
        if isinstance(choice, _NamedTool):
            choice = function_tool(choice.name)
        chat |= present(tool_choice=choice, parallel_tool_calls=request.parallel_tool_calls)
    chat |= present(
        max_tokens=request.max_output_tokens,
        user=request.user,
        reasoning_effort=request.reasoning and request.reasoning.effort,
        response_format=_response_format(request.text.format if request.text else None),
    )
    return chat, present(**{name: fields.get(name) for name in _ECHOED})


def _messages(items: list[Json]) -> Steps[list[Json]]:
    messages: list[Json] = []
    images: list[Json] = []  # from tools; they go into a user's message after the last result
    for index, fields in enumerate(items):
        path = f"input[{index}]"
        kind = fields.get("type") or ("item_reference" if fields.keys() == {"id"} else "message")
        if kind == "item_reference":
            raise needs_state(path)
        item = checked(fields | {"type": kind}, _Item, path)
        yield
        if isinstance(item, _CallOutput):
            result, more = tool_result(item.call_id, (yield from _parts(item.output, path)))
            messages.append(result)
            images += more
            continue
        if images:
            messages.append({"role": "user", "content": images})
            images = []
        if isinstance(item, _Call):
            call = tool_call(item.call_id, item.name, item.arguments)
            _turn(messages).setdefault("tool_calls", []).append(call)
        elif isinstance(item, _Reasoning):
            if thought := "".join(part.text for part in item.content or item.summary or ()):
                _turn(messages, "reasoning_content")["reasoning_content"] = thought
        else:
            content = content_of((yield from _parts(item.content, path)))
            if item.role == "assistant":
                _turn(messages, "content")["content"] = content
            else:
                role = "user" if item.role == "user" else "system"
                messages.append({"role": role, "content": content})
    return [*messages, {"role": "user", "content": images}] if images else messages


def _turn(messages: list[Json], free: str = "") -> Json:
    """The assistant's message for this turn's items. A new one begins if `free` is set in it."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(free):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _parts(content: _Content, path: str) -> Steps[list[Json]]:
    if isinstance(content, str):
        return [text_part(content)]
    parts = []
    for part in content:
        if not isinstance(part, _Image):
            parts.append(text_part(part.refusal if isinstance(part, _Refusal) else part.text))
        elif part.image_url:
            detail = part.detail if part.detail in ("low", "high") else None
            image = present(url=part.image_url, detail=detail)
            parts.append({"type": "image_url", "image_url": image})
        else:
            raise untranslatable(path, "has an image with a file_id and no image_url, which")
        yield
    return parts


def _response_format(form: _Format | None) -> Json | None:
    if form is None or form.type == "text":
        return None
    if form.type == "json_object":
        return {"type": form.type}
    if form.schema is None:
        raise bad_request("Invalid text.format.schema: It is required.", "text.format.schema")
    rest = present(description=form.description, strict=form.strict)
    return {"type": form.type, "json_schema": {"name": form.name, "schema": form.schema, **rest}}


class ResponsesTranslator(Translator):
    ping = b": keep-alive\n\n"

    def __init__(self, model: str, estimate: int, options: Json) -> None:
        super().__init__(model, estimate)
        self._head = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **dict.fromkeys(("error", "incomplete_details", "instructions", "usage")),
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "store": False,
            **options,
        }
        self._sequence = -1
        self._delta = b""  # the open block's event, with places for its text and its number

    def document(self) -> Json:
        usage, why = self.usage, _INCOMPLETE.get(self.finish_reason or "")
        return self._head | {
            "status": "incomplete" if why else "completed",
            "incomplete_details": why and {"reason": why},
            "output": [self._item(block, self._status(block)) for block in self.blocks],
            "usage": {
                "input_tokens": usage.input,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.input + usage.output,
            },
        }

    def start_events(self) -> bytes:
        response = self._head | {"status": "in_progress", "output": []}
        return b"".join(self._event(name, response=response) for name in ("created", "in_progress"))

    def open_events(self, block: Block) -> bytes:
        item, index = self._item(block, "in_progress"), len(self.blocks) - 1
        place, name = self._place(block), f"response.{_SPELLINGS[block.kind][1]}.delta"
        logprobs: Json = {"logprobs": []} if block.kind == TEXT else {}
        delta = event({"type": name, **place, **logprobs, "delta": "%s", "sequence_number": "%d"})
        self._delta = delta.replace(b'"%s"', b"%s").replace(b'"%d"', b"%d")
        events = self._event("output_item.added", output_index=index, item=item)
        if block.kind != TOOL_CALL:
            events += self._event("content_part.added", **place, part=_part(block.kind, ""))
        return events

    def delta_event(self, text: str) -> bytes:
        self._sequence += 1
        return self._delta % (encode(text), self._sequence)

    def close_events(self, block: Block) -> bytes:
        item, place = self._item(block, self._status(block)), self._place(block)
        _, name, field = _SPELLINGS[block.kind]
        if block.kind == TOOL_CALL:
            events = self._event(f"{name}.done", **place, name=block.name, arguments=item[field])
        else:
            (part,) = item["content"]
            logprobs: Json = {"logprobs": []} if block.kind == TEXT else {}
            events = self._event(f"{name}.done", **place, **logprobs, **{field: part[field]})
            events += self._event("content_part.done", **place, part=part)
        return events + self._event(
            "output_item.done", output_index=place["output_index"], item=item
        )

    def end_events(self) -> bytes:
        response = self.document()
        return self._event(response["status"], response=response)

    def error_events(self, failure: Failure) -> bytes:
        code = "rate_limit_exceeded" if failure.http_status == 429 else "server_error"
        error = {"code": code, "message": failure.message}
        # The SDK raises only for an event with `error`; other clients wait for `response.failed`.
        first = self._event("", **error, param=None, type="error", error=openai_error(failure))
        response = self._head | {"status": "failed", "error": error, "output": []}
        return first + self._event("failed", response=response)

    def _event(self, kind: str, /, **fields: Any) -> bytes:
        self._sequence += 1
        return event({"type": f"response.{kind}", **fields, "sequence_number": self._sequence})

    def _place(self, block: Block) -> Json:
        place = {"item_id": block.id, "output_index": len(self.blocks) - 1}
        return place if block.kind == TOOL_CALL else place | {"content_index": 0}

    def _status(self, block: Block) -> str:
        is_cut = self.finish_reason in _INCOMPLETE and block is self.blocks[-1]
        return "incomplete" if is_cut else "completed"

    def _item(self, block: Block, status: str) -> Json:
        block.id = block.id or new_id(_SPELLINGS[block.kind][0])
        item, is_new = {"id": block.id, "status": status}, status == "in_progress"
        if block.kind == TOOL_CALL:
            call = {"call_id": block.call_id, "name": block.name}
            arguments = "" if is_new else block.text or "{}"
            return {"type": "function_call", **item, **call, "arguments": arguments}
        content = [] if is_new else [_part(block.kind, block.text)]
        if block.kind == REASONING:
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}


def _part(kind: str, text: str) -> Json:
    _, name, field = _SPELLINGS[kind]
    return {"type": name, field: text, **({"annotations": []} if kind == TEXT else {})}
