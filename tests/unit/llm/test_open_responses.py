"""Responses against the schema of the Open Responses specification.

The requests have the shapes of its compliance suite's cases, less WebSockets and compaction.
"""

import json

import pytest

from tests.apps.strict_model import StrictModel
from tests.unit.llm.rig import HELLO, RESPONSES, serving
from tests.unit.rig import on_uvloop

spec = pytest.importorskip("openresponses_types", reason="It needs Python 3.11.")

IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
TOOL = {"type": "function", "name": "weather", "parameters": {"type": "object"}}
PHASES = [{"role": "assistant", "phase": p, "content": p} for p in ("commentary", "final_answer")]
CASES = {
    "basic": {},
    "phases": {"input": PHASES + HELLO},
    "system prompt": {"input": [{"role": "system", "content": "Be brief."}, *HELLO]},
    "tool call": {"tools": [TOOL]},
    "image": {"input": [{"role": "user", "content": [IMAGE]}]},
    "several turns": {"input": [*HELLO, {"role": "assistant", "content": "Yes?"}, *HELLO]},
    "settings": {
        "reasoning": {"effort": "low"},
        "text": {"verbosity": "low"},
        "temperature": 0,
        "tools": [TOOL, {"type": "web_search"}],
        "tool_choice": {"type": "allowed_tools", "tools": [TOOL]},
    },
}


def checked_events(text):
    """Each event is validated by the specification's class for its type."""
    *events, last = (block.rpartition("data: ")[2] for block in text.strip().split("\n\n"))
    assert last == "[DONE]"
    events = list(map(json.loads, events))
    for event in events:
        name = event["type"].replace("summary_text", "summary").title()
        name = name.replace(".", "").replace("_", "")
        getattr(spec, f"{name}StreamingEvent").model_validate(event)
    return events


@pytest.mark.parametrize("stream", [False, True])
@on_uvloop
async def test_responses_fit_the_schema(stream):
    async with serving({"one": ["small"]}) as rig:
        rig.scripts["small"] = StrictModel([("weather", {})])
        for name, fields in CASES.items():
            answer = await rig.ask("small", RESPONSES, stream=stream, **fields)
            document = checked_events(answer.text)[-1]["response"] if stream else answer.json()
            response = spec.ResponseResource.model_validate(document)
            last = "function_call" if "tools" in fields else "message"
            assert (response.status, response.output[-1].type) == ("completed", last), name


@pytest.mark.parametrize(
    ("script", "status"), [({}, "incomplete"), ({"fail": "refuse", "after": 1}, "failed")]
)
@on_uvloop
async def test_a_stream_that_ends_badly_fits_the_schema(script, status):
    async with serving({"one": ["small"]}) as rig:
        rig.scripts["small"] = script
        answer = await rig.ask("small", RESPONSES, stream=True)
    assert checked_events(answer.text)[-1]["response"]["status"] == status
