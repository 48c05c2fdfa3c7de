"""Keeps an agent in every replica that gateways reach, or whose handle calls go on the link."""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from gateway.base.certificates import new_identity
from gateway.config.settings import ClusterSettings
from gateway.control.messages import encode
from gateway.control.records import DeploymentKey, GrpcMethod
from gateway.ray_compat import names, version
from gateway.ray_compat.driver.actor_calls import CallError, RemoteError
from gateway.ray_compat.driver.descriptions import RunningReplica
from gateway.wire.handshake import link_key

logger = logging.getLogger(__name__)

_LEASE_SECONDS = 600.0
_RENEW_SECONDS = 60.0
_RETRY_SECONDS = 10.0
_SHIPPED = ("wire", "routing", "agent", "ray_compat")
_NOT_SHIPPED = "ray_compat.driver"  # It runs only in the bridge.


@cache
def agent_package() -> tuple[str, dict[str, str]]:
    """The agent's sources by module name. The name holds their hash, so versions can coexist."""
    root = Path(__file__).parent.parent
    files = {"": ""}
    for folder in _SHIPPED:
        for path in sorted((root / folder).rglob("*.py")):
            name = ".".join(path.relative_to(root).with_suffix("").parts)
            if not name.startswith(_NOT_SHIPPED):
                files["." + name.removesuffix(".__init__")] = path.read_text(encoding="utf-8")
    package = "serve_gateway_" + hashlib.sha256(repr(files).encode()).hexdigest()[:12]
    return package, {package + name: source for name, source in files.items()}


@dataclass
class Installation:
    replica: RunningReplica
    task: asyncio.Task[None] | None = None
    port: int | None = None
    error: str | None = None
    grpc_methods: tuple[str, ...] | None = None  # the paths of those that the deployment has


class Installer:
    def __init__(
        self,
        settings: ClusterSettings,
        secrets: Sequence[str],
        on_change: Callable[[DeploymentKey], None],
    ) -> None:
        self.installations: dict[DeploymentKey, dict[str, Installation]] = {}  # by replica id
        self._turning_off: dict[DeploymentKey, dict[str, asyncio.Task[None]]] = {}
        self._settings = settings
        self._secrets = secrets
        self._on_change = on_change
        self._grpc_methods: Mapping[str, GrpcMethod] = {}

    def follow(
        self, key: DeploymentKey, replicas: Iterable[RunningReplica], published: bool = True
    ) -> None:
        """`replicas` are all that this deployment has now. Gateways reach only published ones."""
        current = {replica.id: replica for replica in replicas if not replica.is_java}
        if published or self._handle_mode(key) != "off":
            self._turning_off.pop(key, None)
        else:
            self._turn_handles_off(key, current)
            current = {}
        installations = self.installations.setdefault(key, {})
        for replica_id in installations.keys() - current.keys():
            if task := installations.pop(replica_id).task:
                task.cancel()
        for replica_id in current.keys() - installations.keys():
            installations[replica_id] = Installation(current[replica_id])
            self._start(key, installations[replica_id])
        if not installations:
            del self.installations[key]

    def set_grpc_methods(self, methods: Mapping[str, GrpcMethod]) -> None:
        if methods != self._grpc_methods:
            self._grpc_methods = methods
            for key, installations in self.installations.items():
                for installation in installations.values():
                    self._start(key, installation)

    def count_pending(self) -> int:
        return sum(
            installation.port is None and installation.error is None
            for installations in self.installations.values()
            for installation in installations.values()
        )

    def _handle_mode(self, key: DeploymentKey) -> str:
        """Which of this deployment's handle calls take the link: "all", "auto" or "off"."""
        option = tuple(self._settings.link_handles)
        if option == ("auto",):
            # Where no call can be carried, replicas that gateways do not reach need no agent.
            is_too_old = version.release_of(version.installed()) < version.OLDEST_FOR_HANDLES
            return "off" if is_too_old or names.HANDLES.lost else "auto"
        is_named = "all" in option or key[0] in option
        return "all" if is_named and option != ("off",) else "off"

    def _turn_handles_off(self, key: DeploymentKey, replicas: Mapping[str, RunningReplica]) -> None:
        """Tell each replica once, because a bridge with other options may have turned them on."""
        told = self._turning_off.pop(key, {})
        if replicas:
            self._turning_off[key] = {
                replica_id: told.get(replica_id) or asyncio.create_task(_turn_off(replica))
                for replica_id, replica in replicas.items()
            }

    def _start(self, key: DeploymentKey, installation: Installation) -> None:
        if installation.task is not None:
            installation.task.cancel()
        installation.task = asyncio.create_task(self._keep_installed(key, installation))

    async def _keep_installed(self, key: DeploymentKey, installation: Installation) -> None:
        replica_id = installation.replica.id
        reachable = True
        while True:
            port = problem = methods = None
            try:
                port, methods = await self._install(key, installation)
            except RemoteError as error:
                problem = str(error)
            except CallError as error:
                # Most likely the replica has died, and is about to leave the table.
                if reachable:
                    logger.info("Could not reach replica %s: %s", replica_id, error)
                reachable = False
                await asyncio.sleep(1)
                continue
            except Exception as error:
                problem = repr(error)
            reachable = True
            known = (installation.port, installation.error, installation.grpc_methods)
            if (port, problem, methods) != known:
                installation.port, installation.error = port, problem
                installation.grpc_methods = methods
                if problem:
                    logger.warning("No agent in replica %s: %s", replica_id, problem)
                self._on_change(key)
            await asyncio.sleep(_RETRY_SECONDS if problem else _RENEW_SECONDS)

    async def _install(
        self, key: DeploymentKey, installation: Installation
    ) -> tuple[int, tuple[str, ...]]:
        replica = installation.replica
        # Plain values only, because the replica cannot import our types.
        bootstrap = {
            "host": replica.node_ip,
            "ports": self._settings.link_ports,
            "keys": [link_key(secret, replica.id) for secret in self._secrets],
            "identity": new_identity() if self._settings.encrypt else None,
            "lease": _LEASE_SECONDS,
            "grpc_methods": {path: encode(method) for path, method in self._grpc_methods.items()},
            "link_handles": self._handle_mode(key),
        }
        package, sources = agent_package()
        is_renewal = installation.port is not None
        return await replica.actor.install_agent(package, {} if is_renewal else sources, bootstrap)


async def _turn_off(replica: RunningReplica) -> None:
    with contextlib.suppress(CallError):  # If it is alive, its agent's lease runs out instead.
        await replica.actor.turn_handles_off()
