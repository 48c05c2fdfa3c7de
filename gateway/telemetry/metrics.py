"""Every counter and histogram, under the key that `Recorder.count` and `observe` take."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from operator import add
from typing import NamedTuple

from gateway.control.messages import Labels


class Metric(NamedTuple):
    """A counter, or with `buckets` a histogram. `name` is exactly what Prometheus shows."""

    name: str
    help: str
    labels: Labels = ()
    buckets: Sequence[float] = ()

    @property
    def log_field(self) -> str:
        """A model timing's name in the access log, where it is in milliseconds."""
        return self.name.removeprefix("gen_ai_server_").replace("_seconds", "_ms")


class Histogram:
    """`counts` is not cumulative, and its last place is for values above every bound."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def add(self, counts: Sequence[int], total: float) -> None:
        self.counts = list(map(add, self.counts, counts))
        self.sum += total

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def mean(self) -> float | None:
        return self.sum / count if (count := self.count) else None

    def quantile(self, share: float) -> float | None:
        """Interpolated within its bucket, as Prometheus does."""
        rank = share * self.count
        if not rank:
            return None
        for (low, high), count in zip(pairwise((0, *self.bounds)), self.counts, strict=False):
            if rank <= count:
                return low + (high - low) * rank / count
            rank -= count
        return self.bounds[-1]


def fold(values: Sequence[float], bounds: Sequence[float]) -> tuple[list[int], float]:
    """Arguments for `Histogram.add`. Sorting keeps the work per value out of Python."""
    ordered = sorted(values)
    edges = (0, *(bisect_right(ordered, bound) for bound in bounds), len(ordered))
    return [high - low for low, high in pairwise(edges)], sum(ordered)


# The model metrics follow OpenTelemetry's `gen_ai` conventions, in Prometheus' spelling. Those have
# no prefill or decode metrics, so ours only follow their pattern. The counters are our own.

# The model is the base model. Clients choose adapters' names, which would make labels unbounded.
_MODEL = ("application", "gen_ai_operation_name", "gen_ai_request_model")
_WAITS = (0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 120)

REQUEST_DURATION = Metric(
    "gen_ai_server_request_duration_seconds",
    "From the request's arrival to the end of its answer. error_type is empty on success.",
    (*_MODEL, "error_type"),
    tuple(0.01 * 2**power for power in range(17)),
)
TIME_TO_FIRST_TOKEN = Metric(
    "gen_ai_server_time_to_first_token_seconds",
    "From a streamed request's arrival to its first token.",
    _MODEL,
    _WAITS,
)
TIME_PER_OUTPUT_TOKEN = Metric(
    "gen_ai_server_time_per_output_token_seconds",
    "A complete stream's mean time per token after the first.",
    _MODEL,
    (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5),
)
TOKEN_USAGE = Metric(
    "gen_ai_client_token_usage",
    "Tokens per request. gen_ai_token_type is input or output.",
    (*_MODEL, "gen_ai_token_type"),
    tuple(4**power for power in range(11)),
)
PREFILL_DURATION = Metric(
    "gen_ai_server_prefill_duration_seconds",
    "From the call to prefill to its answer, with any wait for a prefill replica.",
    _MODEL,
    _WAITS,
)
PREFILL_START_TO_FIRST_TOKEN = Metric(
    "gen_ai_server_prefill_start_to_first_token_seconds",
    "From the call to prefill to the stream's first token.",
    _MODEL,
    _WAITS,
)
DECODE_START_TO_FIRST_TOKEN = Metric(
    "gen_ai_server_decode_start_to_first_token_seconds",
    "From the call to decode to the stream's first token: queueing, KV transfer and one step.",
    _MODEL,
    _WAITS,
)
CALLER_REQUESTS = Metric(
    "gateway_model_requests_total",
    "Requests for a model that have ended, by caller.",
    ("application", "model", "caller", "status_code"),
)
CALLER_TOKENS = Metric(
    "gateway_model_tokens_total",
    "Tokens by caller. type is input, output, or cached, which is a part of input.",
    ("application", "model", "caller", "type"),
)
ESTIMATED_TOKENS = Metric(
    "gateway_model_estimated_tokens_total",
    "The part of gateway_model_tokens_total that no model reported, and the gateway estimated.",
    ("application", "model", "caller", "type"),
)
FAILOVERS = Metric(
    "gateway_model_fallbacks_total",
    "Requests that this model failed, and that went on to their alias's next model.",
    ("application", "model"),
)
LEFT_OUT = Metric(
    "gateway_model_left_out_total",
    "Parts of requests that the translation to chat left out. kind is field, tool or content.",
    ("application", "model", "kind"),
)

MODEL_METRICS = (
    CALLER_REQUESTS,
    CALLER_TOKENS,
    ESTIMATED_TOKENS,
    FAILOVERS,
    LEFT_OUT,
    REQUEST_DURATION,
    TIME_TO_FIRST_TOKEN,
    TIME_PER_OUTPUT_TOKEN,
    TOKEN_USAGE,
    PREFILL_DURATION,
    PREFILL_START_TO_FIRST_TOKEN,
    DECODE_START_TO_FIRST_TOKEN,
)

# These must be Serve's own buckets, or a quantile over proxies and gateways would be wrong.
_SERVE_MS = (
    *(1, 2, 5, 10, 20, 50, 100, 200, 300, 400, 500),
    *(1000, 2000, 5000, 10_000, 60_000, 120_000, 300_000, 600_000),
)
_SECONDS = (
    *(0.0001, 0.00025, 0.0005, 0.00075, 0.001, 0.0015, 0.002, 0.003, 0.004, 0.005, 0.0075),
    *(0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1, 1.5, 2.5, 5, 10, 30, 60, 300),
)
_APP = ("application",)


def _serve_metrics(protocol: str) -> dict[str, Metric]:
    answered = ("application", "route", "method", "status_code")
    failed = ("application", "route", "method", "error_code")
    return {
        f"{protocol}_requests": Metric(
            f"ray_serve_num_{protocol}_requests_total", "Requests that have ended.", answered
        ),
        f"{protocol}_latency": Metric(
            f"ray_serve_{protocol}_request_latency_ms",
            "From a request's head to its response's end.",
            answered,
            _SERVE_MS,
        ),
        f"{protocol}_errors": Metric(
            f"ray_serve_num_{protocol}_error_requests_total",
            "Requests that ended in an error.",
            failed,
        ),
        f"{protocol}_deployment_errors": Metric(
            f"ray_serve_num_deployment_{protocol}_error_requests_total",
            "Requests that ended in an error, by deployment.",
            (*failed, "deployment"),
        ),
    }


METRICS: dict[str, Metric] = {
    **_serve_metrics("http"),
    **_serve_metrics("grpc"),
    "routed": Metric(
        "ray_serve_num_router_requests_total",
        "Requests that reached a replica over the link.",
        ("application", "deployment", "route", "handle", "actor_id"),  # /metrics adds the last two
    ),
    "total": Metric("gateway_request_seconds", "A request's whole time.", _APP, _SECONDS),
    "queue": Metric("gateway_queue_wait_seconds", "The wait for a replica.", _APP, _SECONDS),
    "replica": Metric("gateway_replica_seconds", "The time in the replica.", _APP, _SECONDS),
    "overhead": Metric(
        "gateway_overhead_seconds", "The rest: the gateway and the network.", _APP, _SECONDS
    ),
    "refusals": Metric(
        "gateway_refusals_total",
        "Requests that the gateway itself ended.",
        ("application", "reason"),
    ),
    "retries": Metric(
        "gateway_retries_total", "Requests sent to a replica again.", ("application", "reason")
    ),
    "cluster_requests": Metric(
        "gateway_cluster_requests_total",
        "Requests that have ended, by the cluster that had them last.",
        ("application", "cluster", "status_code"),
    ),
    "ejections": Metric(
        "gateway_ejections_total",
        "Times that a worker took a replica out of the rotation.",
        ("application", "deployment", "reason"),
    ),
    "mirrors_dropped": Metric(
        "gateway_mirrors_dropped_total", "Copies not sent, as too many were open.", _APP
    ),
    "plugin_events": Metric(
        "gateway_plugin_events_total", "What plug-ins count.", ("application", "plugin", "event")
    ),
    "loop_lag": Metric(
        "gateway_event_loop_lag_seconds", "How late the workers' timers fire.", (), _SECONDS
    ),
    "log_dropped": Metric(
        "gateway_access_log_dropped_total", "Access log lines that could not be written."
    ),
    **{metric.name: metric for metric in MODEL_METRICS},
}
