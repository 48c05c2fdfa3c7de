"""OpenAI's Responses API, without stored state, translated to and from chat completions.

Answers are valid both for the Open Responses specification and for OpenAI's SDKs. A model knows
only functions, so every tool that the client runs becomes one, and its calls are changed back.
"""

import re
import time
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct, structs

from gateway.base.errors import Failure
from gateway.llm.apis.chat import (
    REASONING,
    REFUSAL,
    TEXT,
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
from gateway.llm.errors import bad_request, openai_error

# These only tune OpenAI's own service.
_IGNORED = (
    *("prompt_cache_options", "prompt_cache_retention", "service_tier", "stream_options"),
    "client_metadata",
)
_WHOLE_CONVERSATION = "Set store: false, and send the whole conversation in input."
_STATEFUL = {
    "previous_response_id": _WHOLE_CONVERSATION,
    "conversation": _WHOLE_CONVERSATION,
    "prompt": "Send the prompt's text in instructions.",
}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# What a response says of the sampling if the request does not. The model's own is not known here.
_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as text."}},
    "required": ["input"],
}
# How vLLM, llama.cpp, SGLang and OpenAI say that a prompt does not fit.
_CONTEXT_IS_FULL = re.compile(
    r"(?i)maximum (context|model) length|(exceeds|longer than) .{0,40}context (size|length|window)"
)
_DONE = b"data: [DONE]\n\n"


class _Spelling(NamedTuple):
    id: str  # the start of an item's id
    events: str
    field: str  # of the text, in the last of those events
    part: str = ""  # the type of the item's part, if it has one
    part_events: str = "content_part"
    part_index: str = "content_index"


# By a block's kind or, for a tool call, its tool's type. The specification and OpenAI name the
# events of raw reasoning differently, so it streams as a summary, on which they agree.
_SPELLINGS = {
    REASONING: _Spelling(
        *("rs", "reasoning_summary_text", "text"),
        *("summary_text", "reasoning_summary_part", "summary_index"),
    ),
    TEXT: _Spelling("msg", "output_text", "text", "output_text"),
    REFUSAL: _Spelling("msg", "refusal", "refusal", "refusal"),
    "function": _Spelling("fc", "function_call_arguments", "arguments"),
    "custom": _Spelling("ctc", "custom_tool_call_input", "input"),
    "tool_search": _Spelling("tsc", "", ""),
}
_Content = str | list[Any]


class _Text(Struct):
    text: str


class _Part(Struct):
    """A refusal, an image or a file."""

    refusal: str = ""
    image_url: str | None = None
    detail: str | None = None
    filename: str | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content


