"""A model that does what each request's `script` field says. It takes and yields dicts.

tokens      how many to generate; the default is 3
first, gap  seconds before the first token, and between the others
prefill     seconds that a prefill leg takes
fail        "raise", "refuse" or "exit", once `after` tokens are out, in `leg` if that is given
gate        a file that must exist before the second token, or in that `leg` before any answer
journal     a file that gets a JSON line as each leg starts, finishes or is cancelled
usage       false leaves the usage out

A chat that offers `tools` is answered by tests.apps.forecaster instead.
"""

import asyncio
import json
import os
from pathlib import Path

from tests.apps import forecaster

PROMPT_TOKENS = 7
HANDOFF = {"do_remote_prefill": True, "remote_block_ids": [3, 1, 2**70], "remote_host": "élan"}
REFUSAL = {"message": "The prompt is too long.", "type": "BadRequestError", "code": 422}


def text_of(count):
    return "".join(f"w{number} " for number in range(count))


def read_journal(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


async def generate(method, body, **facts):
    """`facts` go to the journal. `replica` also goes to the answer's `system_fingerprint`."""
    script = body.get("script") or {}
    is_prefill = (body.get("kv_transfer_params") or {}).get("do_remote_decode")
    leg = "prefill" if is_prefill else "decode"

    def note(event):
        if "journal" in script:
            with open(script["journal"], "a") as journal:
                print(json.dumps({"event": event, "leg": leg, "body": body, **facts}), file=journal)

    note("started")
    try:
        items = _answer(method, body, script, leg, facts.get("replica"))
        async for item in (
            forecaster.answer(body) if body.get("tools") and not is_prefill else items
        ):
            yield item
    except (asyncio.CancelledError, GeneratorExit):
        note("cancelled")
        raise
    note("finished")


async def _answer(method, body, script, leg, replica):
    is_prefill, is_chat = leg == "prefill", method == "chat"
    count = 1 if is_prefill else script.get("tokens", 3)
    usage = {
        "prompt_tokens": PROMPT_TOKENS,
        "completion_tokens": count,
        "total_tokens": PROMPT_TOKENS + count,
    }
    common = {
        "id": f"cmpl-{body.get('request_id')}",
        "created": 1,
        "model": body["model"],
        "system_fingerprint": replica,
    }
    streams = body.get("stream")
    kind = "text_completion" if not is_chat else "chat.completion" + ".chunk" * bool(streams)

    def item(text, finish=None, **message):
        part = "delta" if streams else "message"
        content = {part: {"content": text, **message}} if is_chat else {"text": text}
        choice = {"index": 0, "finish_reason": finish, **content}
        return {**common, "object": kind, "choices": [choice]}

    fault = script.get("fail") if script.get("leg", "decode") == leg else None
    if script.get("leg") == leg:
        await _pass(script.get("gate"))
    for number in range(count):
        if fault and number == script.get("after", 0):
            if fault == "refuse":
                yield {"error": REFUSAL}
                return
            if fault == "exit":
                await _pass(script.get("gate"))
                os._exit(1)
            raise RuntimeError("a secret of the engine")
        if number == 0 and streams and is_chat:
            yield item("", role="assistant")
        if number == 1:
            await _pass(script.get("gate"))
        await asyncio.sleep(
            script.get("prefill" if is_prefill else "gap" if number else "first", 0)
        )
        if streams:
            yield item(f"w{number} ", "length" if number == count - 1 else None)

    reported = {"usage": usage} if script.get("usage", True) else {}
    if method == "embeddings":
        data = [{"object": "embedding", "index": 0, "embedding": [0.5, -1.0]}]
        usage.update(completion_tokens=0, total_tokens=PROMPT_TOKENS)
        yield {**common, "object": "list", "data": data, **reported}
    elif not streams:
        handoff = {"kv_transfer_params": script.get("handoff", HANDOFF)} if is_prefill else {}
        yield item(text_of(count), "length", role="assistant") | reported | handoff
    elif reported:
        yield {**common, "object": kind, "choices": [], **reported}


async def _pass(gate):
    while gate and not Path(gate).exists():
        await asyncio.sleep(0.01)
