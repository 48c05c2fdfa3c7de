"""The document at /status. The page, `gateway status` and the gauges all come from it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from statistics import fmean
from typing import Any, NamedTuple

from gateway import __version__
from gateway.base import addresses
from gateway.config.schema import Config
from gateway.control.messages import FailedRequest, LinkState, WorkerState
from gateway.control.records import (
    RUNNING,
    UNHEALTHY,
    Activity,
    DeploymentKey,
    DeploymentState,
    HandleCalls,
    ReplicaRecord,
    Snapshot,
)
from gateway.supervisor.admin import diagnoses
from gateway.supervisor.admin.traffic import (
    ERROR_KINDS,
    ERROR_METRICS,
    Totals,
    Traffic,
    count_errors,
    milliseconds,
)

# If workers see a replica's link in different states, the one that is later here is shown.
LINK_STATES = ("idle", "open", "unreachable", "stopping")
_VITALS = ("load", "cpu", "blocked", "starved", "node_cpu")

Plain = dict[str, Any]
Shares = Mapping[DeploymentKey, float]  # of an application's time
Stats = Mapping[str, float]  # one replica's; see `agent/stats.py`

# The time in a short call is added up when it ends. A longer call may span the whole window, so
# its time is taken from the replica's load.
_SHORT_CALL_SECONDS = 0.1
# Why the gateway is not running exactly as its files say.
PENDING_REASONS = ("refused", "restart", "unfinished", "certificate", "misnamed")


class ClusterOverview(NamedTuple):
    name: str
    weight: float
    bridge: str | None
    contact_age: float | None
    reachable: bool
    table: Snapshot


@dataclass(frozen=True)
class Overview:
    """What the control plane tells the admin port about the gateway."""

    gateway_id: str
    ready: bool
    draining: bool
    bridge: str | None  # the address of the bridge that is connected now
    contact_age: float | None  # seconds since the controller was last heard, through any bridge
    table: Snapshot
    fallbacks: Mapping[str, str]  # why, by application
    warnings: list[str]
    worker_restarts: int
    workers: list[WorkerState]
    config: Config = field(default_factory=Config)
    pending: Sequence[str] = ()  # which of `PENDING_REASONS` hold; each has a warning too
    loosened: Sequence[str] = ()  # the guards that the last reload removed or widened
    clusters: Sequence[ClusterOverview] = ()  # if they are named; `table` is then their union


def load_of(activity: Activity) -> float:
    """The mean number of requests in a deployment, scaled up from the sampled replicas."""
    sample = activity.sample
    return sum(each.stats.get("load", 0) for each in sample) * activity.replicas / len(sample)


def time_in(activity: Activity) -> float:
    """The time in a deployment's replicas, including their wait for other deployments."""
    is_short = 0 < activity.busy < _SHORT_CALL_SECONDS * activity.per_second
    return activity.busy if is_short else load_of(activity)


class CallTime(NamedTuple):
    whole: float  # as the caller sees it
    for_slot: float  # the callee was full, or had no replica
    overhead: float  # neither in the callee nor waiting for it