class _Call(Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""  # of a function
    input: str = ""  # of a custom tool


class _CallOutput(Struct):
    output: _Content
    call_id: str | None = None


class _ToolItem(Struct):
    """A search for tools, its result, or tools that the client adds in mid-conversation."""

    call_id: str | None = None
    arguments: Any = None
    tools: list[Any] | None = None


class _Reasoning(Struct):
    content: list[_Text] | None = None
    summary: list[_Text] | None = None


class _Grammar(Struct):
    syntax: str = ""
    definition: str = ""


class _Tool(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _Grammar | None = None  # of a custom tool
    tools: list[Any] | None = None  # of a namespace


class _Origin(NamedTuple):
    """The client's tool behind one of the model's functions."""

    type: str
    name: str
    namespace: str | None = None


class _NamedTool(Struct):
    type: str
    name: str | None = None
    namespace: str | None = None


class _ToolChoice(_NamedTool):
    mode: Literal["auto", "none", "required"] = "auto"  # of `allowed_tools`
    tools: list[_NamedTool] | None = None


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
    summary: str | None = None


class _Request(Struct):
    input: str | Annotated[list[Any], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(gt=0)] | None = None
    tools: list[Any] | None = None
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: _TextConfig | None = None
    reasoning: _ReasoningConfig | None = None
    include: list[str] | None = None
    truncation: str | None = None
    metadata: Json | None = None
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    stream: bool | None = None


_KNOWN = frozenset((*_Request.__struct_fields__, *_IGNORED))


def to_chat(fields: Json) -> Steps[ChatRequest]:
    chat = ChatRequest(fields, _KNOWN, _STATEFUL)
    request: _Request = checked(fields, _Request)
    chat.options["origins"] = {}
    tools = yield from _add_tools(chat, request.tools, "tools")
    chat.add_system([text_part(request.instructions or "")])
    items = request.input
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    for index, item in enumerate(items):
        yield from _add_item(chat, item, f"input[{index}]")
        yield
    yield from chat.finish(continues=items[-1].get("status") in ("in_progress", "incomplete"))
    _choose_tool(chat, request.tool_choice or "auto", request.parallel_tool_calls)
    chat.fields |= present(
        max_tokens=request.max_output_tokens,
        user=request.user,
        reasoning_effort=request.reasoning and request.reasoning.effort,
        response_format=_response_format(request.text.format if request.text else None),
    )
    if request.truncation not in (None, "disabled"):
        chat.left_out.add("field", "truncation")
    # There is nothing to encrypt: reasoning comes, and goes back, as plain text.
    if set(request.include or ()) - {"reasoning.encrypted_content"}:
        chat.left_out.add("field", "include")
    chat.options["settings"] = _settings(request, fields) | {"tools": tools}
    return chat


def _add_item(chat: ChatRequest, item: Any, path: str) -> Steps[None]:
    kind = type_of(item, path) or ("message" if item.keys() - {"id", "type"} else "item_reference")
    if kind in ("item_reference", "compaction", "compaction_trigger"):
        raise needs_state(path, _WHOLE_CONVERSATION)
    if kind == "message":
        message: _Message = checked(item, _Message, path)
        add = {"user": chat.add_user, "assistant": chat.add_answer}.get(message.role)
        (add or chat.add_system)((yield from _parts(chat, message.content, f"{path}.content")))
    elif kind == "reasoning":
        thought: _Reasoning = checked(item, _Reasoning, path)
        chat.add_reasoning("".join(part.text for part in thought.content or thought.summary or ()))
    elif kind in ("function_call", "custom_tool_call"):
        call: _Call = checked(item, _Call, path)
        is_custom = kind == "custom_tool_call"
        arguments = encode({"input": call.input}).decode() if is_custom else call.arguments
        chat.add_call(call.call_id, _flat_name(call.namespace, call.name), arguments)
    elif kind in ("function_call_output", "custom_tool_call_output"):
        result: _CallOutput = checked(item, _CallOutput, path)
        parts = yield from _parts(chat, result.output, f"{path}.output")
        if result.call_id:
            chat.add_result(result.call_id, parts)
        else:
            chat.add_user(parts)
    elif kind in ("tool_search_call", "tool_search_output", "additional_tools"):
        search: _ToolItem = checked(item, _ToolItem, path)
        found = yield from _add_tools(chat, search.tools, f"{path}.tools")
        if search.call_id and kind == "tool_search_call":
            chat.add_call(search.call_id, "tool_search", encode(search.arguments).decode())
        elif search.call_id:
            names = ", ".join(tool.get("name") or tool["type"] for tool in found) or "none"
            chat.add_result(search.call_id, [text_part(f"Added to your tools: {names}")])
    elif kind.endswith("_call"):
        chat.add_answer([chat.left_out.note(kind)])
    elif isinstance(content := item.get("content"), str | list):  # such as another agent's message
        chat.add_user((yield from _parts(chat, content, f"{path}.content")))
    else:
        chat.add_user([chat.left_out.note(kind)])


def _parts(chat: ChatRequest, content: _Content, path: str) -> Steps[list[Json]]:
    if isinstance(content, str):
        return [text_part(content)]
    parts = []
    for index, fields in enumerate(content):
        parts.append(_chat_part(chat, fields, f"{path}[{index}]"))
        yield
    return parts


def _chat_part(chat: ChatRequest, fields: Any, path: str) -> Json:
    kind = type_of(fields, path)
    if kind in ("input_text", "output_text", "text"):
        return text_part(checked(fields, _Text, path).text)
    if kind not in ("refusal", "input_image", "input_file"):
        return chat.left_out.note(kind or "part with no type")
    part: _Part = checked(fields, _Part, path)
    if kind == "refusal":
        return text_part(part.refusal)
    if not part.image_url:
        return chat.left_out.note(kind, part.filename)
    detail = part.detail if part.detail in ("low", "high") else None
    return {"type": "image_url", "image_url": present(url=part.image_url, detail=detail)}


def _add_tools(
    chat: ChatRequest, tools: list[Any] | None, path: str, namespace: _Tool | None = None
) -> Steps[list[Json]]:
    """Returns those that reach the model, as a response lists them."""
    added = []
    for index, fields in enumerate(tools or ()):
        yield
        at = f"{path}[{index}]"
        kind = type_of(fields, at)
        if kind == "tool_search" and fields.get("execution") == "client":
            tool: _Tool = checked(fields | {"name": kind}, _Tool, at)
        elif kind in ("function", "custom", "namespace"):
            tool = checked(fields, _Tool, at)
        else:
            chat.left_out.add("tool", kind)
            continue
        if kind == "function":
            fields = dict.fromkeys(("description", "parameters", "strict")) | fields
        added.append(fields)
        if kind == "namespace":
            yield from _add_tools(chat, tool.tools, f"{at}.tools", tool)
            continue
        # A namespace's description can be long, so only the first of its tools carries it.
        lines = [namespace.description if namespace and len(added) == 1 else "", tool.description]
        if (grammar := tool.format) and grammar.definition:
            lines += [f"The input follows this {grammar.syntax} grammar:", grammar.definition]
        origin = _Origin(kind, tool.name, namespace.name if namespace else None)
        name = _flat_name(origin.namespace, tool.name)
        chat.options["origins"][name] = origin
        chat.add_tool(
            name,
            description="\n".join(filter(None, lines)) or None,
            parameters=_CUSTOM_PARAMETERS if kind == "custom" else tool.parameters,
            strict=tool.strict,
        )
    return added


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _choose_tool(chat: ChatRequest, choice: str | _ToolChoice, parallel: bool | None) -> None:
    if isinstance(choice, str):
        chat.choose_tool(choice, None, parallel)
    elif choice.type == "allowed_tools":
        allowed = {_flat_name(t.namespace, t.name or t.type) for t in choice.tools or ()}
        chat.removed_tools = {
            name
            for name, origin in chat.options["origins"].items()
            if name not in allowed and origin.namespace not in allowed
        }
        chat.choose_tool(choice.mode, None, parallel)
    elif choice.type in ("function", "custom") and choice.name:
        chat.choose_tool("required", _flat_name(choice.namespace, choice.name), parallel)
    else:
        raise missing_tool()


def _settings(request: _Request, fields: Json) -> Json:
    """What a response repeats of its request. The specification requires every one of these."""
    form: Json = {"type": "text"}
    if request.text and (sent := request.text.format):
        details = structs.asdict(sent) | {"strict": bool(sent.strict)}
        form = details if sent.type == "json_schema" else {"type": sent.type}
    choice: Any = fields.get("tool_choice") or "auto"
    if isinstance(request.tool_choice, _ToolChoice) and request.tool_choice.tools is not None:
        choice = choice | {"mode": request.tool_choice.mode}
    return {
        **_SAMPLING,
        **present(**{name: fields.get(name) for name in _SAMPLING}),
        "instructions": request.instructions,
        "max_output_tokens": request.max_output_tokens,
        "metadata": request.metadata or {},
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        "prompt_cache_key": request.prompt_cache_key,
        "reasoning": request.reasoning and structs.asdict(request.reasoning),
        "safety_identifier": request.safety_identifier,
        "text": {"format": form},
        "tool_choice": choice,
        "user": request.user,
        "background": False,
        "max_tool_calls": None,
        "previous_response_id": None,
        "service_tier": "default",
        "store": False,
        "top_logprobs": 0,
        "truncation": "disabled",
    }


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
    def __init__(self, model: str, estimate: int, options: Json) -> None:
        super().__init__(model, estimate)
        self._head = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **options["settings"],
        }
        self._origins: dict[str, _Origin] = options["origins"]
        self._sequence = -1
        self._delta = b""  # the open block's event, with places for its text and its number

    def document(self) -> Json:
        usage, why = self.usage, _INCOMPLETE.get(self.finish_reason or "")
        return self._head | {
            "status": "incomplete" if why else "completed",
            "completed_at": None if why else int(time.time()),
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
        kind, place = self._kind(block), self._place(block)
        spelling = _SPELLINGS[kind]
        head: Json = {"type": f"response.{spelling.events}.delta", **place, **_logprobs(kind)}
        delta = event(head | {"delta": "%s", "sequence_number": "%d"})
        self._delta = delta.replace(b'"%s"', b"%s").replace(b'"%d"', b"%d")
        if kind in ("custom", "tool_search"):  # Their input is known once its JSON is whole.
            self._delta = b""
        events = self._event("output_item.added", output_index=index, item=item)
        if spelling.part:
            events += self._event(f"{spelling.part_events}.added", **place, part=_part(kind, ""))
        return events

    def delta_event(self, text: str) -> bytes:
        if not self._delta:
            return b""
        self._sequence += 1
        return self._delta % (encode(text), self._sequence)

    def close_events(self, block: Block) -> bytes:
        item, place = self._item(block, self._status(block)), self._place(block)
        kind, events = self._kind(block), b""
        spelling = _SPELLINGS[kind]
        done = f"{spelling.events}.done"
        if spelling.part:
            text = {spelling.field: block.text}
            events = self._event(done, **place, **_logprobs(kind), **text)
            part = _part(kind, block.text)
            events += self._event(f"{spelling.part_events}.done", **place, part=part)
        elif kind == "function":
            events = self._event(done, **place, name=item["name"], arguments=item["arguments"])
        elif kind == "custom":
            events = self._event(f"{spelling.events}.delta", **place, delta=item["input"])
            events += self._event(done, **place, input=item["input"])
        return events + self._event(
            "output_item.done", output_index=place["output_index"], item=item
        )

    def end_events(self) -> bytes:
        response = self.document()
        return self._event(response["status"], response=response) + _DONE

    def is_event(self, failure: Failure) -> bool:
        """Codex compacts its conversation only after such an event, and is otherwise stuck."""
        return _error_code(failure) == "context_length_exceeded"

    def error_events(self, failure: Failure) -> bytes:
        error = {"code": _error_code(failure), "message": failure.message}
        # The SDK raises only for an event with `error`; other clients wait for `response.failed`.
        details = openai_error(failure) | error
        first = self._event("", **error, param=None, type="error", error=details)
        response = self._head | {"status": "failed", "error": error, "output": []}
        return first + self._event("failed", response=response) + _DONE

    def _event(self, kind: str, /, **fields: Any) -> bytes:
        self._sequence += 1
        return event({"type": f"response.{kind}", **fields, "sequence_number": self._sequence})

    def _origin(self, block: Block) -> _Origin:
        return self._origins.get(block.name) or _Origin("function", block.name)

    def _kind(self, block: Block) -> str:
        return self._origin(block).type if block.kind == TOOL_CALL else block.kind

    def _place(self, block: Block) -> Json:
        place = {"item_id": block.id, "output_index": len(self.blocks) - 1}
        return place if block.kind == TOOL_CALL else place | {_SPELLINGS[block.kind].part_index: 0}

    def _status(self, block: Block) -> str:
        is_cut = self.finish_reason in _INCOMPLETE and block is self.blocks[-1]
        return "incomplete" if is_cut else "completed"

    def _item(self, block: Block, status: str) -> Json:
        block.id = block.id or new_id(_SPELLINGS[self._kind(block)].id)
        item, is_new = {"id": block.id, "status": status}, status == "in_progress"
        if block.kind == TOOL_CALL:
            arguments = "" if is_new else block.text or "{}"
            return item | {"call_id": block.call_id} | _call(self._origin(block), arguments)
        parts = [] if is_new else [_part(block.kind, block.text)]
        if block.kind == REASONING:
            content = [] if is_new else [{"type": "reasoning_text", "text": block.text}]
            return {"type": "reasoning", **item, "summary": parts, "content": content}
        return {"type": "message", **item, "role": "assistant", "content": parts}


def _error_code(failure: Failure) -> str:
    if failure.http_status == 429:
        return "rate_limit_exceeded"
    is_full = failure.http_status == 400 and _CONTEXT_IS_FULL.search(failure.message)
    return "context_length_exceeded" if is_full else "server_error"


def _call(origin: _Origin, arguments: str) -> Json:
    if origin.type == "tool_search":
        parsed = json_object(arguments) or {}
        return {"type": "tool_search_call", "execution": "client", "arguments": parsed}
    names = present(name=origin.name, namespace=origin.namespace)
    if origin.type == "function":
        return {"type": "function_call", **names, "arguments": arguments}
    # A model that has not kept to the parameters may still have written what the tool takes.
    text = (json_object(arguments) or {}).get("input")
    text = text if isinstance(text, str) else arguments
    return {"type": "custom_tool_call", **names, "input": text}


def _part(kind: str, text: str) -> Json:
    spelling = _SPELLINGS[kind]
    extra: Json = {"annotations": []} if kind == TEXT else {}
    return {"type": spelling.part, spelling.field: text, **extra, **_logprobs(kind)}


def _logprobs(kind: str) -> Json:
    return {"logprobs": []} if kind == TEXT else {}
