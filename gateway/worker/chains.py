"""Which filters a route gets, and in which order. A route with no policy gets none."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from gateway.config.schema import Config
from gateway.config.settings import Settings
from gateway.filters.cors import Cors, CorsFilter
from gateway.filters.endpoints import Directory, NotFoundFilter, OwnPathsFilter
from gateway.filters.keys import KeyFilter, Keyring
from gateway.filters.mirror import MirrorFilter, Mirrors
from gateway.filters.plaintext import RefusePlaintextFilter
from gateway.filters.rate_limit import limit_caller
from gateway.filters.server_timing import ServerTimingFilter
from gateway.filters.split import Split, SplitFilter
from gateway.filters.tracing import TracingFilter
from gateway.llm.routes import ModelRoutes
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import FilterFactory
from gateway.proxy.route import RouteConfig
from gateway.proxy.router import Chain
from gateway.proxy.table import Table
from gateway.telemetry.recorder import Tracer


@dataclass(frozen=True)
class Chains:
    """A `ChainBuilder`, made anew when the configuration or the cluster's options change."""

    settings: Settings
    config: Config
    table: Table
    directory: Directory
    keyring: Keyring
    mirrors: Mirrors
    tracer: Tracer | None
    refuses_plaintext: bool

    def for_route(self, route: RouteConfig) -> Chain:
        name, own, keys = route.app.name, route.settings, self.config.keys
        models = ModelRoutes.of(route, self.config, self.table)
        mirrored = {app: percent for app, percent in own.mirror.items() if app != name}
        default_cors = models.default_cors if models else None
        policies = _present(
            ServerTimingFilter if self.settings.server_timing else None,
            RefusePlaintextFilter if self.refuses_plaintext else None,
            models.label if models else None,
            partial(TracingFilter, self.tracer) if self.tracer else None,
            partial(CorsFilter, Cors(own.cors)) if own.cors else default_cors,
            partial(KeyFilter, self.keyring, route) if keys else None,
            limit_caller if keys else None,
            partial(MirrorFilter, self.mirrors, mirrored) if mirrored else None,
            partial(SplitFilter, Split(name, own.split, random.random)) if own.split else None,
        )
        return Chain(policies, handlers=_present(models.handler if models else None))

    def identify(self, exchange: Exchange) -> None:
        """A filter that names the caller, needs no route, and refuses nobody."""
        self.keyring.identify(exchange.request)

    def for_unmatched(self) -> Sequence[FilterFactory]:
        return _present(
            ServerTimingFilter if self.settings.server_timing else None,
            partial(OwnPathsFilter, self.directory),
            RefusePlaintextFilter if self.refuses_plaintext else None,
            NotFoundFilter,
        )


def _present(*factories: FilterFactory | None) -> Sequence[FilterFactory]:
    return tuple(filter(None, factories))
