"""Which filters a route gets, and in which order. A route with no policy gets none."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from gateway.config.schema import Config
from gateway.config.settings import Settings
from gateway.filters.authentication import Authenticator, hand_over_token
from gateway.filters.cors import Cors, CorsFilter
from gateway.filters.endpoints import Directory, NotFoundFilter, OwnPathsFilter
from gateway.filters.mirror import MirrorFilter, Mirrors
from gateway.filters.plaintext import RefusePlaintextFilter
from gateway.filters.rate_limit import limit_caller
from gateway.filters.server_timing import ServerTimingFilter
from gateway.filters.split import Split, SplitFilter
from gateway.filters.tracing import TracingFilter
from gateway.llm.root import RootRoutes
from gateway.llm.routes import ModelRoutes, normalize_path
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter, FilterFactory
from gateway.proxy.route import RouteConfig
from gateway.proxy.table import Table
from gateway.telemetry.recorder import Tracer
from gateway.worker.guards import Guards


@dataclass(frozen=True)
class Chains:
    """A `ChainBuilder`, made anew when the configuration or the cluster's options change."""

    settings: Settings
    config: Config
    table: Table
    directory: Directory
    authenticator: Authenticator
    guards: Guards
    mirrors: Mirrors
    tracer: Tracer | None
    refuses_plaintext: bool

    def add_filters(self, route: RouteConfig) -> None:
        name, own, config = route.app.name, route.settings, self.config
        models = ModelRoutes.of(route, config, self.table)
        mirrored = {app: percent for app, percent in own.mirror.items() if app != name}
        default_cors = models.default_cors if models else None
        split = Split(name, own.split, random.random, own.split_header) if own.split else None
        splitter = partial(SplitFilter, split) if split else None
        by_address = tuple(self.guards.by_address(route))
        by_others = tuple(self.guards.by_others(route))
        if by_others and (models or split or mirrored):
            by_others = (partial(normalize_path, config, (name, *own.split, *mirrored)), *by_others)
        # This follows the plug-ins, which may name another model, and precedes a split, whose
        # target may have the same models without the gateway knowing of them.
        model_rights = models.check_rights if models else None
        handler = models.handler if models else None
        route.filters = _present(
            ServerTimingFilter if self.settings.server_timing else None,
            RefusePlaintextFilter if self.refuses_plaintext else None,
            models.label if models else None,
            partial(TracingFilter, self.tracer) if self.tracer else None,
            partial(CorsFilter, Cors(own.cors)) if own.cors else default_cors,
            *by_address,
            partial(self.authenticator.check, route) if config.has_callers else None,
            limit_caller if config.limits_callers else None,
            *by_others,
            model_rights,
            partial(MirrorFilter, self.mirrors, mirrored) if mirrored else None,
            models.splitting(splitter) if models and splitter else splitter,
            handler,
        )
        token = partial(hand_over_token, route) if config.jwt else None
        # A split and a mirror look at the caller themselves, before they send a request here.
        route.handlers = _present(*by_address, token, *by_others, model_rights, handler)

    def identify(self, exchange: Exchange) -> Filter | None:
        """A filter that names the caller, before the application is known."""
        if not self.config.has_callers:
            return None
        # To an open application, a credential that is not ours is no reason to refuse.
        may_refuse = all(app.auth != "none" for app in self.config.apps.values())
        return self.authenticator.identify(exchange, may_refuse)

    def _identify_for_listing(self, exchange: Exchange) -> Filter | None:
        is_listing = exchange.request.path == "/-/routes"
        return self.authenticator.identify(exchange) if is_listing else None

    def for_unmatched(self) -> Sequence[FilterFactory]:
        root = RootRoutes(self.config, self.identify)
        return _present(
            ServerTimingFilter if self.settings.server_timing else None,
            self._identify_for_listing if self.config.jwt else None,
            partial(OwnPathsFilter, self.directory),
            RefusePlaintextFilter if self.refuses_plaintext else None,
            root.label,
            root.identify,
            root.handler,
            NotFoundFilter,
        )


def _present(*factories: FilterFactory | None) -> Sequence[FilterFactory]:
    return tuple(filter(None, factories))
