"""The deployments behind one application's models, as the table has them now."""

from gateway.base.errors import Failure, Reason
from gateway.config.schema import Config
from gateway.llm.catalog import Catalog, Model
from gateway.proxy.table import App, Table
from gateway.routing.pool import Pool
from gateway.transport.upstream.request import Upstreams


class Servers:
    def __init__(self, app: App, config: Config, table: Table, trips: Upstreams) -> None:
        self.catalog = Catalog(app.name, app.record, config)
        self.trips = trips
        self._app = app.name
        self._pools = table.pools
        self._balance = config.app(app.name).balance

    def pool(self, deployment: str) -> Pool | Failure:
        pool = self._pools.get((self._app, deployment))
        why = "it is not deployed" if pool is None else pool.record.get("fallback")
        if pool is None or why:
            message = f"The deployment {deployment} is unavailable, because {why}."
            return Failure(Reason.UNAVAILABLE, message, retry_after=1)
        return pool

    def needs_ingress(self, model: Model) -> bool:
        """Ray's ingress can reach a server that the link cannot, as one with a custom router."""
        return not model.direct or (
            model.discovered and isinstance(self.pool(model.server), Failure)
        )

    def balances_by_prefix(self, model: Model) -> bool:
        if self._balance is not None:
            return self._balance == "prefix"
        pools = (self._pools.get((self._app, n)) for n in (model.server, model.prefill) if n)
        return any(pool and pool.record.get("balance") == "prefix" for pool in pools)

    def loaded_adapters(self, model: Model) -> list[str]:
        pool = self._pools.get((self._app, model.server))
        held = {name for r in pool.replicas.values() for name in r.models} if pool else ()
        return sorted(name for name in held if name.startswith(model.id + ":"))
