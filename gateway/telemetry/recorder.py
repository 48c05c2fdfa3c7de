"""A worker's measurements.

On the request path the recorder only appends numbers to lists. `take_report` turns them into
counts and histograms twice a second.
"""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple, Protocol

from gateway.base.errors import Failure
from gateway.base.logs import printable
from gateway.base.request import GRPC, HTTP, WEBSOCKET, Request
from gateway.config.settings import Settings
from gateway.control.messages import FailedRequest, Labels, Measurements
from gateway.telemetry.access_log import AccessLog
from gateway.telemetry.metrics import METRICS, fold
from gateway.wire.frames import EXCEPTION

_SPAN_SECONDS = 5.0
_PROBE_SECONDS = 0.1
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
_CLEAN_CLOSES = ("101", "1000", "1001")
# The outcomes of a request whose client went away.
_LEFT = frozenset({"499", "CANCELLED", "1006"})
_CLIENTS_FAULTS = frozenset(
    {
        # The gRPC codes that correspond to HTTP's 4xx.
        *("INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS", "PERMISSION_DENIED", "ABORTED"),
        *("RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "OUT_OF_RANGE", "UNAUTHENTICATED"),
        # Close codes: the client broke the protocol or a policy, or used a code of its own.
        *("1002", "1003", "1005", "1007", "1008", "1009", "other"),
    }
)
LAST_ERRORS = 5  # that are kept for each application
# A report has the times of an application's latest requests, which show how many ran at once.
_INTERVALS_PER_REPORT = 32


class _Clocks(NamedTuple):
    at: float
    used: float  # the seconds so far spent on a CPU or waiting for one


class LoopMonitor:
    """Measures how busy the event loop is, and how late its timers fire."""

    def __init__(self, on_lag: Callable[[float], None]) -> None:
        self._on_lag = on_lag
        self._probing = False
        self._readings = deque([_read_clocks()])

    def sample(self) -> None:
        """Called on the loop, a few times a second."""
        readings = self._readings
        readings.append(_read_clocks())
        now = readings[-1].at
        while now - readings[1].at > _SPAN_SECONDS:
            readings.popleft()
        if not self._probing:
            self._probing = True
            asyncio.get_running_loop().call_later(_PROBE_SECONDS, self._fired, now + _PROBE_SECONDS)

    @property
    def busy(self) -> float:
        """The share of the last seconds in which the loop ran, or waited for a CPU to run on."""
        first, last = self._readings[0], self._readings[-1]
        return min(1.0, (last.used - first.used) / max(last.at - first.at, _SPAN_SECONDS))

    def _fired(self, due: float) -> None:
        self._probing = False
        self._on_lag(max(0.0, monotonic() - due))


def _read_clocks() -> _Clocks:
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            waited = int(file.read().split()[1]) / 1e9
    except OSError:
        waited = 0.0  # Only Linux reports the wait for a CPU.
    return _Clocks(monotonic(), time.process_time() + waited)


def _method_label(protocol: str, method: str) -> str:
    """A bounded label. gRPC's methods are bounded too, as unknown ones never become requests."""
    if protocol == WEBSOCKET:
        return "WS"
    return method if protocol == GRPC or method in _METHODS else "other"


def close_label(code: int) -> str:
    """For a WebSocket that its client closed. A client's own codes would be unbounded."""
    return str(int(code)) if code < 3000 else "other"


def _is_error(protocol: str, outcome: str) -> bool:
    if protocol == GRPC:
        return outcome != "OK"
    if protocol == WEBSOCKET:
        return outcome not in _CLEAN_CLOSES
    return outcome.startswith(("4", "5"))


def kind_of_error(outcome: str) -> str:
    """For an outcome that `_is_error`: the name of its count in the status."""
    if outcome in _LEFT:
        return "clients_left"
    is_clients = outcome.startswith("4") or outcome in _CLIENTS_FAULTS
    return "client_errors" if is_clients else "server_errors"


class Tracer(Protocol):
    def start(self, request: Request) -> Callable[[Request], None]:
        """Open a span and rewrite `traceparent`. The result ends the span."""

    def close(self) -> None: ...


class Recorder:
    def __init__(self, settings: Settings) -> None:
        self.ongoing = {HTTP: 0, WEBSOCKET: 0, GRPC: 0}
        self.tracer: Tracer | None = None
        if settings.trace:
            # Imported late: the libraries are optional, and large.
            from gateway.telemetry.tracing import SpanExporter

            self.tracer = SpanExporter()
        self.loop_monitor = LoopMonitor(lambda lag: self.observe("loop_lag", (), lag))
        self._log = None if settings.access_log == "off" else AccessLog(settings.access_log)
        self._counts: defaultdict[tuple[str, Labels], float] = defaultdict(int)
        self._values: defaultdict[tuple[str, Labels], list[float]] = defaultdict(list)
        # For each request: its total, queue and replica seconds, and when it ended. The list is
        # flat, because the garbage collector would have to track a tuple for each request.
        self._timings: defaultdict[Labels, list[Any]] = defaultdict(list)
        self._last_errors = defaultdict[str, deque[FailedRequest]](
            lambda: deque(maxlen=LAST_ERRORS)
        )

    def finished(self, request: Request, seconds: float, failure: Failure | None) -> None:
        """Called exactly once for every request."""
        protocol, info = request.protocol, request.info
        self.ongoing[protocol] -= 1
        key = (protocol, info.app, info.deployment, info.route, request.method, info.outcome)
        self._timings[key].extend((seconds, info.queue_seconds, info.replica_seconds, monotonic()))
        if info.outcome != "200" and info.outcome != "OK":
            self._keep_if_failed(request, failure)
        if info.cluster:
            self._counts["cluster_requests", (info.app, info.cluster, info.outcome)] += 1
        if failure is not None:
            self._counts["refusals", (info.app, failure.reason.name.lower())] += 1
        if self._log is not None:
            self._log.add(request, seconds, failure)

    def count_retry(self, app: str, reason: str) -> None:
        self.count("retries", (app, reason))

    def open_requests(self) -> int:
        return sum(self.ongoing.values())

    def refused(self, failure: Failure) -> None:
        """Count a refusal of bytes that never became a request."""
        self._counts["refusals", ("", failure.reason.name.lower())] += 1

    def count(self, name: str, labels: Labels, amount: float = 1) -> None:
        """`name` is a key of `METRICS`. No label may be text that a client chose."""
        self._counts[name, labels] += amount

    def observe(self, name: str, labels: Labels, value: float) -> None:
        self._values[name, labels].append(value)

    def take_report(self) -> Measurements:
        """What happened since the last call. Called twice a second."""
        self.loop_monitor.sample()
        if self._log is not None and (dropped := self._log.flush()):
            self.count("log_dropped", (), dropped)
        intervals: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        for key, timings in self._timings.items():
            protocol, app = key[:2]
            # Two histograms use these, and `fold` is quicker if they are sorted already.
            seconds = sorted(timings[::4])
            self._add_serve_metrics(key, seconds)
            # A WebSocket's length says nothing about the service's speed.
            if app and protocol != WEBSOCKET:
                self._values["total", (app,)] += seconds
                self._add_phases(key, timings)
                last = timings[-4 * _INTERVALS_PER_REPORT :]
                intervals[app] += zip(last[3::4], last[::4], strict=True)
        report = Measurements(
            counts=[(*key, amount) for key, amount in self._counts.items()],
            histograms=[
                (name, labels, *fold(values, METRICS[name].buckets))
                for (name, labels), values in self._values.items()
            ],
            intervals={app: sorted(i)[-_INTERVALS_PER_REPORT:] for app, i in intervals.items()},
            last_errors=[error for each in self._last_errors.values() for error in each],
        )
        self._last_errors.clear()
        self._timings.clear()
        self._counts.clear()
        self._values.clear()
        return report

    def close(self) -> None:
        """The worker is stopping."""
        if self._log is not None:
            self._log.close()
        if self.tracer is not None:
            self.tracer.close()

    def _keep_if_failed(self, request: Request, failure: Failure | None) -> None:
        info = request.info
        is_failure = _is_error(request.protocol, info.outcome)
        if info.app and is_failure and kind_of_error(info.outcome) == "server_errors":
            exception = str((info.log_fields or {}).get(EXCEPTION, ""))
            self._last_errors[info.app].append(
                FailedRequest(
                    application=info.app,
                    time=time.time(),
                    request_id=printable(request.id, 128),
                    status=info.outcome,
                    replica=info.replica_id,
                    exception=printable(exception, 128),
                    reason=failure.reason.name.lower() if failure else "",
                )
            )

    def _add_serve_metrics(self, key: Labels, seconds: list[float]) -> None:
        protocol, app, deployment, route, method, outcome = key
        family = GRPC if protocol == GRPC else HTTP
        labels = (app, route, _method_label(protocol, method), outcome)
        self.count(f"{family}_requests", labels, len(seconds))
        self._values[f"{family}_latency", labels] += [value * 1000.0 for value in seconds]
        if _is_error(protocol, outcome):
            self.count(f"{family}_errors", labels, len(seconds))
            self.count(f"{family}_deployment_errors", (*labels, deployment), len(seconds))

    def _add_phases(self, key: Labels, timings: list[Any]) -> None:
        _, app, deployment, route, _, _ = key
        totals, queues, replicas = timings[::4], timings[1::4], timings[2::4]
        if None in replicas:
            whole = [t for t in zip(totals, queues, replicas, strict=True) if t[2] is not None]
            if not whole:
                return
            totals, queues, replicas = map(list, zip(*whole, strict=True))
        self.count("routed", (app, deployment, route), len(totals))
        self._values["queue", (app,)] += queues
        self._values["replica", (app,)] += replicas
        self._values["overhead", (app,)] += [
            total - queue - replica if total > queue + replica else 0.0
            for total, queue, replica in zip(totals, queues, replicas, strict=True)
        ]
