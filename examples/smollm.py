"""A real chat model on a CPU, behind the gateway's OpenAI API. It needs torch and transformers.

gateway run examples.smollm:app --config examples/smollm.yaml
python -m examples.smollm_client "What is the capital of France?"
"""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from fastapi import HTTPException
from pydantic import BaseModel, Field
from ray import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Message(BaseModel):
    role: str
    content: str


class ChatRequest(BaseModel):
    """The gateway turns this class's errors into 400s."""

    model: str
    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, gt=0)
    max_completion_tokens: int | None = Field(None, gt=0)
    temperature: float | None = Field(None, ge=0, le=2)
    stream: bool | None = None


@serve.deployment(max_ongoing_requests=4)
class SmolLM:
    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")

    def _prompt(self, request: ChatRequest) -> list[int]:
        return self.tokenizer.apply_chat_template(
            [message.model_dump() for message in request.messages], add_generation_prompt=True
        )["input_ids"]

    async def tokenize(self, body: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        """This makes Anthropic's count_tokens exact."""
        tokens = self._prompt(ChatRequest.model_validate(body))
        yield {"count": len(tokens), "tokens": tokens}

    async def chat(self, body: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        request = ChatRequest.model_validate(body)
        prompt = self._prompt(request)
        room = self.model.config.max_position_embeddings - len(prompt)
        if room <= 0:
            # These words tell a coding agent to compact its conversation.
            message = f"The prompt's {len(prompt)} tokens fill the maximum context length."
            raise HTTPException(400, message)
        limit = min(room, request.max_completion_tokens or request.max_tokens or 256)
        answer = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if request.stream else "chat.completion",
            "created": int(time.time()),
            "model": request.model,
        }

        def choice(finish_reason: str | None, **part: Any) -> dict[str, Any]:
            return answer | {"choices": [{"index": 0, "finish_reason": finish_reason, **part}]}

        tokens: list[int] = []
        text = ""
        async for token in self._generate(prompt, limit, request.temperature):
            tokens.append(token)
            decoded = self.tokenizer.decode(tokens)
            # A token can end in the middle of a character.
            if not decoded.endswith("\ufffd"):
                if request.stream:
                    role = {} if text else {"role": "assistant"}
                    yield choice(None, delta={**role, "content": decoded[len(text) :]})
                text = decoded

        reason = "length" if len(tokens) == limit else "stop"
        usage = {
            "prompt_tokens": len(prompt),
            "completion_tokens": len(tokens),
            "total_tokens": len(prompt) + len(tokens),
        }
        if request.stream:
            yield choice(reason, delta={})
            yield answer | {"choices": [], "usage": usage}
        else:
            yield choice(reason, message={"role": "assistant", "content": text}) | {"usage": usage}

    async def _generate(
        self, prompt: list[int], limit: int, temperature: float | None
    ) -> AsyncIterator[int]:
        """One step at a time on a thread, so that a disconnect stops it at the next token."""
        unread, cache = prompt, None
        for _ in range(limit):
            token, cache = await asyncio.to_thread(self._step, unread, cache, temperature)
            if token == self.tokenizer.eos_token_id:
                return
            yield token
            unread = [token]

    def _step(self, unread: list[int], cache: Any, temperature: float | None) -> tuple[int, Any]:
        import torch

        with torch.inference_mode():
            output = self.model(torch.tensor([unread]), past_key_values=cache, logits_to_keep=1)
            logits = output.logits[0, -1]
            if temperature:
                token = torch.multinomial(torch.softmax(logits / temperature, -1), 1)
            else:
                token = logits.argmax()
        return int(token), output.past_key_values


app = SmolLM.bind()
