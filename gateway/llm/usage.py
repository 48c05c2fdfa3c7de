"""An answer's timings and token counts, for metrics, the access log and the caller's limit."""

import json
import re
from collections.abc import Mapping
from time import monotonic
from typing import Any, NamedTuple

import orjson

from gateway.base.errors import Failure, Reason
from gateway.base.rates import Limit
from gateway.base.request import Caller, StreamInfo
from gateway.base.stream import Headers
from gateway.llm.body import BYTES_PER_TOKEN
from gateway.llm.errors import Refusal, model_failure
from gateway.proxy.exchange import Exchange
from gateway.telemetry import metrics
from gateway.telemetry.recorder import Recorder
from gateway.wire import model_stream

# Quotes inside a JSON string are escaped, so a model's text cannot match this.
_USAGE = re.compile(rb'"usage"\s{0,4}:\s{0,4}(?=\{)')
_ERROR = re.compile(rb'data: ?(\{"error": ?[{"].*)')
_LLAMA_CPP = b'"predicted_n":'  # in the timings that only llama.cpp puts beside its usage
_LONGEST_USAGE_KEY, _LONGEST_USAGE = 16, 4096
_DONE = (b"[DONE]\n\n", b"[DONE]\r\n\r\n")
_LONGEST_EVENT = 1024 * 1024
_STEPS = (model_stream.PREFILL_STARTED, model_stream.PREFILL_ENDED, model_stream.DECODE_STARTED)
_decode_start = json.JSONDecoder().raw_decode

# With no bound on the answer, this many tokens are reserved, or this share of a small limit.
_USUAL_ANSWER, _MOST_OF_LIMIT = 1024, 0.25
# A worker that dies settles nothing, so a reservation must drain away in a few minutes.
_MOST_MINUTES = 5
_ANSWER_BOUNDS = ("max_completion_tokens", "max_tokens", "max_output_tokens")


class TokenUsage(NamedTuple):
    input: int | None  # None if nothing is charged
    output: int


class UsageTracker:
    """Watches one attempt's answer as it passes, and keeps none of it."""

    def __init__(self, arrived_at: float) -> None:
        self.status = 0
        self.answer_size = 0  # in bytes, if it is generated text and not a stream
        self.streams = False
        self.choice_count = 1  # the request's `n`
        self.steps: dict[bytes, float] = {}  # when prefill and decode started and ended
        self._arrived_at = arrived_at
        self._first_token_at: float | None = None
        self._events = 0  # from the first token on
        self._is_done = False  # the last event so far is `[DONE]`
        self._reader = model_stream.EventReader()
        self._tail = b""  # where a usage object may have begun
        self._counts: dict[str, int] = {}
        self._is_usage_per_choice = False
        self._reports = self._reported_output = 0  # the usage objects, and their output tokens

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
        if data:
            self._is_done = data.endswith(_DONE)
        if self._first_token_at is not None:
            self._events += data.count(b"\n\n") or data.count(b"\n\r\n")
            return
        events = self._reader.feed(data)
        self._reader.partial = self._reader.partial[:_LONGEST_EVENT]
        for index, event in enumerate(events):
            chunk = _chunk_of(event)
            # An ingress that serves Responses or Messages itself sends its tokens as a `delta`.
            if model_stream.has_output(chunk) or "delta" in chunk:
                self._first_token_at, self._events = monotonic(), len(events) - index
                return

    def read_usage(self, data: bytes) -> None:
        """Find `usage` or an error event in an answer over HTTP, and parse nothing else of it.

        A model's server needs none of this, because its agent reports both.
        """
        if self.streams and (error := _ERROR.search(data)):
            self._counts["stream_error"] = model_failure(0, error[1]).http_status
        data = self._tail + data
        self._tail = data[-_LONGEST_USAGE_KEY:]
        if self.choice_count > 1 and _LLAMA_CPP in data:
            self._is_usage_per_choice = True
        for key in _USAGE.finditer(data):
            text = data[key.end() : key.end() + _LONGEST_USAGE].decode("latin-1")
            try:
                counts = model_stream.token_counts(_decode_start(text)[0])
                self._counts |= counts
                self._reports += 1
                self._reported_output += counts.get("output_tokens", 0)
            except (ValueError, RecursionError):
                if len(text) < _LONGEST_USAGE:  # Its end is still to come.
                    self._tail = data[key.start() :]
                    return

    def close(
        self,
        info: StreamInfo,
        recorder: Recorder,
        labels: tuple[str, ...] | None,
        error: str,
        estimate: int | None = None,
    ) -> TokenUsage:
        """Fill in the log's fields and, with `labels`, the metrics.

        `estimate` is of the prompt, if a model has worked on it. The log, the metrics and the
        caller's limit all get the figures that are settled here.
        """
        now, first = monotonic(), self._first_token_at
        fields = info.log_fields = {**self._counts, **(info.log_fields or {})}
        error = error or str(
            fields.get("stream_error") or (self.status >= 400 and self.status) or ""
        )
        guesses = {} if estimate is None else {"input": estimate}
        if self._is_usage_per_choice and self._reports:
            # llama.cpp reports each choice of a stream apart, and only the first of a whole answer.
            # A choice with no report is taken to be as long as the others, or as its chunks show.
            if self._reports < self.choice_count:
                fields.pop("output_tokens", None)
                scaled = self._reported_output * self.choice_count // self._reports
                guesses["output"] = max(scaled, self._events)
            else:
                fields["output_tokens"] = self._reported_output
        elif first is not None:
            # Each event counts as a token, except an error and the closing `[DONE]`.
            others = ("stream_error" in fields) + (self._is_done or not error)
            guesses["output"] = max(1, self._events - others)
        elif guesses and self.answer_size:
            guesses["output"] = self.answer_size // BYTES_PER_TOKEN
        if missing := [kind for kind in guesses if f"{kind}_tokens" not in fields]:
            fields.update({f"{kind}_tokens": guesses[kind] for kind in missing})
            fields["estimated"] = ",".join(missing)
        tokens = TokenUsage(fields.get("input_tokens"), fields.get("output_tokens", 0))

        def note(
            metric: metrics.Metric, start: float | None, end: float | None, n: int = 1
        ) -> None:
            if start is not None and end is not None:
                seconds = (end - start) / n
                fields[metric.log_field] = round(seconds * 1000, 2)
                if labels:
                    recorder.observe(metric.name, labels, seconds)

        prefill_started, prefill_ended, decode_started = map(self.steps.get, _STEPS)
        note(metrics.TIME_TO_FIRST_TOKEN, self._arrived_at, first)
        note(metrics.PREFILL_DURATION, prefill_started, prefill_ended)
        note(metrics.PREFILL_START_TO_FIRST_TOKEN, prefill_started, first)
        note(metrics.DECODE_START_TO_FIRST_TOKEN, decode_started, first)
        if tokens.output > 1 and not error:
            note(metrics.TIME_PER_OUTPUT_TOKEN, first, now, tokens.output - 1)
        if labels:
            duration = now - self._arrived_at
            recorder.observe(metrics.REQUEST_DURATION.name, (*labels, error), duration)
            for kind in ("input", "output"):
                if (count := fields.get(f"{kind}_tokens")) is not None:
                    recorder.observe(metrics.TOKEN_USAGE.name, (*labels, kind), count)
        return tokens


