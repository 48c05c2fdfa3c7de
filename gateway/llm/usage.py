"""One answer's timings and token counts, for metrics, the access log and the key's limit."""

import re
from time import monotonic

import orjson

from gateway.base.request import StreamInfo
from gateway.base.stream import Headers
from gateway.telemetry import llm_metrics
from gateway.telemetry.recorder import Recorder
from gateway.wire import model_stream

_COUNT_NAMES = {
    **dict.fromkeys((b"prompt", b"input"), "input_tokens"),
    **dict.fromkeys((b"completion", b"output"), "output_tokens"),
    b"cached": "cached_tokens",
}
_USAGE = re.compile(rb'"(%s)_tokens": ?(\d{1,9})\D' % b"|".join(_COUNT_NAMES))
_USAGE_OVERLAP = 32
_LONGEST_EVENT = 1024 * 1024
_STEPS = (model_stream.PREFILL_STARTED, model_stream.PREFILL_ENDED, model_stream.DECODE_STARTED)


class UsageTracker:
    def __init__(self, arrived_at: float) -> None:
        self.status = 0
        self.answer_size = 0  # in bytes, if it is not a stream
        self.streams = False
        self.steps: dict[bytes, float] = {}  # when prefill and decode started and ended
        self._arrived_at = arrived_at
        self._first_token_at: float | None = None
        self._events = 0  # from the first token on
        self._partial = b""
        self._tail = b""
        self._counts: dict[str, int] = {}

    def read_head(self, status: int, headers: Headers) -> Headers:
        """Returns the headers without those that the agent meant for us."""
        self.status = status
        kept = []
        for name, value in headers:
            if name in _STEPS:
                self.steps[name] = monotonic() - float(value)
                continue
            if name.lower() == b"content-type":
                self.streams = value.startswith(b"text/event-stream")
            kept.append((name, value))
        return kept

    def read_events(self, data: bytes) -> None:
        """Events are parsed up to the first token, and after it only counted."""
        if self._first_token_at is not None:
            self._events += data.count(b"\n\n")
            return
        *events, partial = (self._partial + data).replace(b"\r", b"").split(b"\n\n")
        self._partial = partial[:_LONGEST_EVENT]
        for index, event in enumerate(events):
            if _has_token(event):
                self._first_token_at, self._events = monotonic(), len(events) - index
                return

    def read_usage(self, data: bytes) -> None:
        """For an answer from an ingress, which comes with no counts from the agent."""
        data = self._tail + data
        self._tail = data[-_USAGE_OVERLAP:]
        if b'_tokens"' in data:
            self._counts.update((_COUNT_NAMES[name], int(n)) for name, n in _USAGE.findall(data))

    def close(
        self, info: StreamInfo, recorder: Recorder, labels: tuple[str, ...] | None, error: str
    ) -> tuple[int | None, int]:
        """Record everything, and return the input and output tokens. No labels, no metrics."""
        now, first = monotonic(), self._first_token_at
        fields = info.log_fields = {**self._counts, **(info.log_fields or {})}
        error = error or str(
            fields.get("stream_error") or (self.status >= 400 and self.status) or ""
        )
        if first is not None and "output_tokens" not in fields:
            # A whole stream's last event is `[DONE]`.
            fields["output_tokens"] = max(1, self._events - (not error))
        tokens = fields.get("input_tokens"), fields.get("output_tokens", 0)

        def note(
            metric: llm_metrics.LlmMetric, start: float | None, end: float | None, n: int = 1
        ) -> None:
            if start is not None and end is not None:
                seconds = (end - start) / n
                fields[metric.log_field] = round(seconds * 1000, 2)
                if labels:
                    recorder.observe(metric.name, labels, seconds)

        prefill_started, prefill_ended, decode_started = map(self.steps.get, _STEPS)
        note(llm_metrics.TIME_TO_FIRST_TOKEN, self._arrived_at, first)
        note(llm_metrics.PREFILL_DURATION, prefill_started, prefill_ended)
        note(llm_metrics.PREFILL_START_TO_FIRST_TOKEN, prefill_started, first)
        note(llm_metrics.DECODE_START_TO_FIRST_TOKEN, decode_started, first)
        if tokens[1] > 1 and not error:
            note(llm_metrics.TIME_PER_OUTPUT_TOKEN, first, now, tokens[1] - 1)
        if labels:
            duration = now - self._arrived_at
            recorder.observe(llm_metrics.REQUEST_DURATION.name, (*labels, error), duration)
            for kind in ("input", "output"):
                if (count := fields.get(f"{kind}_tokens")) is not None:
                    recorder.observe(llm_metrics.TOKEN_USAGE.name, (*labels, kind), count)
        return tokens


def _has_token(event: bytes) -> bool:
    try:
        chunk = orjson.loads(event.partition(b"data:")[2])
    except orjson.JSONDecodeError:  # a comment, or `[DONE]`
        return False
    # An ingress that serves Responses or Messages itself sends its tokens as a `delta`.
    return model_stream.has_output(chunk) or (isinstance(chunk, dict) and "delta" in chunk)
