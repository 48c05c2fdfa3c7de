"""What the worker and the agent agree on about a model's stream."""

from typing import Any, Final

# On a response's head, for the worker alone: the seconds since a step of Ray's decode server.
PREFILL_STARTED: Final = b"x-gateway-prefill-started"
PREFILL_ENDED: Final = b"x-gateway-prefill-ended"
DECODE_STARTED: Final = b"x-gateway-decode-started"


def has_output(chunk: Any) -> bool:
    """Whether a chunk holds a token. A chat's first one often holds only the role."""
    choices = chunk.get("choices") if isinstance(chunk, dict) else None
    for choice in choices if isinstance(choices, list) else ():
        if isinstance(choice, dict):
            delta = choice.get("delta")
            parts = delta.items() if isinstance(delta, dict) else ()
            if choice.get("text") or any(value for name, value in parts if name != "role"):
                return True
    return False
