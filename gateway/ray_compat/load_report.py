"""Load reports for Serve's autoscaler: running requests from agents, queued ones from bridges."""

import asyncio
import logging
import time
from collections import deque
from typing import Any, NamedTuple

from ray.exceptions import ActorDiedError

from . import names, report_formats
from .report_formats import Load, Sample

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


class LoadReporter:
    """One reporter's samples for one deployment. A new report replaces the last with this id.

    A sample holds until the next. The controller averages only over the time that all series
    cover, so each report reaches back a whole window, with no load before the first sample.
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
        self.last_reported = 0.0  # the sample that the autoscaler takes to hold now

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
        # The one that holds at the window's start stays.
        while samples[1].time < now - window.look_back:
            samples.popleft()

    def push(self, window: AutoscalingWindow, *, at_once: bool = False) -> None:
        """Send the samples if they are due, and no earlier report is on its way. Needs a loop."""
        now = time.time()
        if at_once:
            self._pushed_at = 0.0  # so that it stays due if it has to wait
        is_due = now - self._pushed_at >= window.interval
        # No report counts as zero, and thousands of idle replicas would keep the controller busy.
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
                self._controller = None  # another may have replaced it
                await self._deliver(load)
        except Exception as error:
            logger.warning("The Serve controller did not take a load report: %s", error)

    async def _deliver(self, load: Load) -> None:
        if self._controller is None:
            self._controller = await asyncio.to_thread(names.find_controller)
        await report_formats.deliver(self._controller, load)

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
