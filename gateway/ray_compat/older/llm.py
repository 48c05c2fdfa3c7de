"""A ray.serve.llm whose servers take no request headers is left to its own ingress."""

import functools
from pathlib import Path
from typing import Any, NoReturn

import ray

from ..adapter import InvalidLlmRequest

TOO_OLD = "this Ray's ray.serve.llm is too old for the gateway to call its servers"


@functools.cache
def servers_can_be_called() -> bool:
    """Read and not imported, because a bridge has none of ray.serve.llm's dependencies."""
    protocol = Path(ray.__file__).parent / "llm/_internal/serve/core/protocol.py"
    return protocol.exists() and b"RawRequestInfo" in protocol.read_bytes()


class UncallableServer:
    """Reached only if the gateway's configuration names the deployment as a model."""

    has_adapters = runs_prefill = False
    batch_seconds = 0.0

    def parse(self, method: str, body: dict[str, Any]) -> NoReturn:
        raise InvalidLlmRequest(f"{TOO_OLD}; send the request to the application's own route")
