"""What a driver can ask the Serve controller. A call that fails raises a `CallError`."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

from . import in_actors, in_controller_grpc, llm_apps, long_poll, names, polled_routes
from .actor_calls import find_actor, run_in_actor
from .descriptions import (
    ClusterDescription,
    DeploymentKey,
    DeploymentSpec,
    DeploymentUpdate,
    Proxies,
    Route,
    ServeOptions,
    ServicerMethod,
    Servicers,
)
from .older import llm as older_llm
from .proxy_ports import ProxyPorts


def serve_is_running() -> bool:
    try:
        names.find_controller()
    except ValueError:
        return False
    return True


class Controller:
    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._proxy_ports = ProxyPorts()

    @classmethod
    async def find(cls) -> "Controller":
        """Raises `ActorNotFoundError` if Serve is not running."""
        return cls(await find_actor(names.find_controller))

    def watch_routes(self) -> AsyncIterator[dict[DeploymentKey, Route]]:
        """Every application's route, by its ingress: now, and after each change."""
        if names.TABLE.lost:
            return polled_routes.watch_routes(self._actor)
        return long_poll.watch_routes(self._actor)

    def watch_deployment(self, key: DeploymentKey) -> AsyncIterator[DeploymentUpdate]:
        """A deployment's configuration and replicas: now, and after each change."""
        if names.TABLE.lost:
            return polled_routes.watch_deployment()
        return long_poll.watch_deployment(self._actor, key)

    async def describe_cluster(self) -> ClusterDescription:
        if names.TABLE.lost:
            found = await polled_routes.describe_cluster(self._actor)
        else:
            has_zones = not names.ZONES.lost
            found = await run_in_actor(self._actor, in_actors.describe_cluster, has_zones)
        proxies = Proxies(**found["proxies"])
        usual = (proxies.http_port, proxies.grpc_port)
        moved = await self._proxy_ports.moved(found["movable_proxies"], usual)
        return ClusterDescription(
            ServeOptions(**found["options"]),
            proxies._replace(moved=moved),
            found["zones"],
            found["grpc_servicers"],
            found["is_recovering"],
            found["knows_proxies"],
        )

    async def list_deployments(self) -> dict[DeploymentKey, DeploymentSpec]:
        if names.TABLE.lost:
            return {}
        found = await run_in_actor(self._actor, in_actors.list_deployments)
        return {key: DeploymentSpec(**spec) for key, spec in found.items()}

    async def load_servicers(self, import_paths: Sequence[str]) -> Servicers:
        """This runs in the controller, whose environment Serve's proxies import them in."""
        load = in_controller_grpc.load_servicers
        if names.SERVICERS.lost:
            found = await asyncio.to_thread(load, None, import_paths)
        else:
            found = await run_in_actor(self._actor, load, import_paths)
        methods = {path: ServicerMethod(**method) for path, method in found["methods"].items()}
        return Servicers(methods, found["files"], found["problems"])

    async def find_llm_apps(
        self, ingresses: Iterable[DeploymentKey]
    ) -> dict[str, llm_apps.LlmApplication]:
        """Those of these applications that `ray.serve.llm` built, by name."""
        if not names.finds_models():
            return {}
        found = await run_in_actor(self._actor, in_actors.fetch_llm_pickles, list(ingresses))
        if not older_llm.servers_can_be_called():
            return dict.fromkeys(found, llm_apps.LlmApplication((), True, older_llm.TOO_OLD))
        return {
            app: await asyncio.to_thread(llm_apps.describe, app, *pickles)
            for app, pickles in found.items()
        }
