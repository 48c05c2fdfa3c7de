"""Anthropic's Messages API, translated to and from chat completions."""

import json
from typing import Annotated, Any, Literal

import orjson
from msgspec import Meta, Struct

from gateway.base.errors import ErrorFormat, Failure
from gateway.llm.apis.chat import (
    REASONING,
    REFUSAL,
    TOOL_CALL,
    Block,
    Json,
    Translator,
    checked,
    content_of,
    event,
    function_tool,
    new_id,
    present,
    start_chat,
    text_part,
    tool_call,
    tool_result,
    untranslatable,
)
from gateway.llm.body import Steps, encode
from gateway.llm.errors import bad_answer

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# These only tune Anthropic's own service.
_IGNORED = (
    *("cache_control", "context_management", "inference_geo", "service_tier", "speed"),
    *("user_profile_id", "workspace_id"),
)
_STATEFUL = ("container", "diagnostics")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def _error(failure: Failure) -> Json:
    status = failure.http_status
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": failure.message}}


ANTHROPIC = ErrorFormat(b"application/json", lambda failure: orjson.dumps(_error(failure)))


class _Text(Struct, tag="text"):
    text: str


class _Base64(Struct, tag="base64"):
    media_type: str
    data: str


class _Url(Struct, tag="url"):
    url: str


class _Image(Struct, tag="image"):
    source: _Base64 | _Url


class _PlainText(Struct, tag="text"):
    data: str


class _NoCitations(Struct):
    enabled: Literal[False] | None = None


class _Document(Struct, tag="document"):
    source: _PlainText
    title: str | None = None
    context: str | None = None
    citations: _NoCitations | None = None


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text | _Image | _Document] | None = None
    is_error: bool | None = None


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class _Thinking(Struct, tag="thinking"):
    thinking: str


class _RedactedThinking(Struct, tag="redacted_thinking"):
    """Only Anthropic's models can read it."""


class _User(Struct, tag="user", tag_field="role"):
    content: str | list[_Text | _Image | _Document | _ToolResult]


class _Assistant(Struct, tag="assistant", tag_field="role"):
    content: str | list[_Text | _ToolUse | _Thinking | _RedactedThinking]


class _System(Struct, tag="system", tag_field="role"):
    content: str | list[_Text]


class _Tool(Struct, tag="custom"):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None


class _Format(Struct, tag="json_schema"):
    schema: Json


class _OutputConfig(Struct, forbid_unknown_fields=True):
    effort: str | None = None
    format: _Format | None = None


class _Metadata(Struct):
    user_id: str | None = None


class _Request(Struct):
    messages: Annotated[list[Any], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(gt=0)] | None = None
    system: str | list[_Text] | None = None
    stop_sequences: list[str] | None = None
    tools: list[Json] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # the earlier name of output_config.format
    metadata: _Metadata | None = None
    stream: bool | None = None


_KNOWN = frozenset((*_Request.__struct_fields__, *_IGNORED))
_Message = _User | _Assistant | _System


def to_chat(fields: Json) -> Steps[tuple[Json, Json]]:
    """The chat request, and the options for its answer's `MessagesTranslator`."""
    chat = start_chat(fields, _KNOWN, _STATEFUL)
    request: _Request = checked(fields, _Request)
    messages = chat["messages"] = []
    if request.system:
        messages.append({"role": "system", "content": content_of(_parts(request.system))})
    for index, item in enumerate(request.messages):
        message = checked(item, _Message, f"messages[{index}]")
        yield
        if isinstance(message, _Assistant):
            messages.append((yield from _from_assistant(message)))
        elif isinstance(message, _User):
            messages += yield from _from_user(message)
        else:
            messages.append({"role": "system", "content": content_of(_parts(message.content))})
    # In Messages, a final assistant's message is the start of the answer.
    if messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        chat.update(continue_final_message=True, add_generation_prompt=False)
    for index, tool in enumerate(request.tools or ()):
        chat.setdefault("tools", []).append(_tool(tool, f"tools[{index}]"))
        yield
    if request.tools:
        chat |= _tool_choice(request.tool_choice or _ToolChoice("auto"))
    output, thinking = request.output_config or _OutputConfig(), request.thinking
    if form := output.format or request.output_format:
        schema = {"name": "output", "schema": form.schema, "strict": True}
        chat["response_format"] = {"type": "json_schema", "json_schema": schema}
    chat |= present(
        max_tokens=request.max_tokens,
        stop=request.stop_sequences or None,
        user=request.metadata and request.metadata.user_id,
        reasoning_effort=_effort(thinking, output.effort),
    )
    shown = thinking and thinking.type != "disabled" and thinking.display != "omitted"
    return chat, {"shows_reasoning": bool(shown)}


def _parts(content: Any) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else list(map(_part, content or ()))


def _part(block: _Text | _Image | _Document) -> Json:
    if isinstance(block, _Text):
        return text_part(block.text)
    if isinstance(block, _Document):
        return text_part("\n".join(filter(None, (block.title, block.context, block.source.data))))
    source = block.source
    url = (
        source.url if isinstance(source, _Url) else f"data:{source.media_type};base64,{source.data}"
    )
    return {"type": "image_url", "image_url": {"url": url}}


