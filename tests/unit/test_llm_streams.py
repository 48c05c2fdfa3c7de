"""A model's items as events in the agent, and those events as measurements in the worker."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.cluster.agent.llm_events import DONE, Events, ModelError
from gateway.llm import metrics
from gateway.llm.meter import Meter

ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 120, "completion_tokens": 34}}


def token(text):
    return {"choices": [{"delta": {"content": text}}]}


def event(chunk):
    return f"data: {json.dumps(chunk)}\n\n"


@pytest.mark.parametrize(
    "text", [DONE, "error", '"error"', "prompt_tokens", event(USAGE), "\u2028"]
)
def test_no_token_is_taken_for_anything_else(text):
    events = Events(wants_usage=False)
    assert [events.render(event(token(text))) for _ in range(2)] == [event(token(text))] * 2
    assert events.counts == {}


def test_usage_and_done_are_taken_out_of_a_string_of_events():
    events = Events(wants_usage=False)
    assert events.render(event(ROLE)) and not events.has_output
    assert events.render(event(token("a")) + event(USAGE) + DONE) == event(token("a"))
    assert events.counts == {"input_tokens": 120, "output_tokens": 34}


@pytest.mark.parametrize(
    ("error", "status"),
    [
        ({"message": "No.", "code": 429}, 429),
        ({"message": "No.", "code": 200}, 500),
        ({"message": "No.", "code": "context_length", "type": "invalid_request_error"}, 400),
        ("No.", 500),
    ],
)
@pytest.mark.parametrize("form", [dict, event])
def test_an_error_item_has_a_status(error, status, form):
    events = Events(wants_usage=False)
    events.render(token("a"))
    with pytest.raises(ModelError, match="No") as caught:
        events.render(form({"error": error}))
    assert caught.value.status == status


@pytest.mark.parametrize("item", ["bare text", b"bytes", 5, None])
def test_other_items_are_refused(item):
    with pytest.raises(TypeError, match="must yield dicts"):
        Events(wants_usage=False).render(item)


def measure(pieces):
    meter, request = Meter(), Mock(facts=None)
    for piece in pieces:
        meter.read_events(piece)
        meter.read_usage(piece)
    return meter.close(request, Mock(), None, ""), request.facts


@given(st.integers(1, 400))
def test_usage_is_found_however_the_stream_is_cut(size):
    data = "".join(map(event, [ROLE, token("a"), USAGE, token('"prompt_tokens": 1,')])).encode()
    tokens, facts = measure(data[at : at + size] for at in range(0, len(data), size))
    assert tokens == (120, 34) and "time_to_first_token_ms" in facts


def test_the_role_is_no_token():
    assert measure([event(ROLE).encode(), DONE.encode()]) == ((None, 0), {})
    assert measure([(event(ROLE) + event(token("a")) * 5 + DONE).encode()])[0] == (None, 5)


def test_the_docs_name_every_metric():
    page = (Path(__file__).parents[2] / "docs/llm.md").read_text()
    assert [metric.name for metric in metrics.METRICS if f"`{metric.name}`" not in page] == []
