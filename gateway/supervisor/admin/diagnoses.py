"""Explains a slow or failing service in a sentence. docs/troubleshooting.md has the rules."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from gateway.supervisor.admin.traffic import Traffic

Plain = Mapping[str, Any]

SLOTS_FULL = 0.7  # the share of a replica's slots in use, from which it counts as full
_WORKER_BUSY = 0.9
_NODE_FULL, _STARVED = 0.9, 0.25
_BLOCKED, _NOTICEABLE_SECONDS = 0.6, 0.005
_QUEUE_SHARE, _SPARE_CPU = 0.25, 0.5
_MIN_REQUESTS, _MIN_SECONDS = 10, 4.0
_HANDLE_SHARE, _MIN_CALLS_PER_SECOND = 0.5, 4.0
_FAILING_SHARE, _MIN_FAILURES = 0.2, 3
_SLOW_SHARE, _SLOW_MS = 0.6, 250


class Finding(NamedTuple):
    kind: str
    message: str
    node: str = ""  # if the cause is a node's, and so the same for all that runs there


def find(
    applications: Sequence[Plain], workers: Sequence[Plain], recent: Mapping[str, Traffic]
) -> list[dict[str, str]]:
    """At most one for each deployment, the most basic cause first."""
    found = [("", "", finding) for finding in _saturated_workers(workers)]
    for app in applications:
        traffic = recent.get(app["name"]) or Traffic()
        if is_failing(traffic):
            found.insert(0, (app["name"], "", _failures(app, traffic, applications)))
        for name, finding in _of_application(app, traffic).items():
            if not finding.node or all(finding.node != other.node for _, _, other in found):
                found.append((app["name"], name, finding))
    return [
        {"kind": kind, "application": app, "deployment": deployment, "message": text}
        for app, deployment, (kind, text, _) in found
    ]


def is_failing(traffic: Traffic) -> bool:
    failures = traffic.server_errors
    return failures >= max(_FAILING_SHARE * traffic.requests, _MIN_FAILURES)


def _failures(app: Plain, traffic: Traffic, applications: Sequence[Plain]) -> Finding:
    name, errors = app["name"], app["last_errors"]
    sources = [each["name"] for each in applications if name in each["split"] and each is not app]
    subject = f"{name}, which gets a share of {' and '.join(sources)}," if sources else name
    last = next((error for error in errors if error["exception"]), None)
    if last is not None:
        log = f"Ray's {last['log']}" if last["log"] else "its replica's log"
        origin = _failing_callees(app)
        where = f", and calls fail in {' and '.join(origin)}" if origin else ""
        cause = f", lately with {last['exception']}{where}; the traceback is in {log}"
    elif errors and errors[0]["reason"]:
        cause = f"; the gateway ended the last one with the reason {errors[0]['reason']}"
    else:
        cause = f", lately with the status {errors[0]['status']}" if errors else ""
    # WebSockets count among the failures, but not among the timed requests.
    whole = max(traffic.requests, traffic.server_errors)
    return Finding(
        "failing", f"{subject} failed {traffic.server_errors} of its last {whole} requests{cause}."
    )


def _failing_callees(app: Plain) -> list[str]:
    """An exception fails every caller that it passes, so only the end of each chain is named."""
    failing = {
        each["name"]: each
        for each in app["deployments"]
        if each["errors_per_second"]
        and each["errors_per_second"] >= _FAILING_SHARE * each["requests_per_second"]
    }
    return [
        name
        for name, each in failing.items()
        if name != app["ingress"]
        and not any(
            calls["application"] == app["name"] and calls["deployment"] in failing
            for calls in each["calls"]
        )
    ]


def _of_application(app: Plain, traffic: Traffic) -> dict[str, Finding]:
    """By deployment, with "" for the application as a whole."""
    found: dict[str, Finding] = {}
    if finding := _blocked_handles(app) or _costly_handles(app):
        found[""] = finding
    # Downstream deployments first: more slots in front of a slow one would only move the queue.
    for deployment in reversed(app["deployments"]):
        kinds = {other.kind for other in found.values()}
        if finding := _Symptoms(app, deployment, traffic).finding(kinds):
            found[deployment["name"]] = finding
    return found


def _blocked_handles(app: Plain) -> Finding | None:
    for deployment in app["deployments"]:
        for calls in deployment["calls"]:
            if calls["unreachable"]:
                return Finding(
                    "handle_port_unreachable",
                    f"{deployment['name']} in {app['name']} cannot reach {calls['deployment']} at "
                    f"{calls['unreachable']}, so its handle calls take Serve's slower router; let "
                    "Ray nodes reach each other on the ports of --link-ports.",
                )
    return None


def _costly_handles(app: Plain) -> Finding | None:
    share = app["handle_time_share"] or 0.0
    edges = [calls for d in app["deployments"] for calls in d["calls"] if calls["per_second"]]
    rate = sum(calls["per_second"] for calls in edges)
    carried = sum(calls["carried_per_second"] for calls in edges)
    if share < _HANDLE_SHARE or rate < _MIN_CALLS_PER_SECOND or carried > rate / 2:
        return None
    each = sum(calls["overhead_ms"] * calls["per_second"] for calls in edges) / rate
    reasons = Counter[str]()
    for calls in edges:
        reasons.update(calls["not_carried"])
    commonest = max(reasons, key=reasons.__getitem__, default=None)
    if commonest == "other_traffic":
        remedy = (
            "most belong to requests that did not come through a gateway, which "
            "--link-handles all would carry on the link too"
        )
    elif commonest:
        remedy = f"most of them go through Serve's router, most often for the reason {commonest}"
    else:
        remedy = (
            f"--link-handles auto, or --link-handles {app['name']}, carries them on the link from "
            "Ray 2.55"
        )
    return Finding(
        "handle_calls",
        f"The handle calls of {app['name']} themselves take {share:.0%} of its time, "
        f"{each:,.1f} ms each beyond the deployments' own work; {remedy}.",
    )


def _saturated_workers(workers: Sequence[Plain]) -> Iterator[Finding]:
    full = [worker for worker in workers if worker["busy"] >= _WORKER_BUSY]
    if not full:
        return
    if sum(worker["busy"] for worker in workers) < len(workers) * _WORKER_BUSY * 2 / 3:
        remedy = "have clients open more connections, so that the idle workers get a share"
    else:
        remedy = "raise --workers if this machine has CPUs to spare, or add a gateway"
    yield Finding(
        "gateway_saturated",
        f"Gateway worker {full[0]['pid']} is busy {full[0]['busy']:.0%} of the time, so requests "
        f"wait for the gateway itself; {remedy}.",
    )


class _Symptoms:
    """One deployment, as this gateway's links show it, or else as the bridge's sample does."""

    def __init__(self, app: Plain, deployment: Plain, traffic: Traffic) -> None:
        alone = len(app["deployments"]) == 1
        self._name = app["name"] if alone else f"{deployment['name']} in {app['name']}"
        self._deployment = deployment
        self._replicas = deployment["replicas"]
        self._heard = [replica for replica in self._replicas if replica["vitals"]]
        self._only_linked = sum(each["linked"] for each in app["deployments"]) == 1
        self._is_linked = bool(self._heard)
        self._traffic = traffic
        if self._is_linked:
            self._queued = deployment["queued"]
            self._per_second = traffic.requests / traffic.seconds
            self._wait = traffic.phases["queue"].mean or 0.0
            self._work = traffic.phases["replica"].mean or 0.0
            self._is_at_work = any(replica["ongoing"] for replica in self._replicas)
        else:
            self._heard = deployment["sampled_replicas"]
            queued = deployment["handle_queued"]
            self._queued = round(queued)
            rate = deployment["requests_per_second"] or 0.0
            # Only the sample's part of the rate counts, because the vitals cover only the sample.
            self._per_second = rate * len(self._heard) / max(deployment["running_replicas"], 1)
            self._wait = queued / rate if rate else 0.0
            self._work = (deployment["mean_ms"] or 0.0) / 1000
            self._is_at_work = bool(deployment["load"])

    def finding(self, others: Collection[str]) -> Finding | None:
        """`others` are the kinds that the rest of the application has."""
        if not self._heard or not (self._per_second or self._queued or self._is_at_work):
            return None
        if "node_out_of_cpu" not in others and (finding := self._node_full()):
            return finding
        if finding := self._small_batches():
            return finding
        if not self._is_linked:
            return self._loop_blocked() or self._slots_full() or self._slow()
        # Serve's router shares the interpreter with the handler, and so makes its loop late.
        if "handle_calls" not in others and (finding := self._loop_blocked()):
            return finding
        is_held_up = any(kind != "slow_deployment" for kind in others)
        return None if is_held_up else self._slots_full() or self._few_clients()

    def _node_full(self) -> Finding | None:
        for replica in self._heard:
            vitals = replica["vitals"]
            if vitals["node_cpu"] >= _NODE_FULL and vitals["starved"] >= _STARVED:
                return Finding(
                    "node_out_of_cpu",
                    f"The node {replica['host']} is out of CPU, and a replica of {self._name} "
                    f"spends {vitals['starved']:.0%} of its time waiting for one; add CPUs or "
                    "nodes, since more replicas on this node cannot help.",
                    replica["host"],
                )
        return None

    def _small_batches(self) -> Finding | None:
        """This comes before a blocked loop, because a batch is meant to block while it computes."""
        slots = self._heard[0]["capacity"]
        if not self._queued or self._sum("load") < SLOTS_FULL * slots * len(self._heard):
            return None
        for batch in self._deployment["batches"]:
            if batch["largest_size"] <= slots < (limit := int(batch["max_batch_size"])):
                return Finding(
                    "small_batches",
                    f"Batches of {self._name} are capped at {slots} of {limit} by "
                    f"max_ongoing_requests, while requests queue; raise it to at least {limit}.",
                )
        return None

    def _loop_blocked(self) -> Finding | None:
        blocked = self._sum("blocked")
        worst = max(replica["vitals"]["blocked"] for replica in self._heard)
        # Blocking hurts only if another request has to wait, in the replica or for it.
        crowded = self._queued or any(replica["vitals"]["load"] > 1.5 for replica in self._heard)
        # Many quick requests also delay a loop's timers, so the delay per request must be long.
        each = blocked / max(self._per_second, 1 / self._traffic.seconds)
        if worst < _BLOCKED or not crowded or each < _NOTICEABLE_SECONDS:
            return None
        # On a full node the loop also waits for threads that hold the interpreter without a CPU.
        if self._node_full():
            return None
        return Finding(
            "blocked_event_loop",
            f"The handler of {self._name} blocks its event loop {worst:.0%} of the time, so each "
            "replica serves one request at a time; move the blocking call to a thread "
            "(asyncio.to_thread), or add replicas if it is computing.",
        )

    def _slots_full(self) -> Finding | None:
        wait, work = self._wait, self._work
        capacity = sum(replica["capacity"] for replica in self._heard)
        cpu = fmean(replica["vitals"]["cpu"] for replica in self._heard)
        if (
            wait < max(_NOTICEABLE_SECONDS, _QUEUE_SHARE * (wait + work))
            or self._sum("load") < SLOTS_FULL * capacity
            or cpu >= _SPARE_CPU
        ):
            return None
        return Finding(
            "max_ongoing_requests",
            f"Requests for {self._name} queue for {wait * 1000:,.0f} ms because "
            f"max_ongoing_requests is {self._heard[0]['capacity']}, while its replicas use only "
            f"{cpu:.0%} of a CPU; raise it, unless they are waiting for a GPU or a backend that "
            "is itself full.",
        )

    def _few_clients(self) -> Finding | None:
        traffic = self._traffic
        replicas = sum(replica["link"] != "unreachable" for replica in self._replicas)
        is_enough = traffic.requests >= _MIN_REQUESTS and traffic.seconds >= _MIN_SECONDS
        if not self._only_linked or not is_enough:
            return None
        # A few clients that each send again at once keep the mean load near its peak. Light traffic
        # from many clients has a mean far below its peak, and needs no diagnosis.
        clients = traffic.most_at_once
        steady = min(clients - 0.75, 0.8 * clients) <= traffic.mean_at_once <= clients + 0.5
        has_other_callers = self._sum("load") > clients + 0.5
        if clients >= replicas or not steady or has_other_callers or self._queued:
            return None
        sent = "one request" if clients == 1 else f"{clients} requests"
        return Finding(
            "too_few_clients",
            f"Clients send {self._name} only {sent} at a time, so its {replicas} replicas take "
            f"turns and are no faster than {'one' if clients == 1 else clients}; send more "
            "requests concurrently.",
        )

    def _slow(self) -> Finding | None:
        deployment = self._deployment
        share, ms = deployment["time_share"] or 0.0, deployment["own_ms"] or 0.0
        if deployment["linked"] or share < _SLOW_SHARE or ms < _SLOW_MS:
            return None
        blocks = max(replica["vitals"]["blocked"] for replica in self._heard) >= _BLOCKED
        return Finding(
            "slow_deployment",
            f"{self._name} takes {share:.0%} of the application's time, {ms:,.0f} ms a call"
            f"{', and blocks its event loop meanwhile' if blocks else ''}; "
            "make that deployment faster, since the others can gain little.",
        )

    def _sum(self, vital: str) -> float:
        return float(sum(replica["vitals"][vital] for replica in self._heard))
