"""Anthropic's Messages API, translated to and from chat completions."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import orjson
from msgspec import Meta, Struct

from gateway.base.errors import ErrorFormat, Failure
from gateway.llm.apis.chat import (
    REASONING,
    REFUSAL,
    TOOL_CALL,
    Block,
    ChatRequest,
    Json,
    Translator,
    checked,
    event,
    json_object,
    missing_tool,
    needs_state,
    new_id,
    present,
    text_part,
    type_of,
)
from gateway.llm.body import Steps, encode
from gateway.llm.errors import bad_answer

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# These only tune Anthropic's own service.
_IGNORED = (
    *("cache_control", "context_management", "inference_geo", "service_tier", "speed"),
    *("user_profile_id", "workspace_id"),
)
_WHOLE_CONVERSATION = "Leave it out, and send the whole conversation in messages."
_TOOL_CHOICES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
# Claude Code starts its system prompt with such a block, which differs for each session.
_BILLING_HEADER = "x-anthropic-billing-header:"
# Some clients send a thinking block back only if it has a signature. Nothing checks this one.
_SIGNATURE = "unsigned"


def _error(failure: Failure) -> Json:
    status = failure.http_status
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": failure.message}}


ANTHROPIC = ErrorFormat(b"application/json", lambda failure: orjson.dumps(_error(failure)))


_Content = str | list[Any]


class _Text(Struct):
    text: str


class _Source(Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: _Content = ""


class _Media(Struct):
    """An image or a document."""

    source: _Source
    title: str | None = None
    context: str | None = None
    citations: Json | None = None


class _SearchResult(Struct):
    title: str
    source: str
    content: _Content


class _ToolReference(Struct):
    tool_name: str


class _ToolResult(Struct):
    tool_use_id: str
    content: _Content | None = None
    is_error: bool | None = None


class _ToolUse(Struct):
    id: str
    name: str
    input: Json


class _Thinking(Struct):
    thinking: str


class _ChangedTool(Struct):
    name: str = ""
    definition: Json | None = None


class _ToolChange(Struct):
    tool: _ChangedTool


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: _Content


class _Tool(Struct):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingConfig(Struct):
    type: str
    budget_tokens: int | None = None


class _Format(Struct, tag="json_schema"):
    schema: Json


class _OutputConfig(Struct):
    effort: str | None = None
    format: _Format | None = None


class _Metadata(Struct):
    user_id: str | None = None


class _Request(Struct):
    messages: Annotated[list[Any], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(gt=0)] | None = None
    system: _Content | None = None
    stop_sequences: list[str] | None = None
    tools: list[Any] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # the earlier name of output_config.format
    metadata: _Metadata | None = None
    stream: bool | None = None


_KNOWN = frozenset((*_Request.__struct_fields__, *_IGNORED))


def to_chat(fields: Json) -> Steps[ChatRequest]:
    chat = ChatRequest(fields, _KNOWN, {})
    request: _Request = checked(fields, _Request)
    if (thread := fields.get("thread")) and type_of(thread, "thread") != "create":
        raise needs_state("thread", _WHOLE_CONVERSATION)
    for index, tool in enumerate(request.tools or ()):
        _add_tool(chat, tool, f"tools[{index}]")
        yield
    yield from _add_system(chat, request.system or "", "system")
    for index, item in enumerate(request.messages):
        message: _Message = checked(item, _Message, f"messages[{index}]")
        yield from _ROLES[message.role](chat, message.content, f"messages[{index}].content")
        yield
    yield from chat.finish(continues=True)
    choice = request.tool_choice or _ToolChoice("auto")
    if choice.type == "tool" and not choice.name:
        raise missing_tool()
    parallel = False if choice.disable_parallel_tool_use else None
    chat.choose_tool(_TOOL_CHOICES[choice.type], choice.name, parallel)
    output, thinking = request.output_config or _OutputConfig(), request.thinking
    if form := output.format or request.output_format:
        schema = {"name": "output", "schema": form.schema, "strict": True}
        chat.fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    chat.fields |= present(
        max_tokens=request.max_tokens,
        stop=request.stop_sequences or None,
        user=request.metadata and request.metadata.user_id,
        reasoning_effort=_effort(thinking, output.effort),
        thinking_token_budget=thinking and thinking.budget_tokens,
    )
    # `display` is ignored: a client can send back only the reasoning that it has been given.
    chat.options["shows_reasoning"] = thinking is not None and thinking.type != "disabled"
    return chat


def _blocks(content: _Content, path: str) -> Iterator[tuple[str, Json, str]]:
    """Each block's type, fields and path."""
    for index, block in enumerate([text_part(content)] if isinstance(content, str) else content):
        yield type_of(block, f"{path}[{index}]"), block, f"{path}[{index}]"


