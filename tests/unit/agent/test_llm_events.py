"""A model's items as server-sent events."""

import json
import math

import pytest

from gateway.agent.llm_call import DONE, Events, ModelError
from tests.unit.chunks import ROLE, USAGE, event, token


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


@pytest.mark.parametrize("as_text", [False, True], ids=["dict", "finished event"])
def test_numbers_that_json_lacks_become_valid_json(as_text):
    events = Events(wants_usage=False)
    events.render(token("first"))
    chunk = token("NaN") | {"logprobs": [-math.inf, math.nan, -0.5]}
    event = events.render(f"data: {json.dumps(chunk)}\n\n" if as_text else chunk)
    assert json.loads(event.removeprefix("data:")) == chunk | {"logprobs": [-9999.0, None, -0.5]}