class TimeShares:
    """Divides an application's time among its deployments and the handle calls between them.

    Every time here is in seconds per second, which is also a mean number of open calls. A
    deployment's own time is the time in its replicas, less its wait for the calls that it makes.
    A call's overhead is what the caller waits beyond the callee's time and the wait for a slot.
    """

    def __init__(self, activity: Mapping[DeploymentKey, Activity]) -> None:
        self._activity = activity
        self._inbound: defaultdict[DeploymentKey, list[HandleCalls]] = defaultdict(list)
        for each in activity.values():
            for calls in each.calls:
                self._inbound[calls.callee].append(calls)

    def of_calls(self, calls: HandleCalls) -> CallTime:
        callee = self._activity.get(calls.callee)
        if callee is None:
            return CallTime(calls.open, calls.queued, 0.0)
        inbound = self._inbound[calls.callee]
        part = calls.per_second / (sum(each.per_second for each in inbound) or 1)
        # Callers' methods may differ in length, so only their sum can be compared with the callee.
        sent = sum(each.open - each.queued for each in inbound)
        transit = max(sent - time_in(callee), 0.0) * part
        # Serve can be set not to count a handle's running calls.
        whole = calls.open if sent > 0 else calls.queued + time_in(callee) * part
        if any(r.stats.get("load", 0) >= diagnoses.SLOTS_FULL * r.capacity for r in callee.sample):
            return CallTime(whole, calls.queued, transit)
        return CallTime(whole, 0.0, transit + calls.queued)

    def queued_for(self, key: DeploymentKey) -> float:
        """The time that handle calls wait for one of this deployment's slots."""
        return sum(self.of_calls(calls).for_slot for calls in self._inbound.get(key, ()))

    def own(self, key: DeploymentKey) -> float:
        """The time in its own code. It comes out too low if it makes calls concurrently."""
        activity = self._activity.get(key)
        if activity is None:
            return 0.0
        return max(time_in(activity) - sum(self.of_calls(c).whole for c in activity.calls), 0.0)

    def divide(self, keys: Iterable[DeploymentKey]) -> tuple[Shares, float]:
        """The shares of these deployments and their callees, and the share of the handles.

        Empty, and 0, if no time was spent.
        """
        times = {key: self.own(key) + self.queued_for(key) for key in keys}
        foreign: defaultdict[DeploymentKey, float] = defaultdict(float)
        overhead = 0.0
        for key in times.keys() & self._activity.keys():
            for calls in self._activity[key].calls:
                time = self.of_calls(calls)
                overhead += time.overhead
                if calls.callee not in times:
                    foreign[calls.callee] += max(time.whole - time.overhead, 0.0)
        times |= foreign
        whole = sum(times.values()) + overhead
        if whole <= 0:
            return {}, 0.0
        return {key: time / whole for key, time in times.items()}, overhead / whole


class Deployments:
    """Joins what workers know of the deployments that they call with what the bridge samples."""

    def __init__(self, overview: Overview) -> None:
        self._table = table = overview.table
        # Without a bridge the last table stays in force, but its measurements are out of date.
        self._activity = table.activity if overview.bridge else {}
        self._times = TimeShares(self._activity)
        self._queued = Counter[DeploymentKey]()
        for worker in overview.workers:
            self._queued.update(dict(worker.queued))
        self._replicas: defaultdict[DeploymentKey, list[Plain]] = defaultdict(list)
        self._stats: defaultdict[DeploymentKey, list[Stats]] = defaultdict(list)
        homes = {id: cluster for cluster in overview.clusters for id in cluster.table.replicas}
        self._lost = {id for id, cluster in homes.items() if not cluster.reachable}
        for id, record in sorted(table.replicas.items()):
            links = [worker.links[id] for worker in overview.workers if id in worker.links]
            stats = next((link.stats for link in links if link.stats), None)
            replica = _replica(id, record, links, stats)
            if id in homes:
                replica["cluster"] = homes[id].name
            if id in self._lost:
                # A worker that has not tried the replica since would still call its link idle.
                replica |= {"link": "unreachable", "vitals": None}
            elif stats:
                self._stats[record.deployment].append(stats)
            self._replicas[record.deployment].append(replica)
        # Each application's deployments, beginning with those that the gateway calls.
        self._keys: defaultdict[str, list[DeploymentKey]] = defaultdict(list)
        every = {(name, each) for name, app in table.states.items() for each in app.deployments}
        for key in (*sorted(table.deployments), *sorted(every - table.deployments.keys())):
            self._keys[key[0]].append(key)

    def of(self, app: str, traffic: Traffic) -> Plain:
        """The application's `deployments` and `handle_time_share`."""
        keys = self._keys[app]
        shares, handles = self._times.divide(keys)
        deployments = [self._deployment(key, shares) for key in keys]
        if len(keys) == 1 and keys[0] not in self._activity:
            deployments[0] |= _alone(traffic)
        return {
            "handle_time_share": round(handles, 3) if shares else None,
            "deployments": deployments,
        }

    def _deployment(self, key: DeploymentKey, shares: Shares) -> Plain:
        app = self._table.states.get(key[0])
        state = app.deployments.get(key[1]) if app else None
        replicas = self._replicas[key]
        serving = [replica for replica in replicas if replica["id"] not in self._lost]
        heard = [replica["vitals"]["load"] for replica in replicas if replica["vitals"]]
        entry = {
            "name": key[1],
            "linked": key in self._table.deployments,
            "state": state and state.state,
            "message": state.message if state else "",
            "running_replicas": state.running if state else len(serving),
            "target_replicas": state and state.target,
            "queued": self._queued[key],
            "handle_queued": round(self._times.queued_for(key), 3),
            "time_share": _rounded(shares.get(key)),
            "load": round(sum(heard), 3) if heard else None,
            "capacity": sum(replica["capacity"] for replica in serving) or None,
            **dict.fromkeys(("requests_per_second", "errors_per_second", "mean_ms", "own_ms")),
            "replicas": replicas,
            "sampled_replicas": [],
            "calls": self._calls(key, state, shares),
        }
        activity = self._activity.get(key)
        if activity is None:
            return entry | _decorators(self._stats[key])
        readings = self._stats[key] or [replica.stats for replica in activity.sample]
        return entry | self._measured(key, activity) | _decorators(readings)

    def _measured(self, key: DeploymentKey, activity: Activity) -> Plain:
        """The bridge's figures replace this gateway's, because they cover every caller."""
        return {
            "load": round(load_of(activity), 3),
            "capacity": activity.sample[0].capacity * activity.replicas,
            "requests_per_second": round(activity.per_second, 2),
            "errors_per_second": round(activity.errors_per_second, 2),
            "mean_ms": _ms_each(time_in(activity), activity.per_second),
            "own_ms": _ms_each(self._times.own(key), activity.per_second),
            "sampled_replicas": [
                {"id": r.id, "host": r.host, "capacity": r.capacity, "vitals": _vitals(r.stats)}
                for r in activity.sample
            ],
        }

    def _calls(
        self, key: DeploymentKey, state: DeploymentState | None, shares: Shares
    ) -> list[Plain]:
        activity = self._activity.get(key)
        by_callee = {callee: HandleCalls(callee) for callee in (state.callees if state else ())}
        by_callee |= {calls.callee: calls for calls in (activity.calls if activity else ())}
        entries = []
        for callee, calls in sorted(by_callee.items()):
            time = self._times.of_calls(calls)
            entries.append(
                {
                    "application": callee[0],
                    "deployment": callee[1],
                    "per_second": round(calls.per_second, 2),
                    "carried_per_second": round(calls.carried_per_second, 2),
                    "mean_ms": _ms_each(time.whole, calls.per_second),
                    "overhead_ms": _ms_each(time.overhead, calls.per_second),
                    "time_share": _rounded(shares.get(callee)),
                    "carried": calls.carried,
                    "not_carried": calls.not_carried,
                    "unreachable": calls.unreachable or None,
                }
            )
        return entries


