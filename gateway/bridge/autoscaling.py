"""Tells Serve's autoscaler what waits in the gateways' queues."""

from collections.abc import Mapping

from gateway.bridge.controller import ControllerWatch, Key, deployment_id
from gateway.ray_compat.load_report import LoadReport


class QueueReporter:
    """Reports for one gateway, under that gateway's id, so that a failover replaces them."""

    def __init__(self, gateway_id: str, watch: ControllerWatch) -> None:
        self._gateway_id = gateway_id
        self._watch = watch
        self._queued: Mapping[Key, int] = {}
        self._reports: dict[Key, LoadReport] = {}

    def update(self, queued: Mapping[Key, int]) -> None:
        newly_waiting = queued.keys() - self._queued.keys()
        self._queued = queued
        self.report(newly_waiting)

    def report(self, newly_waiting: set[Key] | frozenset[Key] = frozenset()) -> None:
        view, controller = self._watch.view, self._watch.controller
        for key in {*self._reports, *self._queued}:
            config = getattr(view.configs.get(key), "autoscaling_config", None)
            if config is None or controller is None:
                self._reports.pop(key, None)
                continue
            # A deployment without replicas starts as soon as the autoscaler hears of a request.
            urgent = key not in self._reports or (key in newly_waiting)
            if key not in self._reports:
                reporter_id = f"gateway-{self._gateway_id}-{key[0]}-{key[1]}"
                self._reports[key] = LoadReport(deployment_id(key), reporter_id)
            report = self._reports[key]
            if urgent or report.sample_is_due(config):
                report.add(self._queued.get(key, 0), config)
            report.push(controller, config, at_once=urgent)
            if report.is_quiet and key not in self._queued:
                del self._reports[key]
