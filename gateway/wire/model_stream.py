"""How the worker and the agent both read a model's answer: its events, tokens and usage."""

from typing import Any, Final

# Response headers from the agent to the worker: the seconds since a step of Ray's decode server.
PREFILL_STARTED: Final = b"x-gateway-prefill-started"
PREFILL_ENDED: Final = b"x-gateway-prefill-ended"
DECODE_STARTED: Final = b"x-gateway-decode-started"


class EventReader:
    """Cuts a stream of server-sent events into events, however its bytes are divided."""

    def __init__(self) -> None:
        self.partial = b""  # the start of an event whose end has not come

    def feed(self, data: bytes, end_stream: bool = False) -> list[bytes]:
        """The events that `data` completes, each without the blank line that ends it."""
        events = (self.partial + data.replace(b"\r", b"")).split(b"\n\n")
        self.partial = b"" if end_stream else events.pop()
        return events


def data_of(event: bytes) -> bytes:
    """An event's payload. It is empty for a comment."""
    if event.startswith(b"data:") and b"\n" not in event:
        return event[5:].strip()
    return b"\n".join(line[5:].strip() for line in event.split(b"\n") if line.startswith(b"data:"))


def has_output(chunk: dict[str, Any]) -> bool:
    """Whether a chunk holds a token. A chat's first one often holds only the role."""
    choices = chunk.get("choices")
    for choice in choices if isinstance(choices, list) else ():
        if isinstance(choice, dict):
            delta = choice.get("delta")
            parts = delta.items() if isinstance(delta, dict) else ()
            if choice.get("text") or any(value for name, value in parts if name != "role"):
                return True
    return False


def options_for_usage(body: dict[str, Any]) -> dict[str, Any] | None:
    """The `stream_options` that make an engine report usage. None if the client asks by itself.

    Whoever sends them must hide the chunk of usage, because that client expects a choice in each.
    """
    options = body.get("stream_options")
    options = options if isinstance(options, dict) else {}
    # Servers also read 1 and "true" as true.
    if str(options.get("include_usage")).lower() in ("1", "true"):
        return None
    kept = {name: value for name, value in options.items() if name != "continuous_usage_stats"}
    return {**kept, "include_usage": True}


def token_counts(usage: Any) -> dict[str, int]:
    """The valid counts in a `usage` object of any of the APIs, by their names in the access log."""
    if not isinstance(usage, dict):
        return {}
    counts: dict[str, Any] = {}
    for side, chat_name, detail in (
        ("input", "prompt", "cached_tokens"),
        ("output", "completion", "reasoning_tokens"),
    ):
        name = f"{chat_name}_tokens" if f"{chat_name}_tokens" in usage else f"{side}_tokens"
        details = usage.get(f"{name}_details")
        counts[f"{side}_tokens"] = usage.get(name)
        counts[detail] = details.get(detail) if isinstance(details, dict) else None
    if counts["input_tokens"] is None and counts["output_tokens"] is None:
        counts["input_tokens"] = usage.get("total_tokens")  # A reranker reports nothing else.
    counts = _valid(counts)
    if "prompt_tokens" not in usage and "input_tokens" in counts:
        # Anthropic's `input_tokens` leaves out those that are read from a cache or written to it.
        read, written = (usage.get(f"cache_{how}_input_tokens") for how in ("read", "creation"))
        counts["input_tokens"] += sum(_valid({"read": read, "written": written}).values())
        counts.update(_valid({"cached_tokens": read}))
    return counts


def _valid(counts: dict[str, Any]) -> dict[str, int]:
    return {name: n for name, n in counts.items() if isinstance(n, int) and 0 <= n < 2**31}
