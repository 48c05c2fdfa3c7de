"""One tool-calling conversation with tests.apps.forecaster, in each API, through the real SDKs.

Retries are off, and the SDKs validate every response and event against their own types.
"""

import json

import anthropic
import openai

from tests.apps.forecaster import CITIES, PREAMBLE, THOUGHT

_QUESTION = {"role": "user", "content": "How is the weather?"}
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_WEATHER = dict(zip(CITIES, ("snow", "sun"), strict=True))
_FORECAST = "Oslo: snow; São Paulo: sun"
_STRICT = {"max_retries": 0, "timeout": 300, "_strict_response_validation": True}


def openai_sdk(url, key="unused"):
    connection = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, http_client=connection, **_STRICT)


def anthropic_sdk(url, key="unused"):
    connection = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=url, api_key=key, http_client=connection, **_STRICT)


def with_chat(url, model, streams=True):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": _SCHEMA}}]
    messages = [_QUESTION]

    def turn():
        if not streams:
            return api.create(model=model, messages=messages, tools=tools).choices[0]
        with api.stream(model=model, messages=messages, tools=tools) as stream:
            return stream.get_final_completion().choices[0]

    with openai_sdk(url) as client:
        api = client.chat.completions
        first = turn()
        assert (first.finish_reason, first.message.content) == ("tool_calls", PREAMBLE)
        calls = first.message.tool_calls
        fields = {"id": True, "type": True, "function": {"name", "arguments"}}
        sent = [call.model_dump(include=fields) for call in calls]
        messages.append({"role": "assistant", "content": PREAMBLE, "tool_calls": sent})
        for call in calls:
            result = _WEATHER[json.loads(call.function.arguments)["city"]]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        assert turn().message.content == _FORECAST


def with_responses(url, model, streams=True):
    tools = [{"type": "function", "name": "weather", "parameters": _SCHEMA, "strict": False}]
    items = [_QUESTION]

    def turn():
        request = {"model": model, "input": items, "tools": tools, "instructions": "Be brief."}
        if not streams:
            return client.responses.create(**request)
        with client.responses.stream(**request) as stream:
            events = list(stream)
            response = stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == response.output_text
        return response

    with openai_sdk(url) as client:
        first = turn()
        thought, _, *calls = first.output
        assert (thought.content[0].text, first.output_text) == (THOUGHT, PREAMBLE)
        items += first.output
        for call in calls:
            result = _WEATHER[json.loads(call.arguments)["city"]]
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )
        last = turn()
    assert (last.output_text, last.status) == (_FORECAST, "completed")
    usage = last.usage
    assert (usage.total_tokens, usage.input_tokens_details.cached_tokens) == (49, 16)


def with_messages(url, model, streams=True):
    messages = [_QUESTION]
    request = {
        "model": model,
        "max_tokens": 2000,
        "system": "Be brief.",
        "tools": [{"name": "weather", "input_schema": _SCHEMA}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    }

    def turn():
        if not streams:
            return client.messages.create(messages=messages, **request)
        with client.messages.stream(messages=messages, **request) as stream:
            return stream.get_final_message()

    with anthropic_sdk(url) as client:
        first = turn()
        thought, preamble, *calls = first.content
        assert (thought.thinking, preamble.text, first.stop_reason) == (
            THOUGHT,
            PREAMBLE,
            "tool_use",
        )
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": _WEATHER[call.input["city"]]}
            for call in calls
        ]
        messages.append({"role": "assistant", "content": first.content})
        messages.append({"role": "user", "content": results})
        last = turn()
    assert ([block.text for block in last.content], last.stop_reason) == ([_FORECAST], "end_turn")
    usage = last.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (24, 16, 9)


CONVERSATIONS = (with_chat, with_responses, with_messages)
