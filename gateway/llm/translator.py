"""Reads a chat completion as a row of blocks: reasoning, text, a refusal, or a tool call.

Each translated API spells those blocks in its own way. There is no I/O here.
"""

import json
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Final, NamedTuple

import orjson

from gateway.base.errors import Failure
from gateway.llm.body import encode
from gateway.llm.errors import Refusal, bad_answer, model_failure
from gateway.llm.prompts import CHARACTERS_PER_TOKEN
from gateway.llm.translation import Json

REASONING: Final = "reasoning"
TEXT: Final = "text"
REFUSAL: Final = "refusal"
TOOL_CALL: Final = "tool call"

# What reading JSON of an unexpected shape raises.
_WRONG_SHAPE = (ValueError, TypeError, LookupError, AttributeError)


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
    """Reads one chat completion, whole or streamed. A subclass spells it in its own API."""

    ping: ClassVar[bytes]

    def __init__(self, model: str, estimate: int) -> None:
        """`estimate` stands for the prompt's tokens if the model reports no usage."""
        self.model = model
        self.blocks: list[Block] = []
        self.finish_reason: str | None = None
        self.stop_sequence: str | None = None
        self.shows_reasoning = True
        self.size = 0  # of the text that it keeps
        self._estimate = estimate
        self._usage: Usage | None = None
        self._open: Block | None = None
        self._waiting: list[Block] = []  # for the end of a tool call that is still open
        self._calls: dict[Any, Block] = {}
        self._streams = self._has_started = self._is_done = False
        self._partial = b""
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

    # What the gateway calls

    @property
    def usage(self) -> Usage:
        return self._usage or Usage(self._estimate, -(-self.size // CHARACTERS_PER_TOKEN))

    def whole(self, data: bytes) -> bytes:
        """Raises `Refusal` for an answer that is not a chat completion."""
        try:
            answer = json.loads(data)
            choice = answer["choices"][0]
            self._read_choice(choice, choice["message"])
            self._read_usage(answer.get("usage"))
        except _WRONG_SHAPE:
            raise bad_answer("is not a chat completion") from None
        self._finish()
        return encode(self.document())

    def feed(self, data: bytes, end_stream: bool) -> bytes:
        """The events for this piece of the model's stream. After a `Refusal`, call `fail`."""
        self._streams = True
        self._start()
        *lines, partial = (self._partial + data).split(b"\n")
        self.size += len(partial) - len(self._partial)
        self._partial = partial
        try:
            for line in lines:
                if line.startswith(b"data:"):
                    self._read_event(line[5:])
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
        if len(data) < 10 and data.strip() in (b"[DONE]", b""):
            self._is_done = self._is_done or bool(data.strip())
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
        self._read_usage(chunk.get("usage"))

    def _read_choice(self, choice: Json, message: Json) -> None:
        text = message.get("reasoning") or message.get("reasoning_content")
        if text and self.shows_reasoning:
            self._add_text(REASONING, text)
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

    def _read_usage(self, usage: Mapping[str, Any] | None) -> None:
        if usage:
            counts = (
                usage.get("prompt_tokens"),
                usage.get("completion_tokens"),
                (usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
                (usage.get("completion_tokens_details") or {}).get("reasoning_tokens"),
            )
            self._usage = Usage(*(int(count or 0) for count in counts))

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
        """Pieces of parallel calls may alternate, but one block must end before the next begins."""
        is_unnamed = block.kind == TOOL_CALL and not block.name
        if self._waiting or is_unnamed or (self._open and _is_unfinished_call(self._open)):
            self._waiting.append(block)
        else:
            self._switch(block)

    def _append(self, block: Block, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(text)
        block.pieces.append(text)
        self.size += len(text)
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
        for block in (*self._waiting, None):
            self._switch(block)


def _is_unfinished_call(block: Block) -> bool:
    if block.kind != TOOL_CALL:
        return False
    try:
        orjson.loads(block.text)
    except orjson.JSONDecodeError:
        return True
    return False
