"""The names of the model metrics: OpenTelemetry's `gen_ai` conventions, in Prometheus' spelling.

The conventions have no prefill or decode metrics, so those three only follow their pattern.
The counters are the gateway's own.
"""

from typing import NamedTuple


class LlmMetric(NamedTuple):
    name: str
    help: str
    labels: tuple[str, ...]
    buckets: tuple[float, ...] = ()  # a counter has none

    @property
    def log_field(self) -> str:
        """A timing's name in the access log, where it is in milliseconds."""
        return self.name.removeprefix("gen_ai_server_").replace("_seconds", "_ms")


# The model is the base model. Clients choose adapters' names, which would make labels unbounded.
_LABELS = ("application", "gen_ai_operation_name", "gen_ai_request_model")
_WAITS = (0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 120)

REQUEST_DURATION = LlmMetric(
    "gen_ai_server_request_duration_seconds",
    "From the request's arrival to the end of its answer. error_type is empty on success.",
    (*_LABELS, "error_type"),
    tuple(0.01 * 2**power for power in range(17)),
)
TIME_TO_FIRST_TOKEN = LlmMetric(
    "gen_ai_server_time_to_first_token_seconds",
    "From a streamed request's arrival to its first token.",
    _LABELS,
    _WAITS,
)
TIME_PER_OUTPUT_TOKEN = LlmMetric(
    "gen_ai_server_time_per_output_token_seconds",
    "A complete stream's mean time per token after the first.",
    _LABELS,
    (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5),
)
TOKEN_USAGE = LlmMetric(
    "gen_ai_client_token_usage",
    "Tokens per request. gen_ai_token_type is input or output.",
    (*_LABELS, "gen_ai_token_type"),
    tuple(4**power for power in range(11)),
)
PREFILL_DURATION = LlmMetric(
    "gen_ai_server_prefill_duration_seconds",
    "From the call to prefill to its answer, with any wait for a prefill replica.",
    _LABELS,
    _WAITS,
)
PREFILL_START_TO_FIRST_TOKEN = LlmMetric(
    "gen_ai_server_prefill_start_to_first_token_seconds",
    "From the call to prefill to the stream's first token.",
    _LABELS,
    _WAITS,
)
DECODE_START_TO_FIRST_TOKEN = LlmMetric(
    "gen_ai_server_decode_start_to_first_token_seconds",
    "From the call to decode to the stream's first token: queueing, KV transfer and one step.",
    _LABELS,
    _WAITS,
)
CALLER_REQUESTS = LlmMetric(
    "gateway_model_requests_total",
    "Requests for a model that have ended, by caller.",
    ("application", "model", "caller", "status_code"),
)
CALLER_TOKENS = LlmMetric(
    "gateway_model_tokens_total",
    "Tokens by caller. type is input, output, or cached, which is a part of input.",
    ("application", "model", "caller", "type"),
)
FAILOVERS = LlmMetric(
    "gateway_model_fallbacks_total",
    "Requests that this model failed, and that went on to their alias's next model.",
    ("application", "model"),
)

METRICS = (
    CALLER_REQUESTS,
    CALLER_TOKENS,
    FAILOVERS,
    REQUEST_DURATION,
    TIME_TO_FIRST_TOKEN,
    TIME_PER_OUTPUT_TOKEN,
    TOKEN_USAGE,
    PREFILL_DURATION,
    PREFILL_START_TO_FIRST_TOKEN,
    DECODE_START_TO_FIRST_TOKEN,
)
