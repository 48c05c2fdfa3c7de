"""Which filters a route gets, and in which order. A route with no policy gets none."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.base.rates import Buckets
from gateway.config.schema import Config
from gateway.config.settings import Settings
from gateway.filters.access import RefusePlaintextFilter, check_address, limit_address, limit_caller
from gateway.filters.auth.authentication import Authenticator, hand_over_token
from gateway.filters.cors import CorsFilter, CorsRules
from gateway.filters.mirror import MirrorFilter, Mirrors
from gateway.filters.observability import (
    Directory,
    OwnPathsFilter,
    ServerTimingFilter,
    TracingFilter,
)
from gateway.filters.plugins import LoadedPlugin
from gateway.filters.split import Split
from gateway.llm.request import once_per_app
from gateway.llm.routes import ModelRoutes, RootRoutes, normalize_path
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter, FilterFactory
from gateway.proxy.route import RouteConfig
from gateway.proxy.table import Table
from gateway.telemetry.recorder import Tracer

# What the guards of all routes share in one worker, and each route's own guards.

if TYPE_CHECKING:
    from gateway.filters.auth.forward import AuthClient


class Guards:
    def __init__(self, buckets: Buckets, config_file: str | None) -> None:
        self._buckets = buckets
        self._folder = str(Path(config_file or "").absolute().parent)
        self._client: AuthClient | None = None
        self._plugins: Mapping[str, LoadedPlugin] = {}  # by their entry, as JSON

    def configure(self, config: Config) -> None:
        """Imports happen here, and not on a request. An unchanged plug-in keeps its state."""
        apps = config.apps.values()
        if self._client is None and any(app.forward_auth for app in apps):
            from gateway.filters.auth.forward import AuthClient

            self._client = AuthClient()
        entries = {entry.model_dump_json(): entry for app in apps for entry in app.filters}
        loaded = {text: each for text, each in self._plugins.items() if each.instance is not None}
        self._plugins = {
            text: loaded.get(text) or LoadedPlugin(entry, self._folder)
            for text, entry in entries.items()
        }

    def by_address(self, route: RouteConfig) -> Iterator[FilterFactory]:
        """The cheapest, which come before any credential is looked at."""
        if route.settings.allow:
            yield partial(check_address, route)
        if limit := route.settings.per_address:
            rate = limit.requests_per_second
            yield partial(limit_address, self._buckets, route.app.name, rate, limit.burst or rate)

    def by_others(self, route: RouteConfig) -> Iterator[FilterFactory]:
        """Those that ask another service, or a user's code."""
        if route.settings.forward_auth or route.settings.filters:
            yield _drop_overridden_headers
        if route.settings.forward_auth:
            assert self._client is not None
            yield self._client.filter_for(route)
        for entry in route.settings.filters:
            yield self._plugins[entry.model_dump_json()].filter

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()


def _drop_overridden_headers(exchange: Exchange) -> None:
    exchange.router.headers.drop_overridden(exchange.request)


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
        split = Split(name, own.split, random.random, own.split_header) if own.split else None
        models = ModelRoutes.of(route, config, self.table, split)
        label = models.label if models else None
        by_address = tuple(self.guards.by_address(route))
        default_cors = models.default_cors if models else None
        before_limits = (
            partial(CorsFilter, CorsRules(own.cors)) if own.cors else default_cors,
            *by_address,
            partial(self.authenticator.check, route) if config.has_callers else None,
        )
        mirrored = {app: percent for app, percent in own.mirror.items() if app != name}
        mirror = partial(MirrorFilter, self.mirrors, mirrored) if mirrored else None
        after_limits = list(self.guards.by_others(route))
        if after_limits and (models or split or mirrored):
            after_limits.insert(0, partial(normalize_path, (name, *own.split, *mirrored)))
        if models:
            # This follows the plug-ins, which may name another model. It precedes a split, whose
            # target may have the same models without the gateway knowing of them.
            after_limits.append(models.check_rights)
            route.root_filters = _present(
                *(label, models.check_origin, *before_limits, *after_limits),
                partial(once_per_app, mirror) if mirror else None,
                models.split_attempt if split else None,
            )
        route.filters = _present(
            ServerTimingFilter if self.settings.server_timing else None,
            RefusePlaintextFilter if self.refuses_plaintext else None,
            label,
            partial(TracingFilter, self.tracer) if self.tracer else None,
            *before_limits,
            limit_caller if config.limits_callers else None,
            *after_limits,
            mirror,
            models.split_and_serve if models else split.apply if split else None,
        )
        # A split and a mirror check the caller themselves, before they send a request here.
        jwt = partial(hand_over_token, route) if config.jwt else None
        serve = models.serve if models else None
        route.handlers = _present(label, *by_address, jwt, *after_limits, serve)

    def _identify_at_root(self, exchange: Exchange) -> Filter | None:
        # An unknown credential may be meant for an application that checks its own.
        may_refuse = all(app.auth != "none" for app in self.config.apps.values())
        return self.authenticator.identify(exchange, may_refuse)

    def _identify_for_listing(self, exchange: Exchange) -> Filter | None:
        is_listing = exchange.request.path == "/-/routes"
        return self.authenticator.identify(exchange) if is_listing else None

    def for_unmatched(self) -> Sequence[FilterFactory]:
        root = RootRoutes(self.config)
        return _present(
            ServerTimingFilter if self.settings.server_timing else None,
            self._identify_for_listing if self.config.jwt else None,
            partial(OwnPathsFilter, self.directory),
            RefusePlaintextFilter if self.refuses_plaintext else None,
            root.claim,
            self._identify_at_root if self.config.has_callers else None,
            root.answer_without_model,
            # These run once for a request, however many applications it tries.
            partial(TracingFilter, self.tracer) if self.tracer else None,
            limit_caller if self.config.limits_callers else None,
            root.serve,
        )


def _present(*factories: FilterFactory | None) -> Sequence[FilterFactory]:
    return tuple(filter(None, factories))
