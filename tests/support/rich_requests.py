"""One request with every feature, in each API."""

SCHEMA = {"type": "object"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": '{"city":"Oslo"}'}}
RICH_CHAT = {
    "model": "m",
    "temperature": 0.5,
    "max_tokens": 9,
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "What?"}, IMAGE]},
        {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "This."},
        {"role": "user", "content": [IMAGE]},
    ],
    "tools": [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "look"}},
    "parallel_tool_calls": False,
    "reasoning_effort": "low",
    "response_format": {
        "type": "json_schema",
        "json_schema": {"name": "output", "schema": SCHEMA, "strict": True},
    },
}

_INPUT_IMAGE = {"type": "input_image", "image_url": IMAGE["image_url"]["url"], "detail": "auto"}
_OUTPUT = [{"type": "input_text", "text": "This."}, _INPUT_IMAGE]
RICH_RESPONSES = {
    "model": "m",
    "temperature": 0.5,
    "max_output_tokens": 9,
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "What?"}, _INPUT_IMAGE]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "So."}]},
        {"type": "function_call", "call_id": "c", **CALL["function"]},
        {"type": "function_call_output", "call_id": "c", "output": _OUTPUT},
    ],
    "tools": [{"type": "function", "name": "look", "parameters": SCHEMA}],
    "tool_choice": {"type": "function", "name": "look"},
    "parallel_tool_calls": False,
    "reasoning": {"effort": "low"},
    "text": {"format": {"type": "json_schema", "schema": SCHEMA, "strict": True}},
    "store": False,
}

_SOURCE = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
_IMAGE_BLOCK = {"type": "image", "source": _SOURCE}
_RESULT = [{"type": "text", "text": "This."}, _IMAGE_BLOCK]
_TURN = [
    {"type": "thinking", "thinking": "Hm.", "signature": ""},
    {"type": "text", "text": "So."},
    {"type": "tool_use", "id": "c", "name": "look", "input": {"city": "Oslo"}},
]
RICH_MESSAGES = {
    "model": "m",
    "temperature": 0.5,
    "max_tokens": 9,
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "What?"}, _IMAGE_BLOCK]},
        {"role": "assistant", "content": _TURN},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": _RESULT}],
        },
    ],
    "tools": [{"name": "look", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "look", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
}
