"""The second way to learn the routes and the proxies, for a Ray on which `names.TABLE` is lost.

It polls the document behind `serve status`, whose format is public. That is enough for the
fallback, which then serves every application.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from ray.serve.config import HTTPOptions, gRPCOptions

from . import in_actors
from .actor_calls import translated_errors
from .descriptions import DeploymentKey, DeploymentUpdate, Route

_POLL_SECONDS = 1.0


async def describe_cluster(controller: Any) -> dict[str, Any]:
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


async def watch_routes(controller: Any) -> AsyncIterator[dict[DeploymentKey, Route]]:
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


async def watch_deployment() -> AsyncIterator[DeploymentUpdate]:
    """Serve's proxy chooses the replicas, so there is nothing to follow."""
    yield DeploymentUpdate()
    await asyncio.Event().wait()


async def _details(controller: Any) -> Any:
    with translated_errors():
        return await controller.get_serve_instance_details.remote()


def _ingress(app: Any) -> str:
    topology = app.get("deployment_topology") or {}
    return str(topology.get("ingress_deployment") or min(app["deployments"]))