def _chunk_of(event: bytes) -> dict[str, Any]:
    """It is empty for a comment, or for `[DONE]`."""
    try:
        chunk = orjson.loads(model_stream.data_of(event))
    except orjson.JSONDecodeError:
        return {}
    return chunk if isinstance(chunk, dict) else {}


class UsageHider:
    """Takes the chunk of usage out of a stream whose client did not ask for it."""

    def __init__(self) -> None:
        self._reader = model_stream.EventReader()

    def feed(self, data: bytes, end_stream: bool) -> bytes:
        reader = self._reader
        if not reader.partial and data.endswith(b"\n\n") and b'_tokens"' not in data:
            return data
        kept = [event + b"\n\n" for event in reader.feed(data) if not _is_only_usage(event)]
        if end_stream or len(reader.partial) > _LONGEST_EVENT:
            kept.append(reader.partial)
            reader.partial = b""
        return b"".join(kept)


def _is_only_usage(event: bytes) -> bool:
    chunk = _chunk_of(event) if b'"usage"' in event else {}
    return bool(chunk.get("usage")) and not chunk.get("choices")


def count_usage(exchange: Exchange, model_id: str) -> None:
    request, count = exchange.request, exchange.recorder.count
    info, caller, fields = request.info, request.caller, request.info.log_fields or {}
    labels = (info.app, model_id, caller.label if caller else "")
    status = str(fields.get("stream_error", info.outcome))
    count(metrics.CALLER_REQUESTS.name, (*labels, status))
    for kind in ("input", "output", "cached"):
        if tokens := fields.get(f"{kind}_tokens"):
            count(metrics.CALLER_TOKENS.name, (*labels, kind), tokens)
            if kind in fields.get("estimated", ""):
                count(metrics.ESTIMATED_TOKENS.name, (*labels, kind), tokens)


class Reservation:
    """One request's part of its caller's tokens a minute.

    At admission the caller is charged for the prompt's estimate and the longest answer, so that
    requests that arrive together cannot all pass. At the end the real cost replaces that charge.
    """

    def __init__(
        self, caller: Caller, limit: Limit, prompt: int, fields: Mapping[str, Any] | None
    ) -> None:
        """Raises `Refusal` while the caller is in debt. With no `fields`, nothing is generated.

        Any balance above zero admits it, so that small requests cannot starve a large one.
        """
        if wait := limit.wait():
            message = f"{caller.title} is over its tokens per minute."
            raise Refusal(Failure(Reason.RATE_LIMITED, message, wait))
        self._limit = limit
        self._amount = min(prompt + _longest_answer(fields, limit), _MOST_MINUTES * limit.capacity)
        limit.charge(self._amount)

    def settle(self, used: int) -> None:
        self._limit.settle(self._amount, used)


def _longest_answer(fields: Mapping[str, Any] | None, limit: Limit) -> int:
    if fields is None:
        return 0
    usual = int(min(_USUAL_ANSWER, _MOST_OF_LIMIT * limit.capacity))
    bound = next(filter(None, (_count(fields.get(name)) for name in _ANSWER_BOUNDS)), usual)
    return bound * choice_count(fields)


def choice_count(fields: Mapping[str, Any]) -> int:
    return _count(fields.get("n")) or 1


def _count(value: Any) -> int:
    """Servers also take a number that is written as 100.0 or "100"."""
    try:
        return max(int(float(value)), 0)
    except (TypeError, ValueError, OverflowError):
        return 0
