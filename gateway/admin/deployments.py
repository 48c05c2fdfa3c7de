"""The deployments in the status: what workers know of those they call, and the bridge of all."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from gateway.admin.overview import Overview
from gateway.admin.recent import Traffic
from gateway.admin.time_shares import TimeShares, load_of, time_in
from gateway.control.child_messages import LinkState
from gateway.control.observations import DeploymentState, HandleCalls
from gateway.control.records import DeploymentKey, ReplicaRecord

# Where workers differ about a link, the later state is shown.
LINK_STATES = ("idle", "open", "unreachable", "stopping")
_STATS = ("load", "cpu", "blocked", "starved", "node_cpu")

Plain = dict[str, Any]


class Deployments:
    def __init__(self, overview: Overview) -> None:
        self._table = table = overview.table
        # The last table stays in force without a bridge, but its last seconds would mislead.
        self._activity = table.activity if overview.bridge else {}
        self._times = TimeShares(self._activity)
        self._queued = Counter[DeploymentKey]()
        for worker in overview.workers:
            self._queued.update(dict(worker.queued))
        self._replicas: defaultdict[DeploymentKey, list[Plain]] = defaultdict(list)
        for replica_id, record in sorted(table.replicas.items()):
            links = [w.links[replica_id] for w in overview.workers if replica_id in w.links]
            self._replicas[record.deployment].append(_replica(replica_id, record, links))
        # Those that the gateway calls come first.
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

    def _deployment(self, key: DeploymentKey, shares: Mapping[DeploymentKey, float]) -> Plain:
        app = self._table.states.get(key[0])
        state = app.deployments.get(key[1]) if app else None
        replicas = self._replicas[key]
        heard = [replica["vitals"]["load"] for replica in replicas if replica["vitals"]]
        return {
            "name": key[1],
            "linked": key in self._table.deployments,
            "state": state and state.state,
            "message": state.message if state else "",
            "running_replicas": state.running if state else len(replicas),
            "target_replicas": state and state.target,
            "queued": self._queued[key],
            "handle_queued": round(self._times.queued_for(key), 3),
            "time_share": _rounded(shares.get(key)),
            "load": round(sum(heard), 3) if heard else None,
            "capacity": sum(replica["capacity"] for replica in replicas) or None,
            **dict.fromkeys(("requests_per_second", "errors_per_second", "mean_ms", "own_ms")),
            "replicas": replicas,
            "sampled_replicas": [],
            "calls": self._calls(key, state, shares),
        } | self._measured(key)

    def _measured(self, key: DeploymentKey) -> Plain:
        activity = self._activity.get(key)
        if activity is None:
            return {}
        return {
            "load": round(load_of(activity), 3),
            "capacity": activity.sample[0].capacity * activity.replicas,
            "requests_per_second": round(activity.per_second, 2),
            "errors_per_second": round(activity.errors_per_second, 2),
            "mean_ms": _ms(time_in(activity), activity.per_second),
            "own_ms": _ms(self._times.own(key), activity.per_second),
            "sampled_replicas": [
                {"id": r.id, "host": r.host, "capacity": r.capacity, "vitals": _vitals(r.stats)}
                for r in activity.sample
            ],
        }

    def _calls(
        self,
        key: DeploymentKey,
        state: DeploymentState | None,
        shares: Mapping[DeploymentKey, float],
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
                    "mean_ms": _ms(time.whole, calls.per_second),
                    "overhead_ms": _ms(time.overhead, calls.per_second),
                    "time_share": _rounded(shares.get(callee)),
                    "carried": calls.carried,
                    "not_carried": calls.not_carried,
                }
            )
        return entries


def _alone(traffic: Traffic) -> Plain:
    """Nothing samples an application of one deployment, since the gateway's own figures do."""
    mean = traffic.phases["replica"].mean
    ms = None if mean is None else round(mean * 1000, 3)
    return {
        "requests_per_second": round(traffic.requests / traffic.seconds, 2),
        "errors_per_second": round(traffic.server_errors / traffic.seconds, 2),
        "mean_ms": ms,
        "own_ms": ms,
        "time_share": None if mean is None else 1.0,
    }


def _replica(replica_id: str, record: ReplicaRecord, links: list[LinkState]) -> Plain:
    stats = next((link.stats for link in links if link.stats), None)
    return {
        "id": replica_id,
        "host": record.host,
        "link": max((link.state for link in links), key=LINK_STATES.index, default="idle"),
        "ejected": next(filter(None, (link.ejected for link in links)), None),
        "ongoing": sum(link.ongoing for link in links),
        "capacity": record.capacity,
        "vitals": stats and _vitals(stats),
    }


def _vitals(stats: Mapping[str, float]) -> dict[str, float]:
    return {name: round(stats.get(name, 0), 3) for name in _STATS}


def _ms(seconds_per_second: float, per_second: float) -> float | None:
    return round(seconds_per_second / per_second * 1000, 3) if per_second else None


def _rounded(share: float | None) -> float | None:
    return None if share is None else round(share, 3)
