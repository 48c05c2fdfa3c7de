"""Every counter and histogram, under the key that `Recorder.count` and `observe` take."""

from gateway.telemetry import llm_metrics as llm_metrics
from gateway.telemetry.metric import Metric

# Exactly Serve's, or quantiles would be wrong over a proxy and a gateway together.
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


def _serves_own(protocol: str) -> dict[str, Metric]:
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
    **_serves_own("http"),
    **_serves_own("grpc"),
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
    **{m.name: Metric(m.name, m.help, m.labels, m.buckets) for m in llm_metrics.METRICS},
}
