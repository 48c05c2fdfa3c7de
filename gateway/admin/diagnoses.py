"""Explains a slow service in a sentence. docs/troubleshooting.md gives each rule's reasons."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from gateway.admin.recent import Traffic

Plain = Mapping[str, Any]
Finding = tuple[str, str]  # kind and sentence

_WORKER_BUSY = 0.9
_NODE_FULL, _STARVED = 0.9, 0.25
_BLOCKED, _NOTICEABLE_SECONDS = 0.6, 0.005
_SLOTS_FULL, _QUEUE_SHARE, _SPARE_CPU = 0.7, 0.25, 0.5
_MIN_REQUESTS, _MIN_SECONDS = 10, 4.0


def find(
    applications: Sequence[Plain], workers: Sequence[Plain], recent: Mapping[str, Traffic]
) -> list[dict[str, str]]:
    """At most one for each deployment, the most basic cause first."""
    found = [("", finding) for finding in _saturated_workers(workers)]
    for app in applications:
        traffic = recent.get(app["name"]) or Traffic()
        for deployment in app["deployments"]:
            if finding := _Case(app, deployment, traffic).finding():
                found.append((app["name"], finding))
    return [{"kind": kind, "application": app, "message": text} for app, (kind, text) in found]


def _saturated_workers(workers: Sequence[Plain]) -> Iterator[Finding]:
    full = [worker for worker in workers if worker["busy"] >= _WORKER_BUSY]
    if not full:
        return
    if sum(worker["busy"] for worker in workers) < len(workers) * _WORKER_BUSY * 2 / 3:
        remedy = "have clients open more connections, so that the idle workers get a share"
    else:
        remedy = "raise --workers if this machine has CPUs to spare, or add a gateway"
    yield (
        "gateway_saturated",
        f"Gateway worker {full[0]['pid']} is busy {full[0]['busy']:.0%} of the time, so requests "
        f"wait for the gateway itself; {remedy}.",
    )


class _Case:
    def __init__(self, app: Plain, deployment: Plain, traffic: Traffic) -> None:
        alone = len(app["deployments"]) == 1
        self._name = app["name"] if alone else f"{deployment['name']} in {app['name']}"
        self._alone = alone
        self._queued = deployment["queued"]
        self._replicas = deployment["replicas"]
        self._heard = [replica for replica in self._replicas if replica["vitals"]]
        self._traffic = traffic

    def finding(self) -> Finding | None:
        if not self._heard or not (self._traffic.requests or self._queued or self._ongoing()):
            return None
        return (
            self._node_full() or self._loop_blocked() or self._slots_full() or self._few_clients()
        )

    def _node_full(self) -> Finding | None:
        for replica in self._heard:
            vitals = replica["vitals"]
            if vitals["node_cpu"] >= _NODE_FULL and vitals["starved"] >= _STARVED:
                return (
                    "node_out_of_cpu",
                    f"The node {replica['host']} is out of CPU, and a replica of {self._name} "
                    f"spends {vitals['starved']:.0%} of its time waiting for one; add CPUs or "
                    "nodes, since more replicas on this node cannot help.",
                )
        return None

    def _loop_blocked(self) -> Finding | None:
        blocked = self._sum("blocked")
        worst = max(replica["vitals"]["blocked"] for replica in self._heard)
        # Blocking hurts only if another request has to wait, in the replica or for it.
        crowded = self._queued or any(replica["vitals"]["load"] > 1.5 for replica in self._heard)
        # Thousands of quick requests also keep a loop from its timers, and that is just load.
        each = blocked * self._traffic.seconds / max(self._traffic.requests, 1)
        if worst < _BLOCKED or not crowded or each < _NOTICEABLE_SECONDS:
            return None
        return (
            "blocked_event_loop",
            f"The handler of {self._name} blocks its event loop {worst:.0%} of the time, so each "
            "replica serves one request at a time; move the blocking call to a thread "
            "(asyncio.to_thread), or add replicas if it is computing.",
        )

    def _slots_full(self) -> Finding | None:
        phases = self._traffic.phases
        wait, work = phases["queue"].mean or 0.0, phases["replica"].mean or 0.0
        capacity = sum(replica["capacity"] for replica in self._heard)
        cpu = fmean(replica["vitals"]["cpu"] for replica in self._heard)
        if (
            wait < max(_NOTICEABLE_SECONDS, _QUEUE_SHARE * (wait + work))
            or self._sum("load") < _SLOTS_FULL * capacity
            or cpu >= _SPARE_CPU
        ):
            return None
        return (
            "max_ongoing_requests",
            f"Requests for {self._name} queue for {wait * 1000:,.0f} ms because "
            f"max_ongoing_requests is {self._heard[0]['capacity']}, while its replicas use only "
            f"{cpu:.0%} of a CPU; raise it, unless they are waiting for a GPU or a backend that "
            "is itself full.",
        )

    def _few_clients(self) -> Finding | None:
        traffic, replicas = self._traffic, len(self._replicas)
        if not self._alone or traffic.requests < _MIN_REQUESTS or traffic.seconds < _MIN_SECONDS:
            return None
        # Clients that each send again at once hold the load at its peak. Light traffic from many
        # clients does not, and is no fault.
        clients = traffic.most_at_once
        steady = min(clients - 0.75, 0.8 * clients) <= traffic.mean_at_once <= clients + 0.5
        has_other_callers = self._sum("load") > clients + 0.5
        if clients >= replicas or not steady or has_other_callers or self._queued:
            return None
        sent = "one request" if clients == 1 else f"{clients} requests"
        return (
            "too_few_clients",
            f"Clients send {self._name} only {sent} at a time, so its {replicas} replicas take "
            f"turns and are no faster than {'one' if clients == 1 else clients}; send more "
            "requests concurrently.",
        )

    def _ongoing(self) -> int:
        return sum(replica["ongoing"] for replica in self._replicas)

    def _sum(self, vital: str) -> float:
        return float(sum(replica["vitals"][vital] for replica in self._heard))