def _from_user(message: _User) -> Steps[list[Json]]:
    if isinstance(message.content, str):
        return [{"role": "user", "content": message.content}]
    results, parts = [], []
    for block in message.content:
        if isinstance(block, _ToolResult):
            result, images = tool_result(block.tool_use_id, _parts(block.content))
            if block.is_error:
                result["content"] = f"Error: {result['content']}"
            results.append(result)
            parts += images
        else:
            parts.append(_part(block))
        yield
    if parts or not results:
        results.append({"role": "user", "content": content_of(parts)})
    return results


def _from_assistant(message: _Assistant) -> Steps[Json]:
    if isinstance(message.content, str):
        return {"role": "assistant", "content": message.content}
    texts, thoughts, calls = [], [], []
    for block in message.content:
        if isinstance(block, _Text):
            texts.append(block.text)
        elif isinstance(block, _Thinking):
            thoughts.append(block.thinking)
        elif isinstance(block, _ToolUse):
            calls.append(tool_call(block.id, block.name, encode(block.input).decode()))
        yield
    rest = present(reasoning_content="".join(thoughts) or None, tool_calls=calls or None)
    return {"role": "assistant", "content": "".join(texts), **rest}


def _tool(fields: Json, path: str) -> Json:
    tool: _Tool = checked(fields | {"type": fields.get("type") or "custom"}, _Tool, path)
    return function_tool(
        tool.name, parameters=tool.input_schema, description=tool.description, strict=tool.strict
    )


def _tool_choice(choice: _ToolChoice) -> Json:
    if choice.type == "tool" and not choice.name:
        raise untranslatable("tool_choice", "with no name")
    named = function_tool(choice.name or "")
    parallel = False if choice.disable_parallel_tool_use else None
    return present(tool_choice=_TOOL_CHOICES.get(choice.type, named), parallel_tool_calls=parallel)


def _effort(thinking: _ThinkingConfig | None, effort: str | None) -> str | None:
    if thinking and thinking.type == "disabled":
        return "none"
    if effort or not thinking or thinking.budget_tokens is None:
        return effort
    budget = thinking.budget_tokens
    return "low" if budget < 4096 else "medium" if budget < 16384 else "high"


class MessagesTranslator(Translator):
    ping = event({"type": "ping"})

    def __init__(self, model: str, estimate: int, options: Json) -> None:
        super().__init__(model, estimate)
        self.shows_reasoning = options["shows_reasoning"]
        self._delta = b""  # the open block's event, with a place for its text

    def document(self) -> Json:
        content = [self._block(block, block.text) for block in self.blocks]
        return self._message(content, self._stop(), self._counts())

    def start_events(self) -> bytes:
        stop = {"stop_reason": None, "stop_sequence": None}
        message = self._message([], stop, {"input_tokens": 0, "output_tokens": 0})
        return event({"type": "message_start", "message": message})

    def open_events(self, block: Block) -> bytes:
        index, empty = len(self.blocks) - 1, self._block(block, "")
        name = "partial_json" if block.kind == TOOL_CALL else empty["type"]
        kind = "input_json" if block.kind == TOOL_CALL else name
        delta = {"type": f"{kind}_delta", name: "%s"}
        self._delta = event({"type": "content_block_delta", "index": index, "delta": delta})
        self._delta = self._delta.replace(b'"%s"', b"%s")
        return event({"type": "content_block_start", "index": index, "content_block": empty})

    def delta_event(self, text: str) -> bytes:
        return self._delta % encode(text)

    def close_events(self, block: Block) -> bytes:
        if block.kind == TOOL_CALL:
            self._arguments(block.text)  # Raises if broken, or an SDK would run the tool with none.
        return event({"type": "content_block_stop", "index": len(self.blocks) - 1})

    def end_events(self) -> bytes:
        last = {"type": "message_delta", "delta": self._stop(), "usage": self._counts()}
        return event(last) + event({"type": "message_stop"})

    def error_events(self, failure: Failure) -> bytes:
        return event(_error(failure))

    def _message(self, content: list[Json], stop: Json, usage: Json) -> Json:
        head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": self.model}
        return {**head, "content": content, **stop, "usage": usage}

    def _block(self, block: Block, text: str) -> Json:
        if block.kind == REASONING:
            return {"type": "thinking", "thinking": text, "signature": ""}
        if block.kind == TOOL_CALL:
            arguments = self._arguments(text)
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
        return {"type": "text", "text": text}

    def _arguments(self, text: str) -> Json:
        try:
            if isinstance(arguments := json.loads(text or "{}"), dict):
                return arguments
        except ValueError:
            if self.finish_reason == "length":
                return {}
        raise bad_answer("has a tool call whose arguments are not a JSON object")

    def _stop(self) -> Json:
        kinds = {block.kind for block in self.blocks}
        if self.finish_reason == "length":
            reason = "max_tokens"
        elif self.finish_reason == "content_filter" or REFUSAL in kinds:
            reason = "refusal"
        elif TOOL_CALL in kinds:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if self.stop_sequence else "end_turn"
        sequence = self.stop_sequence if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _counts(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": max(usage.input - usage.cached, 0),
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached,
            "output_tokens": usage.output,
        }
