"""Starts Ray and Serve on the gateway's terms, even when the application's module starts them."""

import copy
import dataclasses
from typing import Any

import ray
from ray import serve

from gateway.base import addresses
from gateway.bridge.launch import join
from gateway.config.settings import ClusterSettings, DeploySettings
from gateway.control.messages import ServeAddresses
from gateway.control.parent import guard_process_group
from gateway.ray_compat import deploy
from gateway.ray_compat.controller import serve_is_running

_SERVE_HTTP_PORT, _SERVE_GRPC_PORT = 8000, 9000


class Startup:
    """Make this before the application is imported. It takes over `ray.init` and `serve.start`."""

    def __init__(self, cluster: ClusterSettings, settings: DeploySettings) -> None:
        self.own_cluster = False
        self.addresses = ServeAddresses()  # where the gateway serves in the proxy's place
        self.runtime_env = settings.runtime_env  # as given, before Ray uploads its folders
        self._cluster, self._settings = cluster, settings
        self._context: Any = None
        ray.init = self.init_ray
        deploy.intercept_serve_start(self._choose_options)
        run = serve.run

        def run_without_blocking(target: Any, blocking: bool = False, *more: Any, **by: Any) -> Any:
            """A module that blocked here would never finish importing."""
            return run(target, False, *more, **by)

        serve.run = run_without_blocking

    def init_ray(self, address: str | None = None, **options: Any) -> Any:
        """A second call does nothing, since --reload runs the module's own call again."""
        if ray.is_initialized():
            return self._context
        if address in (None, "auto"):
            address = self._cluster.address
        assert address is not None
        self.runtime_env = self.runtime_env | dict(options.pop("runtime_env", None) or {})
        settings = dataclasses.replace(self._settings, runtime_env=copy.deepcopy(self.runtime_env))
        self.own_cluster = join.wants_local(address)
        if self.own_cluster:
            # Ray's dashboard agent would otherwise linger for minutes.
            guard_process_group()
            self._context = join.start_local(settings, options)
        else:
            cluster = dataclasses.replace(self._cluster, address=address, deploy=settings)
            self._context = join.join(cluster, options)
        return self._context

    def _choose_options(self, http: deploy.Options, grpc: deploy.Options) -> deploy.Choice:
        self.init_ray()
        is_running = serve_is_running()
        if is_running and not deploy.serve_is_on_loopback():
            return None  # Somebody else started it, and its proxies have the addresses.
        if self.addresses == ServeAddresses():
            self.addresses = _addresses(http, grpc)
        if is_running:
            return {}, {}
        # The proxies stay on for the fallback, where no client can use them to go round the guards.
        host = None if http.get("host", "") is None else "127.0.0.1"  # None turns them off.
        return (
            http | {"host": host, "port": addresses.free_port()},
            grpc | {"port": addresses.free_port()},
        )


def _addresses(http: deploy.Options, grpc: deploy.Options) -> ServeAddresses:
    host = http.get("host") or ""
    has_http = bool(host) or "port" in http
    # Serve's gRPC proxy has no host to set, and listens on every interface.
    grpc_host = "0.0.0.0" if "port" in grpc else host
    has_grpc = bool(grpc.get("grpc_servicer_functions"))
    return ServeAddresses(
        http=(host, int(http.get("port", _SERVE_HTTP_PORT))) if has_http else None,
        grpc=(grpc_host, int(grpc.get("port", _SERVE_GRPC_PORT))) if has_grpc else None,
    )
