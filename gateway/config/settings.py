"""A process's options, from the command line or `GATEWAY_*` variables. Fixed while it runs."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from gateway.base.errors import UserError

SERVE_HOST_VARIABLE = "RAY_SERVE_DEFAULT_HTTP_HOST"
TOKEN_VARIABLES = ("GATEWAY_TOKEN", "GATEWAY_TOKEN_ALT")
_MAX_DEFAULT_WORKERS = 8


@dataclass(frozen=True)
class DeploySettings:
    """What `gateway run` deploys. The names are those of `serve run`."""

    target: str  # an import path, or a Serve configuration file
    arguments: dict[str, str] = field(default_factory=dict)  # for a builder
    runtime_env: dict[str, Any] = field(default_factory=dict)
    app_dir: str = "."
    name: str = "default"
    route_prefix: str = "/"
    reload: bool = False
    metrics_export_port: int | None = None

    @property
    def is_file(self) -> bool:
        return self.target.endswith((".yaml", ".yml")) or os.path.isfile(self.target)


@dataclass(frozen=True)
class ClusterSettings:
    """How a bridge joins Ray."""

    address: str = "auto"
    cluster_timeout: float = 30.0
    link_ports: tuple[int, int] | None = None
    link_handles: tuple[str, ...] = ("auto",)  # applications, or just "auto", "all" or "off"
    meter: bool = True  # whether the bridge measures composed applications in their replicas
    encrypt: bool = False
    deploy: DeploySettings | None = None


@dataclass(frozen=True)
class Settings:
    bridges: tuple[tuple[str, int], ...] = ()
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int = 9000
    admin_host: str = "127.0.0.1"
    admin_port: int = 9901
    workers: int = 1
    engine: str = "auto"
    config: str | None = None
    drain_delay: float = 5.0
    drain_timeout: float = 30.0
    zone: str | None = None
    access_log: str = "off"
    server_timing: bool = False
    trace: bool = False
    cluster: ClusterSettings = field(default_factory=ClusterSettings)


def tokens_from_environment() -> tuple[str, ...]:
    """The shared secret, and the one that is accepted beside it during a rotation."""
    values = (os.environ.get(name, "").strip() for name in TOKEN_VARIABLES)
    return tuple(value for value in values if value)


def is_service_link(value: str) -> bool:
    """Kubernetes gives every pod such a GATEWAY_PORT if a Service is named gateway."""
    return value.startswith(("tcp://", "udp://", "sctp://"))


def default_workers(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    usable = min(cpus or 1, _cpu_quota(cgroup))
    return max(1, min(_MAX_DEFAULT_WORKERS, int(usable // 2)))


def _cpu_quota(cgroup: Path) -> float:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        paths = [cgroup / name for name in files]
        if all(path.exists() for path in paths):
            quota, period = " ".join(path.read_text() for path in paths).split()
            return math.inf if quota in ("max", "-1") else int(quota) / int(period)
    return math.inf


def deploy_settings(
    target: str,
    arguments: Sequence[str],
    runtime_env: str | None,
    runtime_env_json: str | None,
    working_dir: str | None,
    **others: Any,
) -> DeploySettings:
    """Reads the options that `gateway run` has in common with `serve run`."""
    environment = _runtime_env(runtime_env, runtime_env_json)
    if working_dir is not None:
        environment["working_dir"] = working_dir
    return DeploySettings(target, dict(map(_argument, arguments)), environment, **others)


def _argument(text: str) -> tuple[str, str]:
    key, _, value = text.partition("=")
    if not key or not value:
        raise UserError(f"{text!r} is not an argument for the builder; write KEY=VALUE.")
    return key, value


def _runtime_env(path: str | None, text: str | None) -> dict[str, Any]:
    if path is not None and text is not None:
        raise UserError("Give either --runtime-env or --runtime-env-json, not both.")
    source = "--runtime-env-json" if path is None else path
    try:
        found = (
            json.loads(text or "{}") if path is None else yaml.safe_load(Path(path).read_bytes())
        )
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"{source} does not parse: {' '.join(str(error).split())}.") from None
    if not isinstance(found, dict):
        raise UserError(f'{source} must be a mapping, such as {{"pip": ["requests"]}}.')
    return found
