"""The document at /status. The page, `gateway status` and the gauges all come from it."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from gateway import __version__
from gateway.admin import diagnoses
from gateway.admin.overview import Overview
from gateway.admin.recent import Traffic
from gateway.admin.totals import Totals
from gateway.control.child_messages import LinkState
from gateway.control.records import ReplicaRecord

# Where workers differ about a link, the later state is shown.
LINK_STATES = ("idle", "open", "unreachable", "stopping")
_STATS = ("load", "cpu", "blocked", "starved", "node_cpu")

Plain = dict[str, Any]


def build(overview: Overview, totals: Totals, recent: Mapping[str, Traffic]) -> Plain:
    deployments = _deployments(overview)
    requests = totals.by_application("http_requests", "grpc_requests")
    errors = totals.by_application("http_errors", "grpc_errors")
    applications = [
        {
            "name": name,
            "route": app.route,
            "via": "fallback" if name in overview.fallbacks else "link",
            "fallback_reason": overview.fallbacks.get(name),
            "requests": requests[name],
            "errors": errors[name],
            "recent": _summary(recent.get(name) or Traffic()),
            "deployments": deployments[name],
        }
        for name, app in sorted(overview.table.apps.items())
    ]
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
        "diagnoses": diagnoses.find(applications, workers, recent),
        "worker_restarts": overview.worker_restarts,
        "workers": workers,
        "applications": applications,
    }


def _summary(traffic: Traffic) -> Plain:
    phases = traffic.phases
    seconds = {
        "p50_ms": phases["total"].quantile(0.5),
        "p99_ms": phases["total"].quantile(0.99),
        "queue_ms": phases["queue"].mean,
        "replica_ms": phases["replica"].mean,
        "overhead_ms": phases["overhead"].mean,
    }
    return {
        "requests_per_second": round(traffic.requests / traffic.seconds, 2),
        "errors_per_second": round(traffic.errors / traffic.seconds, 2),
        **{name: None if s is None else round(s * 1000, 3) for name, s in seconds.items()},
    }


def _deployments(overview: Overview) -> defaultdict[str, list[Plain]]:
    queued = Counter[tuple[str, str]]()
    for worker in overview.workers:
        queued.update(dict(worker.queued))
    replicas = defaultdict(list)
    for replica_id, record in sorted(overview.table.replicas.items()):
        links = [w.links[replica_id] for w in overview.workers if replica_id in w.links]
        replicas[record.deployment].append(_replica(replica_id, record, links))
    by_app = defaultdict(list)
    for key in sorted(overview.table.deployments):
        by_app[key[0]].append({"name": key[1], "queued": queued[key], "replicas": replicas[key]})
    return by_app


def _replica(replica_id: str, record: ReplicaRecord, links: list[LinkState]) -> Plain:
    stats = next((link.stats for link in links if link.stats), None)
    return {
        "id": replica_id,
        "host": record.host,
        "link": max((link.state for link in links), key=LINK_STATES.index, default="idle"),
        "ongoing": sum(link.ongoing for link in links),
        "capacity": record.capacity,
        "vitals": stats and {name: round(stats.get(name, 0), 3) for name in _STATS},
    }
