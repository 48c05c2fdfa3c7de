"""Seeded conversations, and a model that keeps a real LRU cache of prompt prefixes."""

import asyncio
import random
from collections import OrderedDict
from collections.abc import AsyncIterator
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

from ray import serve

BLOCK = 64  # characters, so about 16 tokens
_SECONDS_TO_ANSWER = 0.15
_SECONDS_PER_MISSED_BLOCK = 0.001


@dataclass(frozen=True)
class Workload:
    title: str
    system_prompts: int
    system_size: int
    conversations: int
    turns: tuple[int, int]
    # Agents send a session's id, and all begin with the same description of their folder.
    is_agent: bool = False

    def generate(self, seed: int) -> list[list[dict[str, str]]]:
        """Whole conversations. A turn's request is one of them up to a user's message."""
        dice = random.Random(seed)

        def message(role: str, size: int) -> dict[str, str]:
            return {"role": role, "content": dice.randbytes(size // 2).hex()}

        systems = [message("system", self.system_size) for _ in range(self.system_prompts)]
        folder = [message("user", 1500), message("assistant", 100)] if self.is_agent else []
        conversations = []
        for _ in range(self.conversations):
            messages = [dice.choice(systems), *folder]
            for _ in range(dice.randint(*self.turns)):
                messages.append(message("user", dice.randint(100, 500)))
                messages.append(message("assistant", dice.randint(400, 1200)))
            conversations.append(messages)
        return conversations


WORKLOADS = {
    "conversations": Workload("Conversations of 4 to 12 turns", 4, 400, 480, (4, 12)),
    "tenants": Workload("One turn, 160 long system prompts", 160, 4000, 2400, (1, 1)),
    "one-prompt": Workload("Conversations, one long system prompt", 1, 4000, 480, (4, 12)),
    "agents": Workload("Agent sessions of 8 to 20 turns", 1, 6000, 288, (8, 20), is_agent=True),
}


def prompt_of(messages: list[dict[str, str]]) -> bytes:
    return "".join(f"<{m['role']}>{m['content']}" for m in messages).encode()


class PrefixCache:
    """A block's key covers everything before it, and a prompt's end is evicted first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._blocks: OrderedDict[bytes, None] = OrderedDict()

    def use(self, prompt: bytes) -> tuple[int, int]:
        """Cache the prompt. Returns how many of its blocks were there, and how many it has."""
        digest, keys = blake2b(digest_size=8), []
        for start in range(0, len(prompt) - BLOCK + 1, BLOCK):
            digest.update(prompt[start : start + BLOCK])
            keys.append(digest.digest())
        hits = next((n for n, key in enumerate(keys) if key not in self._blocks), len(keys))
        for key in reversed(keys):
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)
        return hits, len(keys)


class CachingModel:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._run, self._cache = None, PrefixCache(capacity)
        self._id = serve.get_replica_context().replica_id.unique_id

    async def chat(self, body: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        if body["run"] != self._run:
            self._run, self._cache = body["run"], PrefixCache(self._capacity)
        hits, blocks = self._cache.use(prompt_of(body["messages"]))
        await asyncio.sleep(_SECONDS_TO_ANSWER + _SECONDS_PER_MISSED_BLOCK * (blocks - hits))
        yield {"replica": self._id, "hits": hits, "blocks": blocks}
