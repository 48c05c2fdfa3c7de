"""What the translated APIs share: building a chat completion request, and reading its answer.

Clients add fields, tools and kinds of content with every release. What chat completions lack is
left out and counted. A request is refused only if its answer would be wrong without that part.

An answer is read as a sequence of blocks: reasoning, text, a refusal, or a tool call. Each API
writes those blocks in its own form. There is no I/O here.
"""

import json
import re
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Final, NamedTuple

import msgspec
import orjson

from gateway.base.errors import Failure
from gateway.llm.body import BYTES_PER_TOKEN, Steps, encode
from gateway.llm.errors import Refusal, bad_answer, bad_request, model_failure, safe_text
from gateway.wire.model_stream import EventReader, data_of, token_counts

Json = dict[str, Any]

# These mean the same in chat completions, or are vLLM's additions to it.
_PASSED_ON = (
    *("model", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "min_tokens", "ignore_eos"),
    *("cache_salt", "chat_template_kwargs", "thinking_token_budget", "structured_outputs"),
    *("vllm_xargs", "watermarking"),
)
_LONGEST_NAME, _MOST_NAMES = 64, 16
_PROBLEM = re.compile(r"(.*?)(?: - at `\$(.*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(\w+)`")

REASONING: Final = "reasoning"
TEXT: Final = "text"
REFUSAL: Final = "refusal"
TOOL_CALL: Final = "tool call"

KEEP_ALIVE: Final = b": keep-alive\n\n"  # a comment, in server-sent events

# What reading JSON of an unexpected shape raises.
_WRONG_SHAPE = (ValueError, TypeError, LookupError, AttributeError)


# The request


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
        path = path.lstrip(".")
        raise bad_request(f"Invalid {path}: {problem}.", path) from None


class _Typed(msgspec.Struct):
    type: str | None = None


def type_of(value: Any, path: str) -> str:
    """The `type` of an item, a block or a tool. It is empty if the object has none."""
    return checked(value, _Typed, path).type or ""


def needs_state(path: str, remedy: str) -> Refusal:
    return bad_request(f"{path} needs stored state, and the gateway keeps none. {remedy}", path)


@dataclass(slots=True)
class LeftOut:
    counts: dict[str, int] = field(default_factory=dict)  # by kind: field, tool or content
    names: list[str] = field(default_factory=list)  # the first few, for the access log

    def add(self, kind: str, name: str) -> None:
        self.counts[kind] = self.counts.get(kind, 0) + 1
        name = safe_text(name[:_LONGEST_NAME])
        if len(self.names) < _MOST_NAMES and name not in self.names:
            self.names.append(name)

    def note(self, name: str, title: str | None = None) -> Json:
        """Counts a piece of content, and returns the text that takes its place."""
        self.add("content", name)
        what = name[:_LONGEST_NAME] + (f' "{title}"' if title else "")
        return text_part(f"[Left out, because this model cannot read it: {what}]")


class ChatRequest:
    """Builds a chat completion request that strict chat templates, such as Qwen's, accept.

    It has at most one system message, at the start. Tool results follow their calls directly, and
    all else between two turns of the assistant is one turn of the user.
    """

    def __init__(self, sent: Json, known: Collection[str], stateful: Mapping[str, str]) -> None:
        """Takes the fields that need no translation. `stateful` has each field's remedy."""
        self.fields: Json = {}
        self.options: Json = {}  # for the translator of the answer
        self.left_out = LeftOut()
        self.tools: dict[str, Json] = {}
        self.removed_tools: set[str] = set()  # The conversation may bring them back.
        self._messages: list[Json] = []
        self._system: list[Json] = []
        self._user: list[Json] = []  # the parts of the turn that is not in `_messages` yet
        for name, value in sent.items():
            if value is None or name in known:
                continue
            if name in _PASSED_ON:
                self.fields[name] = value
            elif value and name in stateful:
                raise needs_state(name, stateful[name])
            elif value:
                self.left_out.add("field", name)
        if checked(sent.get("stream"), bool | None, "stream"):
            self.fields.update(stream=True, stream_options={"include_usage": True})

    def add_system(self, parts: list[Json]) -> None:
        """A later one stays in its place, because moving it up would change the cached prefix."""
        text, images = text_and_images(parts)
        if text and (self._messages or self._user):
            self._user.append(text_part(later_system_text(text)))
        elif text:
            self._system.append(text_part(text))
        self._user += images

    def add_user(self, parts: list[Json]) -> None:
        self._user += parts or [text_part("")]

    def add_result(self, call_id: str, parts: list[Json], prefix: str = "") -> None:
        """Its images go to the user's next turn, because chat completions take them only there."""
        text, images = text_and_images(parts)
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": prefix + text})
        self._user += images

    def add_answer(self, parts: list[Json]) -> None:
        self._assistant()["content"] += [
            part if part["type"] == "text" else self.left_out.note("image") for part in parts
        ]

    def add_reasoning(self, text: str) -> None:
        if text:
            self._assistant().setdefault("reasoning_content", []).append(text_part(text))

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        # Servers refuse a history with broken arguments, which would end the session for good.
        if json_object(arguments) is None:
            arguments = encode({"arguments": arguments} if arguments else {}).decode()
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._assistant().setdefault("tool_calls", []).append(call)

    def add_tool(self, name: str, **optional: Any) -> None:
        self.tools[name] = function_tool(name, **optional)
        self.removed_tools.discard(name)

    def choose_tool(self, mode: str, name: str | None, parallel: bool | None) -> None:
        """Call this after the last tool is added. A `name` is that of the one tool to call."""
        tools = {key: tool for key, tool in self.tools.items() if key not in self.removed_tools}
        if (mode == "required" and not tools) or (name and name not in tools):
            raise missing_tool()
        if tools:
            self.fields |= present(
                tools=list(tools.values()),
                tool_choice=function_tool(name) if name else mode,
                parallel_tool_calls=parallel,
            )

    def finish(self, continues: bool) -> Steps[None]:
        """If it `continues`, a last message of the assistant is the start of the answer."""
        self._end_user_turn()
        messages = self._messages
        if not any(message["role"] == "user" for message in messages):
            messages.insert(0, {"role": "user", "content": []})
        if self._system:
            messages.insert(0, {"role": "system", "content": self._system})
        for message in messages:
            for name in ("content", "reasoning_content"):
                if isinstance(parts := message.get(name), list):
                    text, images = text_and_images(parts)
                    message[name] = parts if images else text  # Every model takes a string.
            yield
        last = messages[-1]
        if continues and last["role"] == "assistant" and "tool_calls" not in last:
            self.fields.update(continue_final_message=True, add_generation_prompt=False)
        self.fields["messages"] = messages

    def _assistant(self) -> Json:
        self._end_user_turn()
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": []})
        return self._messages[-1]

    def _end_user_turn(self) -> None:
        if self._user:
            self._messages.append({"role": "user", "content": self._user})
            self._user = []


