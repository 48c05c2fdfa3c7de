"""A model's events as measurements."""

import json
from pathlib import Path
from time import monotonic
from unittest.mock import Mock

from hypothesis import given
from hypothesis import strategies as st

from gateway.base.request import StreamInfo
from gateway.llm.usage import UsageTracker
from gateway.telemetry import metrics
from tests.unit.chunks import ROLE, USAGE, event, token

DONE = "data: [DONE]\n\n"


def measure(pieces):
    tracker, info = UsageTracker(monotonic()), StreamInfo()
    for piece in pieces:
        tracker.read_events(piece)
        tracker.read_usage(piece)
    return tracker.close(info, Mock(), None, ""), info.log_fields


@given(st.integers(1, 400))
def test_usage_is_found_however_the_stream_is_cut(size):
    data = "".join(map(event, [ROLE, token("a"), USAGE, token('"prompt_tokens": 1,')])).encode()
    tokens, fields = measure(data[at : at + size] for at in range(0, len(data), size))
    assert tokens == (120, 34) and "time_to_first_token_ms" in fields


@given(st.integers(1, 200))
def test_usage_is_found_in_a_whole_answer_of_another_api(size):
    usage = {"input_tokens": 9, "input_tokens_details": {"cached_tokens": 4}, "output_tokens": 2}
    data = json.dumps({"output": '"usage": {"input_tokens": 1}', "usage": usage}, indent=1).encode()
    _, fields = measure(data[at : at + size] for at in range(0, len(data), size))
    assert fields == {"input_tokens": 9, "cached_tokens": 4, "output_tokens": 2}


def test_the_role_is_no_token():
    assert measure([event(ROLE).encode(), DONE.encode()]) == ((None, 0), {})
    assert measure([(event(ROLE) + event(token("a")) * 5 + DONE).encode()])[0] == (None, 5)


def test_the_docs_name_every_metric():
    page = (Path(__file__).parents[3] / "docs/metrics.md").read_text()
    assert [metric.name for metric in metrics.MODEL_METRICS if f"`{metric.name}`" not in page] == []
