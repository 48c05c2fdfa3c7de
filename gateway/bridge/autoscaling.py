"""Tells Serve's autoscaler what waits in the gateways' queues."""

from collections.abc import Collection, Mapping

from gateway.bridge.controller import ControllerWatch
from gateway.control.records import DeploymentKey
from gateway.ray_compat.load_report import LoadReporter


class QueueReporter:
    """Reports under its gateway's id, so that after a failover the next bridge's replace them."""

    def __init__(self, gateway_id: str, watch: ControllerWatch) -> None:
        self._gateway_id = gateway_id
        self._watch = watch
        self._queued: Mapping[DeploymentKey, int] = {}
        self._reporters: dict[DeploymentKey, LoadReporter] = {}

    def update(self, queued: Mapping[DeploymentKey, int]) -> None:
        newly_waiting = queued.keys() - self._queued.keys()
        self._queued = queued
        self.report(newly_waiting)

    def report(self, newly_waiting: Collection[DeploymentKey] = ()) -> None:
        for key in {*self._reporters, *self._queued}:
            config = self._watch.view.configs.get(key)
            window = config.autoscaling if config else None
            if window is None or self._watch.controller is None:
                self._reporters.pop(key, None)
                continue
            # A deployment without replicas starts as soon as the autoscaler hears of a request.
            urgent = key not in self._reporters or key in newly_waiting
            if key not in self._reporters:
                reporter_id = f"gateway-{self._gateway_id}-{key[0]}-{key[1]}"
                self._reporters[key] = LoadReporter(key, reporter_id)
            reporter = self._reporters[key]
            if urgent or reporter.sample_is_due(window):
                reporter.add(self._queued.get(key, 0), window)
            reporter.push(window, at_once=urgent)
            if reporter.is_quiet and key not in self._queued:
                del self._reporters[key]
