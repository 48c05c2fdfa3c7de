"""Load reports for Serve's autoscaler: running requests from agents, queued ones from bridges."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable
from typing import Any, NamedTuple

from ray.exceptions import ActorDiedError

from . import names

logger = logging.getLogger(__name__)


class AutoscalingWindow(NamedTuple):
    look_back: float  # seconds of samples that the autoscaler considers
    interval: float  # seconds between reports

    @property
    def sample_interval(self) -> float:
        return min(self.look_back / 5, self.interval)


def autoscaling_window(deployment_config: Any) -> AutoscalingWindow | None:
    """Takes Serve's `DeploymentConfig`. None if the deployment does not autoscale."""
    scaling = deployment_config.autoscaling_config
    if scaling is None:
        return None
    return AutoscalingWindow(
        scaling.look_back_period_s, getattr(scaling, "metrics_interval_s", 10.0)
    )


class Sample(NamedTuple):
    time: float
    value: float


class Load(NamedTuple):
    deployment: tuple[str, str]
    reporter_id: str
    replica_id: str | None  # where these requests run; None if they are queued
    series: list[Sample]
    mean: float
    time: float


class LoadReporter:
    """One reporter's samples for one deployment. A new report replaces the last with this id.

    A sample's value counts until the next sample. The controller averages only over the time that
    every reporter's series covers. So each report reaches back a whole window, and claims zero load
    for the time before its first sample.
    """

    def __init__(
        self, deployment: tuple[str, str], reporter_id: str, replica_id: str | None = None
    ) -> None:
        """`deployment` is the application's name and the deployment's.

        With `replica_id`, a replica's short unique id, the samples are requests that run there.
        Without it, they are queued requests.
        """
        self._deployment = deployment
        self._reporter_id = reporter_id
        self._replica_id = replica_id
        self._samples = deque([Sample(0.0, 0.0)], maxlen=1024)
        self._pushed_at = 0.0
        self._controller: Any = None
        self._sending: asyncio.Task[None] | None = None
        self._reported_load = False
        self.last_reported = 0.0  # the load that the autoscaler now assumes

    @property
    def is_quiet(self) -> bool:
        """Whether the window holds no load, and the autoscaler has no report of any."""
        return not self._reported_load and not self._has_load()

    @property
    def last_sample(self) -> float:
        return self._samples[-1].value

    def sample_is_due(self, window: AutoscalingWindow) -> bool:
        return time.time() - self._samples[-1].time >= window.sample_interval

    def add(self, value: float, window: AutoscalingWindow) -> None:
        now, samples = time.time(), self._samples
        samples.append(Sample(now, value))
        # Keep the last sample before the window, because it gives the load at the window's start.
        while samples[1].time < now - window.look_back:
            samples.popleft()

    def push(self, window: AutoscalingWindow, *, at_once: bool = False) -> None:
        """Send the samples if they are due, and no earlier report is on its way. Needs a loop."""
        now = time.time()
        if at_once:
            self._pushed_at = 0.0  # so that it stays due if it has to wait
        is_due = now - self._pushed_at >= window.interval
        # An idle reporter stays silent. The controller reads silence as zero load, and reports from
        # thousands of idle replicas would keep it busy.
        if not is_due or self.is_quiet or (self._sending and not self._sending.done()):
            return
        self._pushed_at, self._reported_load = now, self._has_load()
        self.last_reported = self.last_sample
        self._sending = asyncio.create_task(self._send(self._load(now, window)))

    async def _send(self, load: Load) -> None:
        try:
            try:
                await self._deliver(load)
            except ActorDiedError:
                self._controller = None  # A new controller may have replaced it.
                await self._deliver(load)
        except Exception as error:
            logger.warning("The Serve controller did not take a load report: %s", error)

    async def _deliver(self, load: Load) -> None:
        if self._controller is None:
            self._controller = await asyncio.to_thread(names.find_controller)
        await _send_report(self._controller, load)

    def _has_load(self) -> bool:
        return any(sample.value for sample in self._samples)

    def _load(self, now: float, window: AutoscalingWindow) -> Load:
        start, samples = now - window.look_back, self._samples
        earlier = [sample for sample in samples if sample.time <= start] or [samples[0]]
        series = [Sample(start, earlier[-1].value), *(s for s in samples if s.time > start)]
        # The last sample counts for a whole interval, or a first request would weigh nothing.
        end = max(now, series[-1].time + window.sample_interval)
        ends = [*(sample.time for sample in series[1:]), end]
        total = sum(s.value * (until - s.time) for s, until in zip(series, ends, strict=True))
        mean = total / (end - start)
        return Load(self._deployment, self._reporter_id, self._replica_id, series, mean, now)


def _send_report(controller: Any, load: Load) -> Awaitable[Any]:
    """Sends the load in the format that the installed Ray's controller takes."""
    from ray.serve._private import common

    report_class = getattr(common, "HandleMetricReport", None)
    deployment_id = common.DeploymentID(name=load.deployment[1], app_name=load.deployment[0])
    replicas = []
    if load.replica_id is not None:
        replica_id = common.ReplicaID(load.replica_id, deployment_id)
        # A controller accepts a report with the wrong kind of key, and counts it as no load.
        by_object = not report_class or "ReplicaID" in str(report_class.__annotations__["metrics"])
        replicas = [replica_id if by_object else replica_id.to_full_id_str()]
    sender = {
        "deployment_id": deployment_id,
        "handle_id": load.reporter_id,
        # The controller drops a proxy's or replica's report unless it owns that actor.
        "actor_id": "gateway",
        "handle_source": common.DeploymentHandleSource.UNKNOWN,
    }
    send = _send_series if report_class else _send_numbers
    return send(controller, sender, replicas, load)  # type: ignore[no-any-return]


def _send_series(controller: Any, sender: dict[str, Any], replicas: list[Any], load: Load) -> Any:
    from ray.serve._private.common import HandleMetricReport, TimeStampedValue

    series = [TimeStampedValue(*sample) for sample in load.series]
    means: dict[str, Any] = {
        "aggregated_queued_requests": 0.0 if replicas else load.mean,
        "aggregated_metrics": {"running_requests": dict.fromkeys(replicas, load.mean)},
    }
    report = HandleMetricReport(
        **sender,
        queued_requests=[] if replicas else series,
        metrics={"running_requests": dict.fromkeys(replicas, series)},
        timestamp=load.time,
        **(means if "aggregated_metrics" in HandleMetricReport.__annotations__ else {}),
    )
    return controller.record_autoscaling_metrics_from_handle.remote(report)


def _send_numbers(controller: Any, sender: dict[str, Any], replicas: list[Any], load: Load) -> Any:
    return controller.record_handle_metrics.remote(
        **sender,
        # As from Serve's own routers, the queue's present length and not its mean.
        queued_requests=0 if replicas else load.series[-1].value,
        running_requests=dict.fromkeys(replicas, load.mean),
        send_timestamp=load.time,
    )
