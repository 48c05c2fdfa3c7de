"""Runs the bridge's Ray driver as a child, on a socket that outlives it."""

import dataclasses
import importlib.util
import socket
from collections.abc import Mapping, Sequence
from typing import Any

from gateway.base.errors import UserError
from gateway.config.settings import TOKEN_VARIABLES, ClusterSettings
from gateway.supervisor.child import Child

# Enough for a local cluster to stop.
STOP_SECONDS = 20.0


class BridgeChild(Child):
    module = "gateway.bridge.main"

    def __init__(
        self,
        sock: socket.socket,
        settings: ClusterSettings,
        tokens: Sequence[str],
        taken_ports: Sequence[int] = (),
        secret_variables: Sequence[str] = (),
    ) -> None:
        if importlib.util.find_spec("ray") is None:
            raise UserError(
                "Ray is not installed here; install the cluster's version of ray[serve], or run "
                "`gateway bridge` on the cluster and use --bridge."
            )
        # A local cluster inherits the environment, and user code must not see our secrets.
        super().__init__("bridge", [sock.fileno()], [*TOKEN_VARIABLES, *secret_variables])
        self._environment["RAY_USAGE_STATS_ENABLED"] = "0"
        self._sock = sock
        self._settings = settings
        self._tokens = tokens
        self._taken_ports = taken_ports

    def bootstrap(self) -> dict[str, Any]:
        return {
            "settings": dataclasses.asdict(self._settings),
            "tokens": self._tokens,
            "listener": self._sock.fileno(),
            "taken_ports": self._taken_ports,
        }

    def on_message(self, message: Mapping[str, Any]) -> None:
        if message["type"] == "started" and not message["own_cluster"]:
            # A successor waits for the cluster to come back, and must not undo later deploys.
            self._settings = dataclasses.replace(self._settings, deploy=None, cluster_timeout=0)
