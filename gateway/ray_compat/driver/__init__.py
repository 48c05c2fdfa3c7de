"""The bridge's side of Ray. Nothing in this package is shipped into replicas.

This module is the process as a Ray driver: its cluster, its node and the logs that Ray relays.
"""

import os
import re
from typing import Any, NamedTuple, NoReturn

import ray

from .. import names

_SERVE_ACTORS = ("ServeController", "ProxyActor", "HAProxyManager")
_LOG_RECORD_START = re.compile(r"(DEBUG|INFO|WARNING|ERROR|CRITICAL) \d{4}-")


class Node(NamedTuple):
    cluster: str = ""  # Ray's session name
    ray_version: str = ""
    id: str | None = None
    zone: str | None = None


def resolve_address(address: str) -> str:
    """The HOST:PORT that `ray.init` would join. Raises `OSError` or `ValueError` without one."""
    if names.CLUSTER_LOOKUP.lost:
        return "127.0.0.1:6379" if address == "auto" else address
    from ray._private import services

    return str(services.canonicalize_bootstrap_address(address) or address)


def confine_to_loopback() -> dict[str, str]:
    """Keep a local cluster on loopback. Returns the arguments that `ray.init` needs for that."""
    from ray._private import ray_constants

    # Ray's children read the variable. This process has read it already, into the constant.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    return {"_node_ip_address": "127.0.0.1"}


def metrics_options(port: int | None) -> dict[str, int]:
    """The arguments that `ray.init` needs to export a local cluster's metrics at that port."""
    return {} if port is None else {"_metrics_export_port": port}


def leave() -> None:
    """Disconnect from Ray, and end any thread that tries to connect again.

    Otherwise a later call to Ray or Serve would join any cluster that it finds, or start one.
    """

    def end_thread(*_: Any, **__: Any) -> NoReturn:
        raise SystemExit

    ray.init = end_thread
    ray.shutdown()


def own_node() -> Node:
    entry = _own_entry()
    labels = entry["Labels"]
    return Node(
        cluster=_session_name(),
        ray_version=ray.__version__,
        id=entry["NodeID"],
        zone=labels.get("ray.io/availability-zone") or labels.get("ray.io/availability_zone"),
    )


def _session_name() -> str:
    context = ray.get_runtime_context()
    if hasattr(context, "get_session_name"):
        return str(context.get_session_name())
    return str(context.worker.node.session_name)


def raylet_address() -> tuple[str, int]:
    entry = _own_entry()
    return entry["NodeManagerAddress"], entry["NodeManagerPort"]


def _own_entry() -> Any:
    node_id = ray.get_runtime_context().get_node_id()
    return next(entry for entry in ray.nodes() if entry["NodeID"] == node_id)


def hide_serve_info_logs() -> None:
    """Of the lines that Serve's own actors log, print only warnings. Call after `ray.init`."""
    if names.QUIET_LOG.lost:
        return
    from ray._private.ray_logging import global_worker_stdstream_dispatcher

    global_worker_stdstream_dispatcher.remove_handler("ray_print_logs")
    global_worker_stdstream_dispatcher.add_handler("ray_print_logs", _LogPrinter())


class _LogPrinter:
    def __init__(self) -> None:
        # A log record of many lines, such as a traceback, can span two batches.
        self._in_warning = False

    def __call__(self, batch: dict[str, Any]) -> None:
        from ray._private import worker

        if str(batch.get("actor_name")).startswith(_SERVE_ACTORS):
            batch = {**batch, "lines": list(filter(self._is_warning, batch["lines"]))}
        elif batch.get("task_name") == "build_serve_application":
            # This task imports the application, whose own output must stay.
            batch = {**batch, "lines": [n for n in batch["lines"] if " controller build_" not in n]}
        worker.print_to_stdstream(batch, ignore_prefix=False)

    def _is_warning(self, line: str) -> bool:
        if start := _LOG_RECORD_START.match(line):
            self._in_warning = start[1] not in ("DEBUG", "INFO")
        return self._in_warning
