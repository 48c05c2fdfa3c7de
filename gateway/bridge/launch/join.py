"""Joins a Ray cluster, or starts a local one, with errors that say what to do."""

import asyncio
import contextlib
import logging
import math
import os
import re
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ray

from gateway.base import addresses, logs
from gateway.base.errors import UserError
from gateway.config.settings import ClusterSettings, DeploySettings
from gateway.ray_compat import driver, version

logger = logging.getLogger(__name__)

_ray_init = ray.init  # `Startup` replaces the public name
_PRELOAD_VARIABLE = "RAY_preload_python_modules"
_RAYLET_SECONDS = 5.0  # how long a raylet may take to start after its cluster answers
_SETTINGS_FRAME = b"\x04"
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes(3) + _SETTINGS_FRAME + bytes(5)


@contextlib.contextmanager
def deferred_output() -> Iterator[None]:
    """Hold back all output, also Ray's C++ code's. Drop it on a `UserError`, which says more."""
    logs.flush()
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with tempfile.TemporaryFile() as held:
        try:
            for descriptor in originals:
                os.dup2(held.fileno(), descriptor)
            yield
        except UserError:
            held.truncate(0)
            raise
        finally:
            for descriptor, original in originals.items():
                os.dup2(original, descriptor)
                os.close(original)
            held.seek(0)
            os.write(2, held.read())


def find_cluster(address: str) -> str | None:
    """The address of a cluster that answers now."""
    try:
        found = driver.resolve_address(address)
        with socket.create_connection(addresses.split(found), timeout=2) as sock:
            # Ray would try for minutes to join a dashboard's or a proxy's port.
            return found if uses_tls() or _speaks_http2(sock) else None
    except (OSError, ValueError):
        return None


def _speaks_http2(sock: socket.socket) -> bool:
    sock.sendall(_HTTP2_GREETING)
    try:
        return sock.recv(9)[3:4] == _SETTINGS_FRAME
    except TimeoutError:
        return True  # A busy GCS, most likely; a web server would have sent an error.


def join(settings: ClusterSettings, options: Mapping[str, Any] = {}) -> Any:
    """`options` are for `ray.init`, whose result this returns."""
    wanted = settings.address
    if wanted == "auto":
        wanted = os.environ.get("RAY_ADDRESS") or wanted
    _check_address(wanted)
    deadline = time.monotonic() + (settings.cluster_timeout or math.inf)
    place = "on this machine" if wanted == "auto" else f"at {wanted}"
    announced = False
    while True:
        problem = (
            f"No Ray cluster answers {place}; start one, correct --address, or pass "
            "--cluster-timeout 0 to keep waiting."
        )
        if address := find_cluster(wanted):
            _warn_if_raylet_is_hidden()
            try:
                with deferred_output():
                    return _init(settings.deploy, {**options, "address": address})
            except ConnectionError as error:
                # A cluster that is still starting fails in the same way, so try again.
                logger.info("Could not join: %s", str(error.__cause__ or error).partition("\n")[0])
                problem = (
                    f"Cannot join a Ray cluster at {address}; give --address the head's GCS port "
                    "(6379 by default), and run this on one of the cluster's nodes."
                )
        if time.monotonic() > deadline:
            raise UserError(problem)
        if not announced:
            logger.info("Waiting for a Ray cluster %s.", place)
            announced = True
        time.sleep(0.5)


def _warn_if_raylet_is_hidden() -> None:
    """From Ray 2.55 a driver looks for its raylet among the processes, silently and for long."""
    if version.release_of(version.installed()) < (2, 55) or sys.platform != "linux":
        return
    deadline = time.monotonic() + _RAYLET_SECONDS
    while not any(map(_is_raylet, Path("/proc").glob("[0-9]*"))):
        if time.monotonic() > deadline:
            logger.warning(
                "Ray answers, but no raylet is among the processes here, so the bridge cannot "
                "join. Run it on a Ray node; in a pod, set shareProcessNamespace: true."
            )
            return
        time.sleep(0.5)


def _is_raylet(process: Path) -> bool:
    try:
        return (process / "comm").read_bytes() == b"raylet\n"
    except OSError:
        return False  # It has just ended.


def wants_local(address: str) -> bool:
    """Whether to start a local cluster. Never in place of a named one that does not answer."""
    if address == "auto" and not os.environ.get("RAY_ADDRESS"):
        return find_cluster(address) is None
    return address == "local"


def start_local(deploy: DeploySettings, options: Mapping[str, Any]) -> Any:
    logger.info("Starting a Ray cluster on this machine.")
    # A small machine that is starting everything at once needs longer than Serve expects.
    os.environ.setdefault("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")
    if deploy.app_dir != ".":
        # Ray's workers search only the driver's working directory by themselves.
        paths = [os.path.abspath(deploy.app_dir), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    preloaded = [os.environ.get(_PRELOAD_VARIABLE), f"{__package__}.preload"]
    os.environ[_PRELOAD_VARIABLE] = ",".join(filter(None, preloaded))
    # `serve status` and `serve deploy` talk to the dashboard.
    ours = {"address": "local", "dashboard_host": "127.0.0.1", **driver.confine_to_loopback()}
    return _init(deploy, {**ours, **driver.metrics_options(deploy.metrics_export_port), **options})


def _check_address(address: str) -> None:
    if "://" in address:
        raise UserError(
            f"A bridge cannot join through {address}; run it on a Ray node, and give --address "
            "the head's HOST:PORT."
        )
    if address != "auto":
        try:
            addresses.split(address)
        except ValueError as error:
            raise UserError(f"{error}; give --address the head's, or auto.") from None


async def wait_for_raylet_to_end(address: tuple[str, int]) -> None:
    """Ray leaves a driver running for good if a new cluster answers at its old one's address."""
    while True:
        try:
            reader, writer = await asyncio.open_connection(*address)
            with contextlib.closing(writer):
                # The raylet also closes idle connections, so only a refusal proves its end.
                while await reader.read(4096):
                    pass
        except ConnectionRefusedError:
            return
        except OSError as error:
            logger.debug("The connection to the raylet broke: %s", error)
        await asyncio.sleep(0.2)


def uses_tls() -> bool:
    return os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")


def _init(deploy: DeploySettings | None, options: Mapping[str, Any]) -> Any:
    defaults = {
        "namespace": "serve",
        "logging_level": logging.ERROR,
        "log_to_driver": deploy is not None,
        "runtime_env": (deploy and deploy.runtime_env) or None,
    }
    try:
        context = _ray_init(**{**defaults, **options})
    except Exception as error:
        if explanation := _explain(error):
            raise UserError(explanation) from None
        if deploy and deploy.runtime_env and isinstance(error, ValueError | TypeError):
            raise UserError(f"Ray refuses the runtime environment: {error}") from None
        raise
    if deploy is not None:
        # Serve's own log level is not used, because it would apply to the application's logger too.
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        driver.hide_serve_info_logs()
    return context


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
