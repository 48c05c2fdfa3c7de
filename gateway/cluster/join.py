"""Joins a Ray cluster, or starts a local one, with errors that say what to do."""

import logging
import os
import re
import socket
import time
from typing import Any

import ray
from ray._private import services

from gateway import addresses
from gateway.errors import UserError
from gateway.settings import ClusterSettings

logger = logging.getLogger(__name__)

OLDEST_RAY = (2, 55)
NEWEST_RAY = (2, 61)


def check_version(version: str) -> None:
    major, minor = (int(part) for part in version.split(".")[:2])
    if (major, minor) < OLDEST_RAY:
        raise UserError(f"Ray {version} is too old; upgrade the cluster to Ray 2.55 or later.")
    if (major, minor) > NEWEST_RAY:
        logger.warning(
            "Ray %s is newer than this gateway was tested with. Where the agent's own check "
            "fails, requests go through Serve's proxy.",
            version,
        )


def find_cluster(address: str) -> str | None:
    """The address of a cluster that answers now."""
    if "://" in address:
        raise UserError("A bridge cannot use Ray Client; run it on a Ray node, with HOST:PORT.")
    try:
        found: str = services.canonicalize_bootstrap_address(address) or address
        socket.create_connection(addresses.split(found), timeout=2).close()
    except (OSError, ValueError):
        return None
    return found


def join(settings: ClusterSettings) -> None:
    deadline = time.monotonic() + settings.cluster_timeout
    announced = False
    while (address := find_cluster(settings.address)) is None:
        if settings.cluster_timeout and time.monotonic() > deadline:
            place = "on this machine" if settings.address == "auto" else f"at {settings.address}"
            raise UserError(
                f"No Ray cluster answers {place}; start one, correct --address, or pass "
                "--cluster-timeout 0 to keep waiting."
            )
        if not announced:
            logger.info("Waiting for a Ray cluster (--address %s).", settings.address)
            announced = True
        time.sleep(0.5)
    _init(address=address, log_to_driver=False)


def start_local() -> None:
    _init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1")


def describe_node() -> dict[str, Any]:
    node_id = ray.get_runtime_context().get_node_id()
    labels = {node["NodeID"]: node["Labels"] for node in ray.nodes()}.get(node_id, {})
    return {
        "cluster": ray._private.worker.global_worker.node.session_name,
        "ray": ray.__version__,
        "node": node_id,
        "zone": labels.get("ray.io/availability-zone") or labels.get("ray.io/availability_zone"),
    }


def uses_tls() -> bool:
    return os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")


def _init(**options: Any) -> None:
    try:
        ray.init(namespace="serve", logging_level=logging.ERROR, **options)
    except Exception as error:
        if explanation := _explain(error):
            raise UserError(explanation) from None
        raise


def _explain(error: Exception) -> str | None:
    text = str(error)
    if "Version mismatch" in text:
        found = re.findall(r"Ray: (\S+)\s+Python: (\S+)", text)
        theirs, ours = (f"Ray {ray_} on Python {python}" for ray_, python in found[:2])
        return (
            f"The cluster runs {theirs} and this process {ours}; install the cluster's versions "
            "here, or run `gateway bridge` on the cluster and use --bridge."
        )
    if "Authentication" in type(error).__name__ or re.search(r"(?i)auth\w* ?token", text):
        return (
            "The Ray cluster wants another token; set RAY_AUTH_MODE=token, and put the cluster's "
            "token in RAY_AUTH_TOKEN or ~/.ray/auth_token."
        )
    return None
