"""Keeps an agent in every replica that can receive traffic."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from gateway.base.certificates import new_identity
from gateway.bridge import remote
from gateway.bridge.controller import Key
from gateway.wire.handshake import link_key

logger = logging.getLogger(__name__)

ray.cloudpickle.register_pickle_by_value(remote)

_LEASE_SECONDS = 600.0
_RENEW_SECONDS = 60.0
_RETRY_SECONDS = 10.0
_SHIPPED = ("wire", "routing", "agent", "ray_compat")


@cache
def agent_package() -> tuple[str, dict[str, str]]:
    """The agent's sources by module name. The name holds their hash, so versions can coexist."""
    root = Path(__file__).parent.parent
    files = {"": ""}
    for folder in _SHIPPED:
        for path in sorted((root / folder).rglob("*.py")):
            name = ".".join(path.relative_to(root).with_suffix("").parts)
            files["." + name.removesuffix(".__init__")] = path.read_text(encoding="utf-8")
    package = "serve_gateway_" + hashlib.sha256(repr(files).encode()).hexdigest()[:12]
    return package, {package + name: source for name, source in files.items()}


@dataclass
class Installation:
    info: Any  # Serve's RunningReplicaInfo
    task: asyncio.Task[None] | None = None
    port: int | None = None
    error: str | None = None


class Installer:
    def __init__(
        self,
        secrets: Sequence[str],
        ports: tuple[int, int] | None,
        encrypt: bool,
        on_change: Callable[[Key], None],
    ) -> None:
        self.installations: dict[Key, dict[str, Installation]] = {}  # by deployment and replica
        self._secrets = secrets
        self._ports = ports
        self._encrypt = encrypt
        self._on_change = on_change
        self._grpc_methods: Mapping[str, Any] = {}

    def follow(self, key: Key, replicas: Iterable[Any]) -> None:
        """`replicas` are Serve's descriptions of all that this deployment has now."""
        infos = {i.replica_id.unique_id: i for i in replicas if not i.is_cross_language}
        installations = self.installations.setdefault(key, {})
        for replica_id in installations.keys() - infos.keys():
            if task := installations.pop(replica_id).task:
                task.cancel()
        for replica_id in infos.keys() - installations.keys():
            installations[replica_id] = Installation(infos[replica_id])
            self._start(key, installations[replica_id])
        if not installations:
            del self.installations[key]

    def set_grpc_methods(self, methods: Mapping[str, Any]) -> None:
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

    def _start(self, key: Key, installation: Installation) -> None:
        if installation.task is not None:
            installation.task.cancel()
        installation.task = asyncio.create_task(self._keep(key, installation))

    async def _keep(self, key: Key, installation: Installation) -> None:
        replica_id = installation.info.replica_id.unique_id
        reachable = True
        while True:
            try:
                result = await self._install(installation)
            except RayTaskError as error:
                result = {"error": repr(error.cause)}
            except (RayError, ValueError) as error:
                # Most likely the replica has died, and is about to leave the table.
                if reachable:
                    logger.info("Could not reach replica %s: %s", replica_id, type(error).__name__)
                reachable = False
                await asyncio.sleep(1)
                continue
            except Exception as error:
                result = {"error": repr(error)}
            reachable = True
            outcome = (result.get("port"), result.get("error"))
            if outcome != (installation.port, installation.error):
                installation.port, installation.error = outcome
                if installation.error:
                    logger.warning("No agent in replica %s: %s", replica_id, installation.error)
                self._on_change(key)
            await asyncio.sleep(_RETRY_SECONDS if installation.error else _RENEW_SECONDS)

    async def _install(self, installation: Installation) -> Any:
        info = installation.info
        package, sources = agent_package()
        actor = await asyncio.to_thread(info.get_actor_handle)
        return await actor.__ray_call__.remote(
            remote.install_agent,
            package,
            sources if installation.port is None else {},
            self._orders(info.replica_id.unique_id, info),
        )

    def _orders(self, replica_id: str, info: Any) -> dict[str, Any]:
        return {
            "host": info.node_ip,
            "ports": self._ports,
            "keys": [link_key(secret, replica_id) for secret in self._secrets],
            "identity": new_identity() if self._encrypt else None,
            "lease": _LEASE_SECONDS,
            "grpc_methods": self._grpc_methods,
        }
