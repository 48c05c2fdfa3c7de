"""What a driver can ask the Serve controller. A call that fails raises a `CallError`."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Any

from ray.serve.config import HTTPOptions, gRPCOptions

from .. import names, version
from . import in_actors, llm_apps, long_poll
from .actor_calls import CallError, find_actor, run_in_actor, translated_errors
from .descriptions import (
    AppStatus,
    ClusterDescription,
    DeploymentKey,
    DeploymentSpec,
    DeploymentStatus,
    DeploymentUpdate,
    Proxies,
    Route,
    ServeStatus,
    Servicers,
)

logger = logging.getLogger(__name__)

_ANSWER_SECONDS = 2.0
_POLL_SECONDS = 1.0

Ports = tuple[int, int]  # a proxy's HTTP port and its gRPC port


def serve_is_running() -> bool:
    try:
        names.find_controller()
    except ValueError:
        return False
    return True


class Controller:
    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._proxy_ports: dict[Any, Ports] = {}  # by a proxy's actor

    @classmethod
    async def find(cls) -> "Controller":
        """Raises `ActorNotFoundError` if Serve is not running."""
        return cls(await find_actor(names.find_controller))

    def watch_routes(self) -> AsyncIterator[dict[DeploymentKey, Route]]:
        """Every application's route, by its ingress: now, and after each change."""
        if names.TABLE.lost:
            return _poll_routes(self._actor)
        return long_poll.watch_routes(self._actor)

    def watch_deployment(self, key: DeploymentKey) -> AsyncIterator[DeploymentUpdate]:
        """A deployment's configuration and replicas: now, and after each change."""
        if names.TABLE.lost:
            return _no_updates()
        return long_poll.watch_deployment(self._actor, key)

    async def describe_cluster(self) -> ClusterDescription:
        if names.TABLE.lost:
            found = await _poll_cluster(self._actor)
        else:
            has_zones = not names.ZONES.lost
            found = await run_in_actor(self._actor, in_actors.describe_cluster, has_zones)
        actors = found.pop("movable_proxies")
        found["proxies"] = await self._with_moved(Proxies(**found["proxies"]), actors)
        return ClusterDescription(**found)

    async def list_deployments(self) -> dict[DeploymentKey, DeploymentSpec]:
        if names.TABLE.lost:
            return {}
        found = await run_in_actor(self._actor, in_actors.list_deployments)
        return {key: DeploymentSpec(**spec) for key, spec in found.items()}

    async def load_servicers(self, import_paths: Sequence[str]) -> Servicers:
        """This runs in the controller, whose environment Serve's proxies import them in."""
        load = in_actors.load_servicers
        if names.SERVICERS.lost:
            found = await asyncio.to_thread(load, None, import_paths)
        else:
            found = await run_in_actor(self._actor, load, import_paths)
        return Servicers(**found)

    async def find_llm_apps(
        self, ingresses: Iterable[DeploymentKey]
    ) -> dict[str, llm_apps.LlmApplication]:
        """Those of these applications that `ray.serve.llm` built, by name."""
        if not names.finds_models():
            return {}
        found = await run_in_actor(self._actor, in_actors.fetch_llm_pickles, list(ingresses))
        if not version.llm_servers_can_be_called():
            return dict.fromkeys(found, llm_apps.LlmApplication((), True, version.LLM_TOO_OLD))
        return {
            app: await asyncio.to_thread(llm_apps.describe, app, *pickles)
            for app, pickles in found.items()
        }

    async def read_status(self) -> ServeStatus:
        if names.STATES.lost:
            return ServeStatus({}, frozenset())
        found = await run_in_actor(self._actor, in_actors.read_states)
        apps = {}
        for name, app in found["apps"].items():
            deployments = {n: DeploymentStatus(**each) for n, each in app["deployments"].items()}
            apps[name] = AppStatus(**app | {"deployments": deployments})
        return ServeStatus(apps, frozenset(found["draining_nodes"]))

    async def _with_moved(self, proxies: Proxies, actors: Mapping[str, Any]) -> Proxies:
        """Add the proxies whose node's environment has given them other ports than the cluster's.

        `actors` are by node address. Only a proxy knows its own ports, so each is asked once.
        """
        usual, known = (proxies.http_port, proxies.grpc_port), self._proxy_ports
        self._proxy_ports = {a: known[a] for a in actors.values() if a in known}
        await asyncio.gather(
            *(self._ask_ports(a, usual) for a in actors.values() if a not in known)
        )
        ports = {node: self._proxy_ports.get(actor, usual) for node, actor in actors.items()}
        return proxies._replace(moved={node: own for node, own in ports.items() if own != usual})

    async def _ask_ports(self, proxy: Any, usual: Ports) -> None:
        try:
            answer = run_in_actor(proxy, in_actors.proxy_ports, usual)
            self._proxy_ports[proxy] = await asyncio.wait_for(answer, _ANSWER_SECONDS)
        except (CallError, asyncio.TimeoutError) as error:
            logger.debug("A proxy did not name its ports, and will be asked again: %r", error)


# On a Ray that has lost `names.TABLE`, the routes and the proxies come from the document behind
# `serve status`, whose format is public. That is enough to send every request to Serve's proxy.


async def _poll_cluster(controller: Any) -> dict[str, Any]:
    """Like `in_actors.describe_cluster`, but with Serve's variables as this process has them."""
    details = await _details(controller)
    proxies = list((details.get("proxies") or {}).values())
    healthy = {proxy["node_ip"] for proxy in proxies if proxy["status"] == "HEALTHY"}
    # The document leaves out each option that has its default.
    http = HTTPOptions(**details.get("http_options") or {})
    grpc = gRPCOptions(**details.get("grpc_options") or {})
    return {
        **in_actors.describe_options(http, grpc, healthy),
        "movable_proxies": {},
        "zones": {},
        "is_recovering": False,
        "knows_proxies": bool(healthy) or all(proxy["status"] != "STARTING" for proxy in proxies),
    }


async def _poll_routes(controller: Any) -> AsyncIterator[dict[DeploymentKey, Route]]:
    before = None
    while True:
        routes = {
            (name, _ingress(app)): Route(app["route_prefix"])
            for name, app in (await _details(controller))["applications"].items()
            if app.get("route_prefix") and app["deployments"]
        }
        if routes != before:
            yield (before := routes)
        await asyncio.sleep(_POLL_SECONDS)


async def _no_updates() -> AsyncIterator[DeploymentUpdate]:
    """Serve's proxy chooses the replicas, so there is nothing to follow."""
    yield DeploymentUpdate()
    await asyncio.Event().wait()


async def _details(controller: Any) -> Any:
    with translated_errors():
        return await controller.get_serve_instance_details.remote()


def _ingress(app: Any) -> str:
    topology = app.get("deployment_topology") or {}
    return str(topology.get("ingress_deployment") or min(app["deployments"]))
