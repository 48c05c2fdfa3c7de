"""Deployments that the link cannot carry."""

from ray.serve.request_router import RequestRouter
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from tests.apps.probe import Probe


class FirstByNameRouter(RequestRouter):
    async def choose_replicas(self, candidate_replicas, pending_request=None):
        return [[min(candidate_replicas, key=lambda replica: replica.replica_id.unique_id)]]


class WithMovedInternals(Probe):
    """Looks like a Ray release in which a name that the agent needs has gone."""

    def __init__(self, version):
        super().__init__(version)
        from ray.serve._private.replica import Replica

        del Replica.perform_graceful_shutdown


def middlewares():
    return [Middleware(TrustedHostMiddleware, allowed_hosts=["known", "127.0.0.1"])]
