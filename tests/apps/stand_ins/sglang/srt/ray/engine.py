"""Stands in for SGLang's engine, under the name by which Ray's `SGLangServer` imports it."""

from types import SimpleNamespace

from tests.apps.scripted import PROMPT_TOKENS, text_of


class RayEngine:
    tokenizer_manager = SimpleNamespace(tokenizer=None)

    def __init__(self, **_options):
        pass

    async def async_generate(self, prompt, stream, sampling_params=None):
        if stream:
            return self._stream()
        return [_result(3) for _ in prompt] if isinstance(prompt, list) else _result(3)

    async def async_encode(self, prompt):
        return {"embedding": [0.5, -1.0], "meta_info": {"prompt_tokens": PROMPT_TOKENS}}

    async def _stream(self):
        for count in (1, 2, 3):
            yield _result(count)


def _result(count):
    finish = {"type": "length"} if count == 3 else None
    counts = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": count}
    return {"text": text_of(count), "meta_info": {"id": "one", "finish_reason": finish, **counts}}
