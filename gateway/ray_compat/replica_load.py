"""Tells Serve's autoscaler how many of the agent's calls are running."""

import os
from collections.abc import Callable
from typing import Any

from . import names
from .load_report import LoadReporter, autoscaling_window


class ReplicaLoad:
    def __init__(self, replica: Any) -> None:
        self._replica = replica
        self._reports_for_itself: Callable[[], bool] = getattr(
            replica._metrics_manager,
            "should_collect_ongoing_requests",
            lambda: not names.constant("RAY_SERVE_COLLECT_AUTOSCALING_METRICS_ON_HANDLE", True),
        )
        self._reporter = LoadReporter(
            (replica._deployment_id.app_name, replica._deployment_id.name),
            f"gateway-agent-{os.urandom(8).hex()}",
            replica._replica_id.unique_id,
        )

    def report(self, take_mean_load: Callable[[], float]) -> None:
        replica = self._replica
        window = autoscaling_window(replica._deployment_config)
        # A replica that reports for itself already counts the agent's calls.
        if window is None or self._reports_for_itself():
            take_mean_load()  # so that the first sample after a change of config is fresh
            return
        if self._reporter.sample_is_due(window):
            self._reporter.add(take_mean_load(), window)
        self._reporter.push(window)