def _decorators(readings: Sequence[Stats]) -> Plain:
    """A deployment's `batches` and `multiplexed`, from the stats of its replicas."""
    figures = defaultdict[str, list[float]](list)
    for stats in readings:
        for name, figure in stats.items():
            figures[name].append(figure)
    methods = [name.partition(" ")[2] for name in figures if name.startswith("batch_mean ")]
    batches = [
        {
            "method": method,
            "mean_size": round(fmean(figures[f"batch_mean {method}"]), 1),
            "largest_size": max(figures[f"batch_largest {method}"]),
            "max_batch_size": max(figures[f"batch_limit {method}"]),
        }
        for method in sorted(methods)
    ]
    models, evictions = sum(figures["models"]), sum(figures["model_evictions"])
    multiplexed = {
        "models": models,
        "capacity": sum(figures["model_limit"]),
        "loads": models + evictions,
        "evictions": evictions,
    }
    return {"batches": batches, "multiplexed": multiplexed if figures["models"] else None}


def _alone(traffic: Traffic) -> Plain:
    """The bridge does not sample an application of one deployment, so use our own figures."""
    ms = milliseconds(traffic.phases["replica"].mean)
    return {
        "requests_per_second": round(traffic.requests / traffic.seconds, 2),
        "errors_per_second": round(traffic.server_errors / traffic.seconds, 2),
        "mean_ms": ms,
        "own_ms": ms,
        "time_share": None if ms is None else 1.0,
    }


def _replica(id: str, record: ReplicaRecord, links: list[LinkState], stats: Stats | None) -> Plain:
    return {
        "id": id,
        "host": record.host,
        "link": max((link.state for link in links), key=LINK_STATES.index, default="idle"),
        "ejected": next(filter(None, (link.ejected for link in links)), None),
        "ongoing": sum(link.ongoing for link in links),
        "capacity": record.capacity,
        "models": list(record.models),
        "vitals": stats and _vitals(stats),
    }


