"""Hands a value to Ray as the result of an actor call.

Whoever makes that call owns the result, exactly as after one of Serve's own calls. A `ray.put`
would not do: it cannot be pending, and its object dies with the replica that made it.
"""

import os
import pickle
from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import Any


class Offers:
    """Sources run on the system loop. Everything else is safe on any thread."""

    def __init__(self, replica: Any) -> None:
        self._sources: dict[str, Callable[[], Any]] = {}
        self.running = 0  # each takes one of the actor's concurrent calls
        handle = replica.handle_request

        def handle_request(metadata: Any, /, *arguments: Any, **keywords: Any) -> Any:
            source = self._take(metadata)
            return self._run(source) if source else handle(metadata, *arguments, **keywords)

        # It stays for good, since a claim may be on its way. It passes all else on.
        replica.handle_request = handle_request

    def __len__(self) -> int:
        return len(self._sources) + self.running

    def add(self, source: Callable[[], Awaitable[Any]]) -> str:
        """Returns the token that claims it, once."""
        token = os.urandom(16).hex()
        self._sources[token] = source
        return token

    def withdraw(self, token: str) -> None:
        self._sources.pop(token, None)

    def _take(self, metadata: Any) -> Callable[[], Any] | None:
        return self._sources.pop(getattr(metadata, "gateway_offer", ""), None)

    async def _run(self, source: Callable[[], Awaitable[Any]]) -> Any:
        self.running += 1
        try:
            return await source()
        finally:
            self.running -= 1


def claim(actor: Any, token: str) -> Any:
    """An `ObjectRef` to what that actor offers."""
    ticket = SimpleNamespace(gateway_offer=token, is_http_request=False, is_grpc_request=False)
    return actor.handle_request.remote(pickle.dumps(ticket))
