"""Tokens are counted by one figure on every way to the real ray.serve.llm."""

import hashlib

import httpx
import pytest

from tests.apps.scripted import PROMPT_TOKENS
from tests.support.gateways import Gateway
from tests.support.openai_client import chat, sdk
from tests.support.watch import metric

pytestmark = [pytest.mark.llm, pytest.mark.timeout(1200)]

MODEL = "org/base"
WAYS = {"link": {}, "ingress": {"openai": "ingress"}, "fallback": {"via": "proxy"}}
KEYS = [
    {"name": name, "sha256": hashlib.sha256(name.encode()).hexdigest(), "tokens_per_minute": 600}
    for name in ("chat", "score", "tokenize", "audio")
]


@pytest.fixture(scope="module", params=WAYS)
def metered(request, cluster, bridge, gateway):
    config = {"keys": KEYS, "apps": {"lora": WAYS[request.param]}}
    with Gateway(cluster.home, bridges=[bridge], config=config) as metered:
        yield metered.wait_until_ready()
        assert "Traceback" not in metered.log


def post(gateway, key, path, **body):
    sent = {"json": {"model": MODEL, **body}, "headers": {"x-api-key": key}}
    return httpx.post(gateway.url + path, **sent, timeout=120, trust_env=False)


def counted(gateway, caller):
    """The input and output tokens, and how many of them are estimates."""
    tokens = "gateway_model_tokens_total"
    sides = [metric(gateway, tokens, caller=caller, type=side) for side in ("input", "output")]
    return [*sides, metric(gateway, "gateway_model_estimated_tokens_total", caller=caller)]


def test_a_stream_that_asks_for_no_usage_is_counted_exactly(metered):
    chunks = list(chat(sdk(metered.url, "chat"), MODEL, stream=True))
    assert all(chunk.choices and not chunk.usage for chunk in chunks)
    assert counted(metered, "chat") == [PROMPT_TOKENS, 3, 0]


def test_score_is_served_at_the_root_and_limited(metered):
    texts = {"text_1": "a", "text_2": "b" * 15_000}
    assert post(metered, "score", "/v1/score", **texts).json()["data"][0]["score"] == 0.5
    assert post(metered, "score", "/v1/score", **texts).status_code == 429
    assert counted(metered, "score") == [15_000, 0, 0]


def test_tokenize_and_detokenize_are_served_at_the_root(metered):
    tokens = post(metered, "tokenize", "/tokenize", prompt="word" * 5).json()["tokens"]
    assert post(metered, "tokenize", "/detokenize", tokens=tokens).json()["prompt"] == "word" * 5
    assert counted(metered, "tokenize") == [5 + 20, 0, 25]


def test_a_transcription_is_served_at_the_root(metered):
    transcriptions = sdk(metered.url, "audio").audio.transcriptions
    assert transcriptions.create(model=MODEL, file=("a.wav", b"x" * 5000)).text == "5000 bytes"
    assert counted(metered, "audio") == [6, 0, 6]
