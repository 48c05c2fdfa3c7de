"""The Responses and Messages APIs, to and from chat completions, with no I/O."""

import json

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from gateway.llm.apis import messages, responses
from gateway.llm.errors import Refusal
from tests.support.rich_requests import RICH_CHAT, RICH_MESSAGES, RICH_RESPONSES
from tests.unit.llm.steps import finish

HELLO = [{"role": "user", "content": "Hello"}]
SEARCH = {"type": "web_search", "name": "s"}


def to_chat(api, fields):
    return finish(api.to_chat(fields)).fields


def test_both_apis_translate_every_feature_alike():
    assert to_chat(responses, RICH_RESPONSES) == RICH_CHAT
    assert to_chat(messages, RICH_MESSAGES) == RICH_CHAT | {"thinking_token_budget": 1024}


def user(block):
    return [{"role": "user", "content": [block]}]


@pytest.mark.parametrize(
    ("api", "fields", "named"),
    [
        (responses, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (responses, {"conversation": "conv_1"}, "conversation"),
        (responses, {"prompt": {"id": "p"}}, "prompt"),
        (responses, {"input": [{"id": "msg_1"}]}, "input[0]"),
        (responses, {"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0]"),
        (responses, {"input": None}, "input"),
        (responses, {"input": user({"type": "input_text"})}, "input[0].content[0].text"),
        (responses, {"tools": [{"type": "function"}]}, "tools[0].name"),
        (responses, {"tools": [SEARCH], "tool_choice": SEARCH}, "tool_choice"),
        (responses, {"tools": [SEARCH], "tool_choice": "required"}, "tool_choice"),
        (responses, {"text": {"format": {"type": "grammar"}}}, "text.format.type"),
        (messages, {"thread": {"type": "continue", "previous_message_id": "m"}}, "thread"),
        (messages, {"messages": []}, "messages"),
        (messages, {"messages": user(7)}, "messages[0].content[0]"),
        (messages, {"messages": user({"type": "image"})}, "messages[0].content[0].source"),
        (messages, {"max_tokens": "many"}, "max_tokens"),
        (messages, {"stream": "yes"}, "stream"),
        (messages, {"tools": [SEARCH], "tool_choice": {"type": "any"}}, "tool_choice"),
        (messages, {"tool_choice": {"type": "tool", "name": "s"}}, "tool_choice"),
    ],
)
def test_what_cannot_be_translated_is_named(api, fields, named):
    with pytest.raises(Refusal) as caught:
        to_chat(api, {"input" if api is responses else "messages": HELLO, **fields})
    failure = caught.value.failure
    assert (failure.http_status, failure.param) == (400, named) and named in failure.message


WORDS = st.sampled_from(
    [
        "input",
        "messages",
        "role",
        "user",
        "assistant",
        "system",
        "content",
        "type",
        "text",
        "input_text",
        "tools",
        "name",
        "tool_use",
        "tool_result",
        "tool_choice",
        "reasoning",
        "thinking",
        "function_call",
        "id",
        "format",
        "message",
        *("namespace", "custom", "function", "document", "source", "tool_addition", "tool"),
        *("additional_tools", "tool_search_output", "call_id", "allowed_tools", "status"),
    ]
)
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 1) | WORDS | st.just("\ud83d"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@given(st.sampled_from([responses, messages]), st.dictionaries(WORDS, ANY_JSON, max_size=2))
def test_any_request_is_translated_or_refused(api, fields):
    try:
        assert to_chat(api, {"input" if api is responses else "messages": HELLO, **fields})[
            "messages"
        ]
    except Refusal as refusal:
        assert refusal.failure.http_status == 400


def translator(api):
    if api is responses:
        options = finish(responses.to_chat({"input": "Hello"})).options
        return responses.ResponsesTranslator("m", 5, options)
    return messages.MessagesTranslator("m", 5, {"shows_reasoning": True})


def stream_of(*deltas, **last):
    choices = [*({"delta": delta} for delta in deltas), {"finish_reason": "stop", **last}]
    events = (f"data: {json.dumps({'choices': [choice]})}\r\n\r\n" for choice in choices)
    return "".join(events).encode() + b"data: [DONE]\n\n"


EVENT_TYPES = {
    responses: TypeAdapter(ResponseStreamEvent),
    messages: TypeAdapter(RawMessageStreamEvent),
}


def translated(api, data, size=10**6):
    """The events, each checked against the SDK's type."""
    one = translator(api)
    pieces = [one.feed(data[at : at + size], False) for at in range(0, len(data), size)]
    lines = (b"".join(pieces) + one.feed(b"", True)).split(b"\n")
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    assert [line[7:].decode() for line in lines if line.startswith(b"event: ")] == [
        event["type"] for event in events
    ]
    for event in events:
        EVENT_TYPES[api].validate_python(event)
    return events


def call(index, arguments, name=None):
    first = {"id": f"c{index}"} if name else {}
    return {
        "tool_calls": [
            {"index": index, **first, "function": {"name": name, "arguments": arguments}}
        ]
    }


INTERLEAVED = stream_of(
    {"reasoning_content": "Hm"},
    {"content": '100% "é"\n'},
    call(0, '{"a"', "f"),
    call(1, '{"b"', "g"),
    call(0, ":1}"),
    call(1, ":2}"),
)


@given(st.integers(1, 300))
def test_alternating_calls_become_whole_blocks_however_the_stream_is_cut(size):
    events = translated(messages, INTERLEAVED, size)
    texts, open_index = {}, None
    for event in events[1:-2]:
        if event["type"] == "content_block_start":
            assert open_index is None
            open_index, texts[event["index"]] = event["index"], ""
        elif event["type"] == "content_block_stop":
            open_index = None
        else:
            assert event["index"] == open_index
            texts[open_index] += next(v for k, v in event["delta"].items() if k != "type")
    assert list(texts.values()) == ["Hm" + "unsigned", '100% "é"\n', '{"a":1}', '{"b":2}']

    output = translated(responses, INTERLEAVED, size)[-1]["response"]["output"]
    assert [item.get("arguments") for item in output] == [None, None, '{"a":1}', '{"b":2}']


def test_each_api_has_its_own_sequence():
    data = stream_of({"role": "assistant"}, {"content": "a"})
    assert [event["type"] for event in translated(messages, data)] == [
        "message_start",
        *("content_block_start", "content_block_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    assert [event["type"].removeprefix("response.") for event in translated(responses, data)] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        "completed",
    ]


@pytest.mark.parametrize(
    ("ending", "stop_reason", "incomplete"),
    [
        ({"finish_reason": "stop"}, "end_turn", None),
        ({"finish_reason": "stop", "stop_reason": 2}, "end_turn", None),
        ({"finish_reason": "stop", "stop_reason": "END"}, "stop_sequence", None),
        ({"finish_reason": "length"}, "max_tokens", "max_output_tokens"),
        ({"finish_reason": "content_filter"}, "refusal", "content_filter"),
    ],
)
def test_stop_reasons_and_estimated_usage(ending, stop_reason, incomplete):
    answer = json.dumps({"choices": [{"message": {"content": "12345678"}, **ending}]}).encode()
    message = Message.model_validate_json(translator(messages).whole(answer))
    assert (message.stop_reason, message.usage.input_tokens) == (stop_reason, 5)
    response = Response.model_validate_json(translator(responses).whole(answer))
    assert (response.incomplete_details and response.incomplete_details.reason) == incomplete
    assert response.usage.output_tokens == 2


@pytest.mark.parametrize("api", [responses, messages])
@pytest.mark.parametrize(
    "data",
    [b'data: {"choices": [{"delta": {"content": "cut"}}]}\n\n', b"data: [1]\n\n", b"data: {\n\n"],
)
def test_a_broken_stream_never_looks_complete(api, data):
    with pytest.raises(Refusal) as caught:
        translator(api).feed(data, True)
    assert caught.value.failure.http_status == 502


def test_a_streamed_tool_call_with_broken_arguments_is_an_error():
    with pytest.raises(Refusal, match="not a JSON object"):
        translated(messages, stream_of(call(0, '{"a":', "f")))


@pytest.mark.parametrize("api", [responses, messages])
def test_an_answer_in_the_other_shape_is_never_empty(api):
    def answer(part):
        return json.dumps(
            {"choices": [{part: {"content": "Hi"}, "finish_reason": "stop"}]}
        ).encode()

    assert '"Hi"' in json.dumps(translated(api, b"data: %s\n\n" % answer("message")))
    with pytest.raises(Refusal, match="not a chat completion"):
        translator(api).whole(answer("delta"))
