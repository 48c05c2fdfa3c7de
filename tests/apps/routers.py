"""Deployments that the link cannot carry."""

import sys

from fastapi import FastAPI
from ray import serve
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from tests.apps.probe import Probe, deployment, probe

try:
    from ray.serve.request_router import RequestRouter
except ImportError:  # before Ray 2.47
    RequestRouter = object


class FirstByNameRouter(RequestRouter):
    async def choose_replicas(self, candidate_replicas, pending_request=None):
        return [[min(candidate_replicas, key=lambda replica: replica.replica_id.unique_id)]]


class WithMovedInternals(Probe):
    """Looks like a Ray release in which a name that the agent needs has gone."""

    def __init__(self, version):
        super().__init__(version)
        from ray.serve._private.replica import Replica

        name = "perform_graceful_shutdown"
        delattr(next(cls for cls in Replica.__mro__ if name in vars(cls)), name)


def only_in_the_cluster():
    """An object whose module exists only in the processes that have called this."""
    module = sys.modules.setdefault("only_in_the_cluster", type(sys)("only_in_the_cluster"))
    if not hasattr(module, "Stats"):
        module.Stats = type("Stats", (), {"__module__": module.__name__})
    return module.Stats()


class WithStats(Probe):
    def record_routing_stats(self):
        return {"load": only_in_the_cluster()}


def middlewares():
    return [Middleware(TrustedHostMiddleware, allowed_hosts=["known", "127.0.0.1"])]


def with_ingress_request_router():
    """HAProxy asks the router about each POST, and it adds a header to show that."""
    api = FastAPI()

    @serve.ingress(api)
    class Chooser:
        def __init__(self, target):
            self.target = target

        @api.post("/internal/route")
        async def route(self):
            seen = await self.target.identity.remote()
            replica = f"SERVE_REPLICA::{seen['app']}#Probe#{seen['replica']}"
            return {"replica_id": replica, "request_headers": {"x-serve-router-asked": "yes"}}

    target = probe()()
    return target._with_ingress_request_router(deployment(Chooser).bind(target))
