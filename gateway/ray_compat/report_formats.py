"""A load report, in the form that the installed Ray's controller takes."""

from collections.abc import Awaitable
from typing import Any, NamedTuple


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


def deliver(controller: Any, load: Load) -> Awaitable[Any]:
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
