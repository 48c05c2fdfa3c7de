"""The document at /status. The page, `gateway status` and the gauges all come from it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from gateway import __version__
from gateway.base import addresses
from gateway.control.records import RUNNING, UNHEALTHY
from gateway.supervisor.admin import diagnoses
from gateway.supervisor.admin import traffic as faults
from gateway.supervisor.admin.deployments import Deployments, Overview
from gateway.supervisor.admin.traffic import Totals, Traffic

Plain = dict[str, Any]


def build(overview: Overview, totals: Totals, recent: Mapping[str, Traffic]) -> Plain:
    applications = _applications(overview, totals, recent)
    workers = [
        {
            "pid": worker.pid,
            "busy": round(worker.busy, 3),
            "memory_bytes": worker.memory_bytes,
            "connections": worker.connections,
            "ongoing": sum(worker.ongoing.values()),
        }
        for worker in overview.workers
    ]
    age = overview.contact_age
    return {
        "id": overview.gateway_id,
        "version": __version__,
        "ready": overview.ready,
        "draining": overview.draining,
        "bridge": overview.bridge,
        "table_age_seconds": None if age is None else round(age, 3),
        "warnings": overview.warnings,
        "config": {"pending": list(overview.pending), "loosened": list(overview.loosened)},
        "diagnoses": diagnoses.find(applications, workers, recent),
        "worker_restarts": overview.worker_restarts,
        "workers": workers,
        "applications": applications,
    }


def _applications(overview: Overview, totals: Totals, recent: Mapping[str, Traffic]) -> list[Plain]:
    table, deployments = overview.table, Deployments(overview)
    requests = totals.by_application("http_requests", "grpc_requests")
    errors = totals.by_application(*faults.ERROR_METRICS)
    client_errors = Counter[str]()
    for metric in faults.ERROR_METRICS:
        for labels, count in totals.series[metric].items():
            client_errors[labels[0]] += count * faults.is_clients(labels)
    entries = []
    for name in sorted(table.apps.keys() | table.states.keys()):
        traffic, config = recent.get(name) or Traffic(), overview.config.app(name)
        entries.append(
            {
                "name": name,
                **_identity(overview, name),
                "split": config.split,
                "mirror": config.mirror,
                "requests": requests[name],
                "errors": errors[name],
                "client_errors": client_errors[name],
                "server_errors": errors[name] - client_errors[name],
                "recent": _summary(traffic),
                **deployments.of(name, traffic),
            }
        )
    return entries


def _identity(overview: Overview, name: str) -> Plain:
    """An application has no record until it has a route, and an older bridge sends no state."""
    app, state = overview.table.apps.get(name), overview.table.states.get(name)
    known = app or state
    assert known is not None
    condition, message = (state.state, state.message) if state else (None, "")
    if condition == RUNNING and name in overview.fallbacks and not _reaches_proxy(overview):
        condition = UNHEALTHY
        message = "Its requests get 503: they need Serve's proxy, which is off or out of reach."
    return {
        "route": known.route or "",
        "ingress": known.ingress,
        "via": "none" if app is None else "fallback" if name in overview.fallbacks else "link",
        "fallback_reason": overview.fallbacks.get(name),
        "state": condition,
        "message": message,
    }


def _reaches_proxy(overview: Overview) -> bool:
    options, bridge = overview.table.options, overview.bridge
    bridge_is_local = bridge is None or addresses.is_loopback(bridge.rpartition(":")[0].strip("[]"))
    return options is not None and bool(options.proxy.reachable_hosts(bridge_is_local))


def _summary(traffic: Traffic) -> Plain:
    phases = traffic.phases
    counts = {
        "requests": traffic.requests,
        "errors": traffic.errors,
        "client_errors": traffic.client_errors,
        "server_errors": traffic.server_errors,
    }
    seconds = {
        "p50_ms": phases["total"].quantile(0.5),
        "p99_ms": phases["total"].quantile(0.99),
        "queue_ms": phases["queue"].mean,
        "replica_ms": phases["replica"].mean,
        "overhead_ms": phases["overhead"].mean,
    }
    return {
        **{f"{name}_per_second": round(n / traffic.seconds, 2) for name, n in counts.items()},
        **{name: None if s is None else round(s * 1000, 3) for name, s in seconds.items()},
    }
