"""Tells Serve's autoscaler what waits in the gateways' queues."""

from collections.abc import Mapping

from gateway.bridge.controller import ControllerWatch
from gateway.control.records import DeploymentKey
from gateway.ray_compat import names
from gateway.ray_compat.load_report import LoadReporter


class QueueReporter:
    """Reports under its gateway's id, so that after a failover the next bridge's replace them."""

    def __init__(self, gateway_id: str, watch: ControllerWatch) -> None:
        self._gateway_id = gateway_id
        self._watch = watch
        self._queued: Mapping[DeploymentKey, int] = {}
        self._reporters: dict[DeploymentKey, LoadReporter] = {}

    def update(self, queued: Mapping[DeploymentKey, int]) -> None:
        self._queued = queued
        self.report()

    def report(self) -> None:
        for key in {*self._reporters, *self._queued}:
            config = self._watch.view.configs.get(key)
            window = config.autoscaling if config else None
            if window is None or self._watch.controller is None or names.AUTOSCALING.lost:
                self._reporters.pop(key, None)
                continue
            if key not in self._reporters:
                reporter_id = f"gateway-{self._gateway_id}-{key[0]}-{key[1]}"
                self._reporters[key] = LoadReporter(key, reporter_id)
            reporter, length = self._reporters[key], self._queued.get(key, 0)
            if length != reporter.last_sample or reporter.sample_is_due(window):
                reporter.add(length, window)
            reporter.push(window, at_once=_is_urgent(length, reporter.last_reported))
            if reporter.is_quiet and key not in self._queued:
                del self._reporters[key]


def _is_urgent(length: int, last_reported: float) -> bool:
    """The autoscaler takes the last length that it was told to hold until the next report."""
    if not last_reported:
        return length > 0  # a deployment without replicas starts on hearing of a request
    return length <= last_reported / 2
