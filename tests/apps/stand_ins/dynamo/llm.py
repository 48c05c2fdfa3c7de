"""Stands in for what Ray's `KVAwareRouter` needs beside Ray: Dynamo's scorer, and a tokenizer.

The prompt is a number, which is its only token, and picks the worker.
"""

import sys
from types import SimpleNamespace


class SelectionService:
    def __init__(self, **_options):
        pass

    async def session_binding_updates(self):
        for bindings in ():
            yield bindings

    async def select_and_reserve(self, request):
        workers = sorted(request["allowed_worker_ids"])
        return {
            "worker_id": workers[request["token_ids"][0] % len(workers)],
            "overlap": {"longest_matched": 0},
            "sequence_hashes": [],
            **dict.fromkeys(("dp_rank", "isl_tokens", "effective_prefill_tokens"), 0),
        }


class Tokenizer:
    def __init__(self, _llm_config):
        pass

    async def tokenize(self, payload, request_path):
        if request_path.endswith("/v1/chat/completions"):
            return [int(payload["messages"][-1]["content"])]
        return None


# Ray's own needs a real model, and is imported just after this module.
sys.modules["ray.llm._internal.serve.routing_policies.kv_aware.vllm.tokenizer"] = SimpleNamespace(
    Tokenizer=Tokenizer, TokenizeError=type("TokenizeError", (Exception,), {})
)
