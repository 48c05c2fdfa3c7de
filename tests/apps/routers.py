"""Deployments with routers of their own, and those that the link cannot carry."""

import sys

from fastapi import FastAPI, HTTPException, Request
from ray import serve
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import JSONResponse

from tests.apps.probe import Probe, deployment, probe

try:
    from ray.serve.request_router import RequestRouter
except ImportError:  # before Ray 2.47
    RequestRouter = object

MODEL_ID = "serve_multiplexed_model_id"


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
    """Its router names the replica in `x-choose`, and passes on what it was asked."""
    from ray.serve.config import RequestRouterConfig

    api = FastAPI()

    @serve.ingress(api)
    class Chooser:
        def __init__(self, target):
            self.target = target

        @api.post("/internal/route")
        async def route(self, request: Request):
            if "x-choose" not in request.headers:
                raise HTTPException(400)
            asked = [
                request.headers.get(name, "none")
                for name in ("x-serve-router-request-path", "x-serve-router-forged", MODEL_ID)
            ]
            asked.append((await request.body()).decode())
            replica = f"SERVE_REPLICA::{self.target.app_name}#Probe#{request.headers['x-choose']}"
            headers = {"x-serve-router-asked": "|".join(asked)}
            return {"replica_id": replica, "request_headers": headers}

    router = RequestRouterConfig(request_router_class=FirstByNameRouter)
    target = probe(num_replicas=2, request_router_config=router)()
    return target._with_ingress_request_router(deployment(Chooser).bind(target))


def multiplexed():
    """In HAProxy mode, Serve gives it an ingress request router."""

    class Multiplexed(Probe):
        @serve.multiplexed(max_num_models_per_replica=4)
        async def load(self, model_id):
            return model_id

        async def describe(self, request):
            await self.load(serve.get_multiplexed_model_id())
            return await super().describe(request)

    return deployment(Multiplexed, num_replicas=2).bind("")


def router_application():
    """It names the replica of `routed` in the session's id, and answers other requests itself."""
    api = FastAPI()

    @serve._router_application
    @serve.ingress(api)
    class Front:
        @api.post("/internal/route")
        async def route(self, request: Request):
            if chosen := request.headers.get("x-session-id"):
                replica = f"SERVE_REPLICA::routed#Probe#{chosen}"
                return {"application": "routed", "replica_id": replica}
            names = ("x-serve-router-original-method", "x-serve-router-request-path", "cookie")
            asked = [*map(request.headers.get, names), (await request.body()).decode()]
            return JSONResponse(asked, headers={"x-serve-router-direct-response": "1"})

    return deployment(Front).bind()
