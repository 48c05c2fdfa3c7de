"""The deployments behind one application's models, as the table has them now."""

from gateway.base.errors import Failure, Reason
from gateway.config.schema import Config
from gateway.llm.catalog import ModelCatalog, ServedModel
from gateway.proxy.table import App, Table
from gateway.routing.pool import Pool

FIRST_ITEM_SECONDS = 600.0


class ModelServers:
    def __init__(self, app: App, config: Config, table: Table) -> None:
        self.catalog = ModelCatalog(app.name, app.record.llm, config)
        self.aliases = config.llm.aliases
        self.keep_alive = config.llm.keep_alive
        timeout = app.record.llm.timeout if app.record.llm else None
        self.first_item_seconds = FIRST_ITEM_SECONDS if timeout is None else timeout
        self._app = app.name
        self._has_own_balance = config.app(app.name).balance is not None
        self._pools = table.pools
        self._deployments = table.deployments

    def pool(self, deployment: str) -> Pool | Failure:
        record = self._deployments.get((self._app, deployment))
        if why := "it is not deployed" if record is None else record.fallback:
            message = f"The deployment {deployment} is unavailable, because {why}."
            return Failure(Reason.UNAVAILABLE, message, retry_after=1)
        return self._pools[self._app, deployment]

    def needs_ingress(self, model: ServedModel) -> bool:
        """Ray's ingress can reach a server that the link cannot, as one with a custom router."""
        if not model.direct or not model.discovered:
            return not model.direct
        if isinstance(self.pool(model.server), Failure):
            return True
        record = self._deployments[self._app, model.server]
        return record.router_difference is not None and not self._has_own_balance

    def is_down(self, model: ServedModel) -> bool:
        """It has no replica, and is not one that a request would wake."""
        for name in filter(None, (model.server, model.prefill)):
            record = self._deployments.get((self._app, name))
            if record is None or record.fallback or record.scales_to_zero:
                continue
            if not self._pools[self._app, name].has_usable_replica():
                return True
        return False

    def balances_by_prefix(self, model: ServedModel) -> bool:
        pools = (self._pools.get((self._app, n)) for n in (model.server, model.prefill) if n)
        return any(pool and pool.balance == "prefix" for pool in pools)

    def loaded_adapters(self, model: ServedModel) -> list[str]:
        pool = self._pools.get((self._app, model.server))
        held = {name for r in pool.replicas.values() for name in r.models} if pool else ()
        return sorted(name for name in held if name.startswith(model.id + ":"))
