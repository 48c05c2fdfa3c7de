"""An application's `split`, for a request to a model: it moves only to a target with that model."""

from gateway.base.errors import Failure
from gateway.llm.body import Steps, read
from gateway.llm.catalog import ModelCatalog
from gateway.llm.choices import Chooser
from gateway.llm.errors import Refusal
from gateway.llm.reader import BodyReader
from gateway.llm.root import RootFilter
from gateway.llm.servers import ModelServers
from gateway.proxy.exchange import Exchange
from gateway.proxy.route import RouteConfig


class ModelSplitFilter(BodyReader):
    def __init__(
        self, exchange: Exchange, servers: ModelServers, target: RouteConfig, models: ModelCatalog
    ) -> None:
        """`models` are the target's."""
        super().__init__(exchange)
        self._servers = servers
        self._target = target
        self._models = models

    def on_body(self, data: bytes) -> Steps[None]:
        exchange, request = self.exchange, self.request
        root = exchange.find(RootFilter)
        try:
            body = root.body if root and root.body.data is data else (yield from read(data))
        except Refusal:
            moves = False  # The source answers a body that cannot be read.
        else:
            moves = self._target_has(body.fields.get("model"))
        if moves:
            errors = request.error_format
            exchange.redirect(self._target)
            request.error_format = errors
        self.hold(0)
        yield
        exchange.resume(data)

    def _target_has(self, name: object) -> bool:
        servers, models = self._servers, self._models
        choices = Chooser(servers.catalog, servers.aliases, self.request).candidates(name)
        if isinstance(choices, Failure):
            return models.may_serve(name) if isinstance(name, str) else models.defers
        return all(models.may_serve(choice.name) for choice in choices)