def _add_system(chat: ChatRequest, content: _Content, path: str) -> Steps[None]:
    parts = []
    for kind, block, at in _blocks(content, path):
        if kind in ("tool_addition", "tool_removal"):
            tool = checked(block, _ToolChange, at).tool
            if kind == "tool_removal":
                chat.removed_tools.add(tool.name)
            elif tool.definition:
                _add_tool(chat, tool.definition, f"{at}.tool.definition")
            else:
                chat.removed_tools.discard(tool.name)
        else:
            parts += yield from _parts(chat, kind, block, at)
        yield
    if parts and parts[0].get("text", "").startswith(_BILLING_HEADER):
        rest = parts[0]["text"].partition("\n")[2]
        parts[:1] = [text_part(rest)] if rest else []
    chat.add_system(parts)


def _add_user(chat: ChatRequest, content: _Content, path: str) -> Steps[None]:
    for kind, block, at in _blocks(content or "", path):
        if kind == "tool_result":
            result: _ToolResult = checked(block, _ToolResult, at)
            parts = yield from _content(chat, result.content or "", f"{at}.content")
            chat.add_result(result.tool_use_id, parts, "Error: " if result.is_error else "")
        else:
            chat.add_user((yield from _parts(chat, kind, block, at)))
        yield


def _add_assistant(chat: ChatRequest, content: _Content, path: str) -> Steps[None]:
    for kind, block, at in _blocks(content, path):
        if kind == "tool_use":
            call: _ToolUse = checked(block, _ToolUse, at)
            chat.add_call(call.id, call.name, encode(call.input).decode())
        elif kind == "thinking":
            chat.add_reasoning(checked(block, _Thinking, at).thinking)
        elif kind == "redacted_thinking":  # Only Anthropic's models can read it.
            chat.left_out.add("content", kind)
        else:
            chat.add_answer((yield from _parts(chat, kind, block, at)))
        yield


_ROLES = {"system": _add_system, "user": _add_user, "assistant": _add_assistant}


def _content(chat: ChatRequest, content: _Content, path: str) -> Steps[list[Json]]:
    parts = []
    for kind, block, at in _blocks(content, path):
        parts += yield from _parts(chat, kind, block, at)
        yield
    return parts


def _parts(chat: ChatRequest, kind: str, block: Json, path: str) -> Steps[list[Json]]:
    if kind == "text":
        return [text_part(checked(block, _Text, path).text)]
    if kind == "tool_reference":  # The model has every tool from the start, also deferred ones.
        name = checked(block, _ToolReference, path).tool_name
        if name not in chat.tools:
            return [chat.left_out.note(kind, name)]
        return [text_part(f"[You can call the tool {name}.]")]
    if kind == "search_result":
        found: _SearchResult = checked(block, _SearchResult, path)
        parts = yield from _content(chat, found.content, f"{path}.content")
        return [text_part(found.title), text_part(found.source), *parts]
    if kind == "compaction" and isinstance(summary := block.get("content"), str):
        return [text_part(summary)]
    if kind not in ("image", "document"):
        return [chat.left_out.note(kind or "block with no type")]
    media: _Media = checked(block, _Media, path)
    source = media.source
    if kind == "image" and source.type in ("base64", "url"):
        url = source.url or f"data:{source.media_type};base64,{source.data}"
        return [{"type": "image_url", "image_url": {"url": url}}]
    if source.type not in ("text", "content"):
        return [chat.left_out.note(f"{source.media_type} {kind}".strip(), media.title)]
    if media.citations and media.citations.get("enabled"):
        chat.left_out.add("field", "citations")
    parts = yield from _content(chat, source.content or source.data, f"{path}.source.content")
    return [*map(text_part, filter(None, (media.title, media.context))), *parts]


def _add_tool(chat: ChatRequest, fields: Any, path: str) -> None:
    # Anthropic's own tools come with no schema, because its models are trained on them.
    if (kind := type_of(fields, path)) not in ("", "custom"):
        chat.left_out.add("tool", kind)
        return
    tool: _Tool = checked(fields, _Tool, path)
    schema = {"type": "object", **tool.input_schema}
    chat.add_tool(tool.name, parameters=schema, description=tool.description, strict=tool.strict)


def _effort(thinking: _ThinkingConfig | None, effort: str | None) -> str | None:
    if thinking and thinking.type in ("disabled", "between_tools"):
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
        index = len(self.blocks) - 1
        stop = event({"type": "content_block_stop", "index": index})
        if block.kind != REASONING:
            return stop
        delta = {"type": "signature_delta", "signature": _SIGNATURE}
        return event({"type": "content_block_delta", "index": index, "delta": delta}) + stop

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
            return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
        if block.kind == TOOL_CALL:
            arguments = self._arguments(text)
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
        return {"type": "text", "text": text}

    def _arguments(self, text: str) -> Json:
        if (arguments := json_object(text or "{}")) is not None:
            return arguments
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
