"""Runs the bridge's Ray driver as a child, on a socket that outlives it."""

import dataclasses
import importlib.util
import socket
from collections.abc import Sequence

from gateway import bridge
from gateway.base.errors import UserError
from gateway.config.settings import TOKEN_VARIABLES, ClusterSettings
from gateway.control.child_messages import BridgeBootstrap, FromChild, ServeAddresses, Started
from gateway.supervisor.child import Child

# Enough for a local cluster to stop.
STOP_SECONDS = 20.0


class BridgeChild(Child):
    role = bridge

    def __init__(
        self,
        sock: socket.socket,
        settings: ClusterSettings,
        tokens: Sequence[str],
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
        self.serve_addresses = ServeAddresses()

    def bootstrap(self) -> BridgeBootstrap:
        return BridgeBootstrap(self._settings, self._tokens, self._sock.fileno())

    def on_message(self, message: FromChild) -> None:
        if not isinstance(message, Started):
            return
        self.serve_addresses = message.addresses
        if not message.own_cluster:
            # A successor waits for the cluster to come back, and must not undo later deploys.
            self._settings = dataclasses.replace(self._settings, deploy=None, cluster_timeout=0)
