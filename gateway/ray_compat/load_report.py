"""Load reports for Serve's autoscaler: running requests from agents, queued ones from bridges."""

import asyncio
import dataclasses
import logging
import time
from collections import deque
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorDiedError
from ray.serve._private import common, constants

logger = logging.getLogger(__name__)

# Before 2.61 the autoscaler read window averages, which the sender had to supply.
_WANTS_AVERAGES = any(
    field.name == "aggregated_metrics" for field in dataclasses.fields(common.HandleMetricReport)
)


class AutoscalingWindow(NamedTuple):
    look_back: float  # seconds of samples that the autoscaler considers
    interval: float  # seconds between reports


def autoscaling_window(deployment_config: Any) -> AutoscalingWindow | None:
    """Takes Serve's `DeploymentConfig`. None if the deployment does not autoscale."""
    scaling = deployment_config.autoscaling_config
    if scaling is None:
        return None
    return AutoscalingWindow(scaling.look_back_period_s, scaling.metrics_interval_s)


class LoadReporter:
    """One reporter's samples for one deployment. A new report replaces the last with this id."""

    def __init__(
        self, deployment: tuple[str, str], reporter_id: str, replica_id: str | None = None
    ) -> None:
        """`deployment` is the application's name and the deployment's.

        With `replica_id`, a replica's short unique id, the samples are requests that run there.
        Without it, they are queued requests.
        """
        self._deployment_id = common.DeploymentID(name=deployment[1], app_name=deployment[0])
        self._reporter_id = reporter_id
        self._replica_id = replica_id
        self._samples: deque[Any] = deque(maxlen=1024)
        self._pushed_at = 0.0
        self._controller: Any = None
        self._sending: asyncio.Task[None] | None = None
        self._reported_load = False

    @property
    def is_quiet(self) -> bool:
        """Whether the window holds no load, and the autoscaler has no report of any."""
        return not self._reported_load and not self._has_load()

    def sample_is_due(self, window: AutoscalingWindow) -> bool:
        interval = min(window.look_back / 5, window.interval)
        return not self._samples or time.time() - self._samples[-1].timestamp >= interval

    def add(self, value: float, window: AutoscalingWindow) -> None:
        now = time.time()
        self._samples.append(common.TimeStampedValue(now, value))
        while self._samples[0].timestamp < now - window.look_back:
            self._samples.popleft()

    def push(self, window: AutoscalingWindow, *, at_once: bool = False) -> None:
        """Send the samples if they are due, and no earlier report is on its way. Needs a loop."""
        now = time.time()
        is_due = at_once or now - self._pushed_at >= window.interval
        # No report counts as zero, and thousands of idle replicas would keep the controller busy.
        if not is_due or self.is_quiet or (self._sending and not self._sending.done()):
            return
        self._pushed_at, self._reported_load = now, self._has_load()
        self._sending = asyncio.create_task(self._send(self._build(now)))

    async def _send(self, report: Any) -> None:
        try:
            try:
                await self._deliver(report)
            except ActorDiedError:
                self._controller = None  # another may have replaced it
                await self._deliver(report)
        except Exception as error:
            logger.warning("The Serve controller did not take a load report: %s", error)

    async def _deliver(self, report: Any) -> None:
        if self._controller is None:
            self._controller = await asyncio.to_thread(
                ray.get_actor, constants.SERVE_CONTROLLER_NAME, namespace=constants.SERVE_NAMESPACE
            )
        await self._controller.record_autoscaling_metrics_from_handle.remote(report)

    def _has_load(self) -> bool:
        return any(sample.value for sample in self._samples)

    def _build(self, now: float) -> Any:
        series = list(self._samples)
        mean = sum(sample.value for sample in series) / len(series)
        replicas = []
        if self._replica_id is not None:
            replicas = [common.ReplicaID(self._replica_id, self._deployment_id).to_full_id_str()]
        averages = {
            "aggregated_queued_requests": 0.0 if replicas else mean,
            "aggregated_metrics": {"running_requests": dict.fromkeys(replicas, mean)},
        }
        return common.HandleMetricReport(
            deployment_id=self._deployment_id,
            handle_id=self._reporter_id,
            # The controller drops a proxy's or replica's report unless it owns that actor.
            actor_id="gateway",
            handle_source=common.DeploymentHandleSource.UNKNOWN,
            queued_requests=[] if replicas else series,
            metrics={"running_requests": dict.fromkeys(replicas, series)},
            timestamp=now,
            **(averages if _WANTS_AVERAGES else {}),
        )
