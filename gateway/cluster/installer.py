"""Keeps an agent in every replica that can receive traffic."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from gateway.certificates import new_identity
from gateway.cluster import remote
from gateway.wire.handshake import link_key

logger = logging.getLogger(__name__)

ray.cloudpickle.register_pickle_by_value(remote)

_LEASE_SECONDS = 600.0
_RENEW_SECONDS = 60.0
_RETRY_SECONDS = 10.0
_SHIPPED = ("wire", "cluster/agent")


@cache
def agent_package() -> tuple[str, dict[str, str]]:
    """The agent's sources by module name. The name holds their hash, so versions can coexist."""
    root = Path(__file__).parent.parent
    files = {"": "", ".cluster": ""}
    for folder in _SHIPPED:
        for path in sorted((root / folder).glob("*.py")):
            name = f".{folder.replace('/', '.')}.{path.stem}".removesuffix(".__init__")
            files[name] = path.read_text(encoding="utf-8")
    package = "serve_gateway_" + hashlib.sha256(repr(files).encode()).hexdigest()[:12]
    return package, {package + name: source for name, source in files.items()}


@dataclass
class Installation:
    task: asyncio.Task[None] | None = None
    port: int | None = None
    error: str | None = None


class Installer:
    def __init__(
        self,
        secrets: Sequence[str],
        ports: tuple[int, int] | None,
        encrypt: bool,
        on_change: Callable[[], None],
    ) -> None:
        self.installations: dict[str, Installation] = {}
        self._secrets = secrets
        self._ports = ports
        self._encrypt = encrypt
        self._on_change = on_change
        self._grpc_methods: Mapping[str, Any] = {}

    def follow(self, replicas: Mapping[str, Any], grpc_methods: Mapping[str, Any]) -> None:
        """`replicas` holds Serve's description of each replica that needs an agent, by id."""
        methods_changed = grpc_methods != self._grpc_methods
        self._grpc_methods = grpc_methods
        for replica_id, installation in list(self.installations.items()):
            if installation.task and (methods_changed or replica_id not in replicas):
                installation.task.cancel()
                installation.task = None
            if replica_id not in replicas:
                del self.installations[replica_id]
        for replica_id, info in replicas.items():
            installation = self.installations.setdefault(replica_id, Installation())
            if installation.task is None:
                installation.task = asyncio.create_task(self._keep(replica_id, info, installation))

    async def _keep(self, replica_id: str, info: Any, installation: Installation) -> None:
        while True:
            try:
                actor = await asyncio.to_thread(info.get_actor_handle)
                result = await actor.__ray_call__.remote(
                    remote.install_agent, *agent_package(), self._orders(replica_id, info)
                )
            except RayTaskError as error:
                result = {"error": repr(error.cause)}
            except (RayError, ValueError) as error:
                # Most likely the replica has died, and is about to leave the table.
                logger.info("Could not reach replica %s: %s", replica_id, type(error).__name__)
                await asyncio.sleep(1)
                continue
            outcome = (result.get("port"), result.get("error"))
            if outcome != (installation.port, installation.error):
                installation.port, installation.error = outcome
                if installation.error:
                    logger.warning("No agent in replica %s: %s", replica_id, installation.error)
                self._on_change()
            await asyncio.sleep(_RETRY_SECONDS if installation.error else _RENEW_SECONDS)

    def _orders(self, replica_id: str, info: Any) -> dict[str, Any]:
        return {
            "host": info.node_ip,
            "ports": self._ports,
            "keys": [link_key(secret, replica_id) for secret in self._secrets],
            "identity": new_identity() if self._encrypt else None,
            "lease": _LEASE_SECONDS,
            "grpc_methods": self._grpc_methods,
        }