def _vitals(stats: Stats) -> dict[str, float]:
    return {name: round(stats.get(name, 0), 3) for name in _VITALS}


def _ms_each(seconds_per_second: float, calls_per_second: float) -> float | None:
    return milliseconds(seconds_per_second / calls_per_second) if calls_per_second else None


def _rounded(figure: float | None) -> float | None:
    return None if figure is None else round(figure, 3)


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
    return {
        "id": overview.gateway_id,
        "version": __version__,
        "ready": overview.ready,
        "draining": overview.draining,
        "bridge": overview.bridge,
        "table_age_seconds": _rounded(overview.contact_age),
        "warnings": overview.warnings,
        "config": {"pending": list(overview.pending), "loosened": list(overview.loosened)},
        "diagnoses": diagnoses.find(applications, workers, recent),
        "worker_restarts": overview.worker_restarts,
        "workers": workers,
        "applications": applications,
    } | ({"clusters": _clusters(overview, totals)} if overview.clusters else {})


def _clusters(overview: Overview, totals: Totals) -> list[Plain]:
    requests = Counter[tuple[str, str]]()
    for (app, name, _), count in totals.series["cluster_requests"].items():
        requests[name, app] += count
    entries = []
    for cluster in overview.clusters:
        table = cluster.table
        replicas = Counter(replica.deployment[0] for replica in table.replicas.values())
        apps = [
            {
                "name": name,
                "state": table.states[name].state if name in table.states else None,
                "replicas": replicas[name] if cluster.reachable else 0,
                "requests": requests[cluster.name, name],
            }
            for name in sorted(table.apps.keys() | table.states.keys())
        ]
        entries.append(
            {
                "name": cluster.name,
                "weight": cluster.weight,
                "bridge": cluster.bridge,
                "table_age_seconds": _rounded(cluster.contact_age),
                "reachable": cluster.reachable,
                "ray": table.options.ray if table.options else None,
                "applications": apps,
            }
        )
    return entries


def _applications(overview: Overview, totals: Totals, recent: Mapping[str, Traffic]) -> list[Plain]:
    table, deployments = overview.table, Deployments(overview)
    requests = totals.by_application("http_requests", "grpc_requests")
    errors = count_errors(each for name in ERROR_METRICS for each in totals.series[name].items())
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
                **_error_counts(errors.get(name) or Counter()),
                "failing": diagnoses.is_failing(traffic),
                "last_errors": [_failed(table, e) for e in totals.last_errors.get(name, ())][::-1],
                "recent": _summary(traffic),
                **deployments.of(name, traffic),
            }
        )
    return entries


def _identity(overview: Overview, name: str) -> Plain:
    """An application has no record until it has a route, and no state until Serve reports one."""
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
    for each in overview.clusters or (overview,):
        is_local = each.bridge is None or addresses.is_loopback(addresses.split(each.bridge)[0])
        if each.table.options and each.table.options.proxy.reachable_hosts(is_local):
            return True
    return False


def _error_counts(errors: Counter[str]) -> dict[str, int]:
    return {"errors": errors.total(), **{kind: errors[kind] for kind in ERROR_KINDS}}


def _failed(table: Snapshot, error: FailedRequest) -> Plain:
    log = None
    if replica := table.replicas.get(error.replica):
        app, deployment = replica.deployment
        log = f"logs/serve/replica_{app}_{deployment}_{error.replica}.log on {replica.host}"
    return {
        "time": datetime.fromtimestamp(error.time, timezone.utc).isoformat(timespec="seconds"),
        "request_id": error.request_id,
        "status": error.status,
        "replica": error.replica or None,
        "exception": error.exception or None,
        "reason": error.reason or None,
        "log": log,
    }


def _summary(traffic: Traffic) -> Plain:
    phases = traffic.phases
    counts = {"requests": traffic.requests, **_error_counts(traffic.errors)}
    return {
        **{f"{name}_per_second": round(n / traffic.seconds, 2) for name, n in counts.items()},
        "p50_ms": milliseconds(phases["total"].quantile(0.5)),
        "p99_ms": milliseconds(phases["total"].quantile(0.99)),
        "queue_ms": milliseconds(phases["queue"].mean),
        "replica_ms": milliseconds(phases["replica"].mean),
        "overhead_ms": milliseconds(phases["overhead"].mean),
    }
