"""The text at /metrics."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from prometheus_client import core, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from gateway.base.request import GRPC, HTTP, WEBSOCKET
from gateway.control.messages import Labels
from gateway.supervisor.admin.status import LINK_STATES, PENDING_REASONS, Overview
from gateway.supervisor.admin.traffic import Totals
from gateway.telemetry.metrics import METRICS

Plain = Mapping[str, Any]
Rows = Iterable[tuple[Sequence[str], float]]

_DEPLOYMENT = ("application", "deployment")
_HANDLE = "gateway"


def _family(kind: Any, name: str, text: str, labels: Labels, rows: Rows) -> core.Metric:
    family: core.GaugeMetricFamily | core.CounterMetricFamily = kind(name, text, labels=labels)
    for values, value in rows:
        family.add_metric(values, value)
    return family


_gauge = partial(_family, core.GaugeMetricFamily)
_counter = partial(_family, core.CounterMetricFamily)


class Exposition(Collector):
    """Copies the figures on the loop, so that a thread can do the slow part, `render`."""

    def __init__(self, overview: Overview, status: Plain, totals: Totals, own_ip: str) -> None:
        self._gauges = [
            *_serves_gauges(overview, status, own_ip),
            *_process_gauges(overview, status),
            *_cluster_gauges(overview),
            *_application_gauges(status),
        ]
        self._series: dict[str, list[tuple[Labels, Any]]] = {
            key: [(labels, (v.counts, v.sum)) for labels, v in series.items()]
            if METRICS[key].buckets
            else list(series.items())
            for key, series in totals.series.items()
        }
        router = (_HANDLE, overview.gateway_id)
        self._series["routed"] = [((*labels, *router), n) for labels, n in self._series["routed"]]

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[core.Metric]:
        yield from self._gauges
        for key, rows in self._series.items():
            name, text, labels, buckets = METRICS[key]
            if not buckets:
                yield _counter(name, text, labels, rows if rows or labels else [((), 0)])
                continue
            family = core.HistogramMetricFamily(name, text, labels=labels)
            bounds = [*map(floatToGoString, buckets), "+Inf"]
            for values, (counts, total) in rows:
                family.add_metric(values, list(zip(bounds, accumulate(counts), strict=True)), total)
            yield family


def _serves_gauges(overview: Overview, status: Plain, own_ip: str) -> Iterator[core.Metric]:
    """A gateway is no node and no actor, so its own id stands in for theirs."""
    ongoing = Counter[str]()
    for worker in overview.workers:
        ongoing.update(worker.ongoing)
    for name, count in (("http", ongoing[HTTP] + ongoing[WEBSOCKET]), ("grpc", ongoing[GRPC])):
        yield _gauge(
            f"ray_serve_num_ongoing_{name}_requests",
            "Requests that are open now.",
            ("node_id", "node_ip_address"),
            [((overview.gateway_id, own_ip), count)],
        )
    routers = {(*key, _HANDLE, overview.gateway_id): d for key, d in _linked(status).items()}
    yield _gauge(
        "ray_serve_deployment_queued_queries",
        "Requests that wait in this gateway for a replica.",
        (*_DEPLOYMENT, "handle", "actor_id"),
        [(key, deployment["queued"]) for key, deployment in routers.items()],
    )
    yield _gauge(
        "ray_serve_num_ongoing_requests_at_replicas",
        "This gateway's requests that are in replicas.",
        (*_DEPLOYMENT, "handle", "actor_id"),
        [(key, sum(r["ongoing"] for r in d["replicas"])) for key, d in routers.items()],
    )


def _process_gauges(overview: Overview, status: Plain) -> Iterator[core.Metric]:
    workers = overview.workers
    plain = {
        "gateway_ready": ("1 while /ready answers 200.", overview.ready),
        "gateway_bridge_connected": ("1 while a bridge is connected.", bool(overview.bridge)),
        "gateway_table_age_seconds": (
            "Since Serve's controller was last heard.",
            overview.contact_age,
        ),
        "gateway_warnings": ("How many warnings the status shows.", len(overview.warnings)),
        "gateway_connections": ("Open HTTP connections.", sum(w.connections for w in workers)),
        "gateway_workers": ("Workers that are serving.", len(workers)),
        "gateway_worker_busy_ratio": (
            "The busiest worker's share of time at work.",
            max((worker.busy for worker in workers), default=None),
        ),
        "gateway_worker_memory_bytes": (
            "The largest worker's resident memory.",
            max(filter(None, (worker.memory_bytes for worker in workers)), default=None),
        ),
    }
    for name, (text, value) in plain.items():
        yield _gauge(name, text, (), [] if value is None else [((), value)])
    yield _gauge(
        "gateway_config_pending",
        "1 for each reason why the configuration is not all in force.",
        ("reason",),
        [((reason,), reason in overview.pending) for reason in PENDING_REASONS],
    )
    yield _gauge("gateway_info", "Always 1.", ("version",), [((status["version"],), 1)])
    yield _counter(
        "gateway_worker_restarts_total", "Workers replaced.", (), [((), overview.worker_restarts)]
    )


def _cluster_gauges(overview: Overview) -> Iterator[core.Metric]:
    clusters = overview.clusters
    for name, text, values in (
        ("weight", "Its weight in the configuration.", [c.weight for c in clusters]),
        ("connected", "1 while a bridge is connected.", [bool(c.bridge) for c in clusters]),
        ("reachable", "1 while a bridge or a replica answers.", [c.reachable for c in clusters]),
    ):
        rows = [((c.name,), value) for c, value in zip(clusters, values, strict=True)]
        yield _gauge(f"gateway_cluster_{name}", text, ("cluster",), rows)


def _application_gauges(status: Plain) -> Iterator[core.Metric]:
    apps, deployments = status["applications"], _deployments(status)
    yield _gauge(
        "gateway_replicas",
        "Replicas, by the state of the link to them.",
        (*_DEPLOYMENT, "link"),
        [
            ((*key, state), sum(replica["link"] == state for replica in deployment["replicas"]))
            for key, deployment in _linked(status).items()
            for state in LINK_STATES
        ],
    )
    yield _gauge(
        "gateway_fallback",
        "1 for each application that goes through Serve's proxy.",
        ("application", "reason"),
        [((app["name"], app["fallback_reason"]), 1) for app in apps if app["via"] == "fallback"],
    )
    yield _gauge(
        "gateway_diagnosis",
        "1 for each cause of slowness that the status names.",
        ("application", "kind"),
        {(found["application"], found["kind"]): 1 for found in status["diagnoses"]}.items(),
    )
    yield _gauge(
        "gateway_application_state",
        "1 for Serve's present state of each application.",
        ("application", "state"),
        [((app["name"], app["state"]), 1) for app in apps if app["state"]],
    )
    yield _gauge(
        "gateway_deployment_state",
        "1 for Serve's present state of each deployment.",
        (*_DEPLOYMENT, "state"),
        [((*key, d["state"]), 1) for key, d in deployments.items() if d["state"]],
    )
    for name, field, text in (
        ("running_replicas", "running_replicas", "Replicas that run."),
        ("target_replicas", "target_replicas", "Replicas that Serve wants."),
        ("load", "load", "The mean number of requests in its replicas, from every caller."),
        ("capacity", "capacity", "The sum of its replicas' max_ongoing_requests."),
        ("time_ratio", "time_share", "Its share of its application's time."),
    ):
        rows = [(key, d[field]) for key, d in deployments.items() if d[field] is not None]
        yield _gauge(f"gateway_deployment_{name}", text, _DEPLOYMENT, rows)
    yield _gauge(
        "gateway_handle_time_ratio",
        "The share of an application's time that handle calls themselves take.",
        ("application",),
        [((a["name"],), share) for a in apps if (share := a["handle_time_share"]) is not None],
    )
    yield _counter(
        "gateway_handle_calls_total",
        "Handle calls of applications that have --link-handles, by their way.",
        (*_DEPLOYMENT, "callee_application", "callee", "via", "reason"),
        [
            ((*key, calls["application"], calls["deployment"], *way), count)
            for key, deployment in deployments.items()
            for calls in deployment["calls"]
            for way, count in _ways(calls)
        ],
    )


def _ways(calls: Plain) -> Iterator[tuple[Labels, int]]:
    if calls["carried"] or calls["not_carried"]:
        yield ("link", ""), calls["carried"]
    for reason, count in calls["not_carried"].items():
        yield ("serve", reason), count


def _linked(status: Plain) -> dict[tuple[str, str], Plain]:
    return {key: each for key, each in _deployments(status).items() if each["linked"]}


def _deployments(status: Plain) -> dict[tuple[str, str], Plain]:
    return {
        (app["name"], d["name"]): d for app in status["applications"] for d in app["deployments"]
    }
