"""The real SDK, with retries off, and scripted requests for it."""

import http.client
import json

import openai

from tests.apps.scripted import read_journal
from tests.support.process import eventually
from tests.support.watch import metric

HELLO = [{"role": "user", "content": "Hello"}]


def sdk(url, key="unused"):
    connection = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120, http_client=connection
    )


def chat(client, model, script=None, messages=HELLO, extra=None, **options):
    """`script` is for tests.apps.scripted; paths in it become text."""
    plain = {k: str(v) if k in ("journal", "gate") else v for k, v in (script or {}).items()}
    body = {"script": plain, **(extra or {})}
    return client.chat.completions.create(
        model=model, messages=messages, extra_body=body, **options
    )


def text(stream):
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)


def first_token(stream):
    """Leaves the stream open."""
    while not (content := next(stream).choices[0].delta.content):
        pass
    return content


def wait_for_entry(journal, event, leg="decode"):
    def entries():
        return [e for e in read_journal(journal) if (e["event"], e["leg"]) == (event, leg)]

    return eventually(entries)[0]


def check_disconnect(gateway, app, model, leg, gate, journal):
    """Leaves while `leg` is running, before any answer."""
    script = {"gate": str(gate), "leg": leg, "journal": str(journal)}
    body = json.dumps({"model": model, "messages": HELLO, "script": script})
    connection = http.client.HTTPConnection(gateway.host, gateway.port)
    connection.request("POST", f"/{app}/v1/chat/completions", body)
    wait_for_entry(journal, "started", leg)
    connection.close()
    wait_for_entry(journal, "cancelled", leg)
    assert read_journal(journal)[-1]["leg"] == leg


def timings(gateway, model):
    """The sum of each timing's histogram, in seconds."""
    names = {
        "first token": "time_to_first_token",
        "per token": "time_per_output_token",
        "prefill": "prefill_duration",
        "from prefill": "prefill_start_to_first_token",
        "from decode": "decode_start_to_first_token",
    }
    return {
        short: metric(gateway, f"gen_ai_server_{name}_seconds_sum", gen_ai_request_model=model)
        for short, name in names.items()
    }


def check_timings(gateway, client, model):
    """Each timing holds its own delays, and none of the others, which are all longer than slack."""
    text(chat(client, model, stream=True))
    before = timings(gateway, model)
    text(chat(client, model, {"prefill": 1.2, "first": 0.6, "gap": 0.3, "tokens": 3}, stream=True))
    seen = {name: total - before[name] for name, total in timings(gateway, model).items()}
    scripted = {"first token": 1.8, "prefill": 1.2, "from prefill": 1.8, "from decode": 0.6}
    for name, seconds in scripted.items():
        assert seconds - 0.05 < seen[name] < seconds + 0.5, seen
    assert 0.22 < seen["per token"] < 0.45, seen
    return seen