def missing_tool() -> Refusal:
    message = (
        "tool_choice demands a tool that the model does not have. Only tools that the client "
        'defines and runs reach it. Name one of those, or set tool_choice to "auto".'
    )
    return bad_request(message, "tool_choice")


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def later_system_text(text: str) -> str:
    return f"<system>\n{text}\n</system>"


def text_and_images(parts: list[Json]) -> tuple[str, list[Json]]:
    text = "\n".join(part["text"] for part in parts if part["type"] == "text")
    return text, [part for part in parts if part["type"] != "text"]


def json_object(text: str) -> Json | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def function_tool(name: str, **optional: Any) -> Json:
    """A tool's definition or, with only a name, the choice of that tool."""
    return {"type": "function", "function": {"name": name, **present(**optional)}}


def present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


# The answer


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def event(fields: Json) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (fields["type"].encode(), encode(fields))


class Usage(NamedTuple):
    input: int  # with the cached ones
    output: int
    cached: int = 0
    reasoning: int = 0


@dataclass(slots=True)
class Block:
    kind: str
    pieces: list[str] = field(default_factory=list)
    call_id: str = ""
    name: str = ""  # of the tool
    id: str = ""  # for the API to fill in

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Translator:
    """Reads one chat completion, whole or streamed. A subclass writes it in its own API."""

    ping: ClassVar[bytes] = KEEP_ALIVE

    def __init__(self, model: str, estimate: int) -> None:
        """`estimate` stands for the prompt's tokens if the model reports no usage."""
        self.model = model
        self.blocks: list[Block] = []
        self.finish_reason: str | None = None
        self.stop_sequence: str | None = None
        self.shows_reasoning = True
        self._hidden = Block(REASONING)  # reasoning that the client did not ask for
        self._text_size = 0
        self._estimate = estimate
        self._reported: dict[str, int] = {}  # the model's own token counts
        self._open: Block | None = None
        self._waiting: list[Block] = []  # blocks that began while a tool call was still open
        self._calls: dict[Any, Block] = {}
        self._streams = self._has_started = self._is_done = False
        self._reader = EventReader()
        self._out: list[bytes] = []

    # What a subclass writes

    def document(self) -> Json:
        raise NotImplementedError

    def start_events(self) -> bytes:
        raise NotImplementedError

    def open_events(self, block: Block) -> bytes:
        raise NotImplementedError

    def delta_event(self, text: str) -> bytes:
        """For the block that was opened last."""
        raise NotImplementedError

    def close_events(self, block: Block) -> bytes:
        raise NotImplementedError

    def end_events(self) -> bytes:
        raise NotImplementedError

    def error_events(self, failure: Failure) -> bytes:
        raise NotImplementedError

    def is_event(self, failure: Failure) -> bool:
        """Whether clients expect this refusal inside their stream, and not as its status."""
        return False

    # What the gateway calls

    @property
    def usage(self) -> Usage:
        if self._reported:
            return Usage(*(self._reported.get(f"{kind}_tokens", 0) for kind in Usage._fields))
        return Usage(self._estimate, -(-self._text_size // BYTES_PER_TOKEN))

    @property
    def size(self) -> int:
        """About how many bytes it keeps."""
        return self._text_size + len(self._reader.partial)

    def whole(self, data: bytes) -> bytes:
        """Raises `Refusal` for an answer that is not a chat completion."""
        try:
            answer = json.loads(data)
            choice = answer["choices"][0]
            self._read_choice(choice, choice["message"])
            self._reported |= token_counts(answer.get("usage"))
        except _WRONG_SHAPE:
            raise bad_answer("is not a chat completion") from None
        self._finish()
        return encode(self.document())

    def feed(self, data: bytes, end_stream: bool) -> bytes:
        """The events for this piece of the model's stream. After a `Refusal`, call `fail`."""
        self._streams = True
        self._start()
        try:
            for each in self._reader.feed(data, end_stream):
                self._read_event(data_of(each))
        except _WRONG_SHAPE:
            raise bad_answer("is not a stream of chat completion chunks") from None
        if end_stream:
            if not (self._is_done or self.finish_reason):
                raise bad_answer("ended early")
            self._finish()
            self._out.append(self.end_events())
        return self._take()

    def fail(self, failure: Failure) -> bytes:
        """The last events of a stream that has failed."""
        self._start()
        return self._take() + self.error_events(failure)

    def _start(self) -> None:
        if not self._has_started:
            self._has_started = True
            self._out.append(self.start_events())

    def _take(self) -> bytes:
        data = b"".join(self._out)
        self._out.clear()
        return data

    def _read_event(self, data: bytes) -> None:
        if data in (b"[DONE]", b""):
            self._is_done |= bool(data)
            return
        try:
            chunk = orjson.loads(data)
        except orjson.JSONDecodeError:  # such as a log probability of -Infinity
            chunk = json.loads(data)
        if chunk.get("error"):
            raise Refusal(model_failure(0, data))
        if choices := chunk.get("choices"):
            # A model that ignores `stream` sends its whole message as one chunk.
            self._read_choice(
                choices[0], choices[0].get("delta") or choices[0].get("message") or {}
            )
        if usage := chunk.get("usage"):
            self._reported |= token_counts(usage)

    def _read_choice(self, choice: Json, message: Json) -> None:
        if text := message.get("reasoning") or message.get("reasoning_content"):
            if self.shows_reasoning:
                self._add_text(REASONING, text)
            else:
                self._append(self._hidden, text)
        if text := message.get("content"):
            self._add_text(TEXT, text)
        if text := message.get("refusal"):
            self._add_text(REFUSAL, text)
        for position, call in enumerate(message.get("tool_calls") or ()):
            self._add_call(call.get("index", position) if self._streams else position, call)
        if reason := choice.get("finish_reason"):
            self.finish_reason = reason
            # vLLM names the stop sequence here, or gives a token's id.
            if isinstance(matched := choice.get("stop_reason"), str):
                self.stop_sequence = matched

    def _add_text(self, kind: str, text: str) -> None:
        block = self._open
        if block is None or block.kind != kind:
            if self._waiting and self._waiting[-1].kind == kind:
                block = self._waiting[-1]
            else:
                self._begin(block := Block(kind))
        self._append(block, text)

    def _add_call(self, index: Any, call: Json) -> None:
        function, call_id = call.get("function") or {}, call.get("id")
        block, name = self._calls.get(index), function.get("name")
        # Some servers give every call the same index.
        if block is None or (name and block.name and call_id and call_id != block.call_id):
            block = self._calls[index] = Block(TOOL_CALL, [], call_id or new_id("call"), name or "")
            self._begin(block)
        block.name = block.name or name or ""
        if arguments := function.get("arguments"):
            self._append(block, arguments)

    def _begin(self, block: Block) -> None:
        """A model may interleave parallel calls, but the APIs allow one open block at a time."""
        is_unnamed = block.kind == TOOL_CALL and not block.name
        if self._waiting or is_unnamed or (self._open and _is_unfinished_call(self._open)):
            self._waiting.append(block)
        else:
            self._switch(block)

    def _append(self, block: Block, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(text)
        block.pieces.append(text)
        self._text_size += len(text)
        if self._streams and block is self._open:
            self._out.append(self.delta_event(text))

    def _switch(self, block: Block | None) -> None:
        if self._streams and self._open is not None:
            self._out.append(self.close_events(self._open))
        self._open = block
        if block is not None:
            self.blocks.append(block)
            if self._streams:
                self._out.append(self.open_events(block))
                self._out += map(self.delta_event, block.pieces)

    def _finish(self) -> None:
        for block in self._waiting:
            self._switch(block)
        # The client pays for reasoning, so it gets that when the model has said nothing else.
        if self._hidden.pieces and not any(b.name or b.text.strip() for b in self.blocks):
            self._switch(self._hidden)
        self._switch(None)


def _is_unfinished_call(block: Block) -> bool:
    if block.kind != TOOL_CALL:
        return False
    try:
        orjson.loads(block.text)
    except orjson.JSONDecodeError:
        return True
    return False
