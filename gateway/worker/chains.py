"""Which filters a route gets, and in which order. A route with no policy gets none."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.base.rates import Buckets, Limit
from gateway.config.schema import Config
from gateway.config.settings import Settings
from gateway.control.messages import WantKeys
from gateway.filters.access import check_address, limit_address, limit_caller, refuse_plaintext
from gateway.filters.auth.authentication import Authenticator, KeyFetches, Keyring, hand_over_jwt
from gateway.filters.cors import CorsFilter, CorsRules
from gateway.filters.mirror import MirrorFilter, Mirrors
from gateway.filters.observability import Directory, ServerTimingFilter, TracingFilter
from gateway.filters.plugins import LoadedPlugin
from gateway.filters.sessions import SessionFilter
from gateway.filters.split import Split
from gateway.llm.request import once_per_app
from gateway.llm.routes import ModelRoutes, RootRoutes, normalize_path
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter, FilterFactory
from gateway.proxy.router import RouteConfig, Router
from gateway.telemetry.recorder import Recorder
from gateway.transport.link_request import UpstreamContext

if TYPE_CHECKING:
    from gateway.filters.auth.forward import AuthClient
    from gateway.filters.auth.jwt import JwtVerifier
    from gateway.llm.url import UrlServers


class Guards:
    """Makes a route's guards, and owns what they share: plug-ins and the forward-auth client."""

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
        """The checks of the address. They are the cheapest, so they precede any credential."""
        if route.settings.allow:
            yield partial(check_address, route)
        if limit := route.settings.per_address:
            rate = limit.requests_per_second
            yield partial(limit_address, self._buckets, route.app.name, rate, limit.burst or rate)

    def by_others(self, route: RouteConfig) -> Iterator[FilterFactory]:
        """The guards that ask another service, or a user's code."""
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


class Policies:
    """The router's `ChainBuilder`. It owns what the filters share, such as keys and limits."""

    def __init__(
        self,
        settings: Settings,
        buckets: Buckets,
        router: Router,
        upstreams: UpstreamContext,
        recorder: Recorder,
        directory: Directory,
        send: Callable[[WantKeys], None],
    ) -> None:
        self.refuses_plaintext = False  # Call `build_routes` after changing this.
        self._buckets = buckets
        self._router = router
        self._timing = ServerTimingFilter if settings.server_timing else None
        self._tracing = partial(TracingFilter, recorder.tracer) if recorder.tracer else None
        self._directory = directory
        self._mirrors = Mirrors(router, upstreams, recorder)
        self._guards = Guards(buckets, settings.config)
        self.key_fetches = KeyFetches(send)
        self._authenticator = Authenticator(buckets, self.key_fetches)
        directory.identify = self._authenticator.identify_now
        self._urls: UrlServers | None = None
        self._shares: Mapping[str, float] = {}
        self._key_sets: Mapping[str, str] = {}
        self.configure(Config(), {})

    def configure(self, config: Config, places: Mapping[str, int]) -> None:
        """`places` gives each key's place in shared memory. Call `build_routes` afterwards."""
        self._config = config
        self._keyring = Keyring(config.keys, self._buckets, places)
        self._verifier: JwtVerifier | None = None
        if config.jwt:
            # Imported late: most gateways have no use for a JOSE library.
            from gateway.filters.auth import jwt

            self._verifier = jwt.JwtVerifier(config.jwt, self._buckets, self._keyring.names)
            self._verifier.set_keys(self._key_sets)
        self._authenticator.configure(self._keyring, self._verifier)
        self._guards.configure(config)
        self._root = RootRoutes(config)
        if self._urls is None and config.url_apps:
            from gateway.llm.url import UrlServers

            self._urls = UrlServers(self._router.table.context)
        if self._urls is not None:
            self._urls.configure(config)
        self._directory.has_url_models = bool(config.url_apps)
        self.set_shares(self._shares)

    def build_routes(self) -> None:
        """After the configuration or the cluster's options have changed."""
        self._router.configure(self._config, self)

    # The order of the filters

    def add_filters(self, route: RouteConfig) -> None:
        name, own, config = route.app.name, route.settings, self._config
        split = Split(name, own.split, random.random, own.split_header) if own.split else None
        urls = self._urls.by_model if self._urls else {}
        models = ModelRoutes.of(route, config, self._router.table, urls, split)
        label = models.label if models else None
        by_address = tuple(self._guards.by_address(route))
        default_cors = models.default_cors if models else None
        before_limits = (
            partial(CorsFilter, CorsRules(own.cors)) if own.cors else default_cors,
            *by_address,
            partial(self._authenticator.check, route) if config.has_callers else None,
        )
        mirrored = {app: percent for app, percent in own.mirror.items() if app != name}
        mirror = partial(MirrorFilter, self._mirrors, mirrored) if mirrored else None
        after_limits = list(self._guards.by_others(route))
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
        guards = _present(
            self._timing,
            refuse_plaintext if self.refuses_plaintext else None,
            label,
            self._tracing,
            *before_limits,
            limit_caller if config.limits_callers else None,
            *after_limits,
        )
        last = models.split_and_serve if models else split.apply if split else None
        onward = _present(mirror, last)
        route.session_filters = (*guards, partial(SessionFilter, route), *onward)
        route.filters = route.session_filters if own.sticky else (*guards, *onward)
        # A split and a mirror check the caller themselves, before they send a request here.
        jwt = partial(hand_over_jwt, route) if config.jwt else None
        serve = models.serve if models else None
        route.target_filters = _present(label, *by_address, jwt, *after_limits, serve)

    def _identify_for_listing(self, exchange: Exchange) -> Filter | None:
        is_listing = exchange.request.path == "/-/routes"
        return self._authenticator.identify(exchange) if is_listing else None

    def root_takes_over(self, route: RouteConfig, path: str) -> bool:
        return self._root.takes_over(self._router, route, path)

    def for_unmatched(self) -> Sequence[FilterFactory]:
        root, config = self._root, self._config
        # An unknown credential may be meant for an application that checks its own.
        may_refuse = all(app.auth != "none" for app in config.apps.values())
        identify = partial(self._authenticator.identify, may_refuse=may_refuse)
        return _present(
            self._timing,
            self._identify_for_listing if config.jwt else None,
            self._directory.answer_own_paths,
            refuse_plaintext if self.refuses_plaintext else None,
            root.claim,
            identify if config.has_callers else None,
            root.answer_without_model,
            # These run once for a request, however many applications it tries.
            self._tracing,
            limit_caller if config.limits_callers else None,
            root.serve,
        )

    # Messages from and to the control plane

    def set_provider_keys(self, key_sets: Mapping[str, str]) -> None:
        """Each identity provider's JSON Web Key Set, by where it came from."""
        if key_sets != self._key_sets:
            # A copy, because under ASGI this is the very dictionary that the next fetch changes.
            self._key_sets = dict(key_sets)
            if self._verifier is not None:
                self._verifier.set_keys(key_sets)
                self._authenticator.forget()

    def set_shares(self, shares: Mapping[str, float]) -> None:
        """This gateway's part of each limit that several gateways share."""
        ended, self._shares = self._shares.keys() - shares.keys(), shares
        for name, share in shares.items():
            if limit := self._keyring.limits.get(name):
                limit.set_share(share)
        if self._verifier is not None:
            self._verifier.shares = shares
            # The limit of a token's caller is shared only while that caller is busy.
            for name in (*shares, *ended):
                if limit := self._verifier.limits.get(name):
                    limit.set_share(shares.get(name, 1.0))

    def take_demand(self) -> dict[str, float]:
        """What was asked of each shared limit since the last call."""
        demand = _take_demand(self._keyring.limits)
        return demand | _take_demand(self._verifier.limits) if self._verifier else demand

    async def close(self) -> None:
        await self._guards.close()
        if self._urls is not None:
            await self._urls.close()


def _present(*factories: FilterFactory | None) -> Sequence[FilterFactory]:
    return tuple(filter(None, factories))


def _take_demand(limits: Mapping[str, Limit]) -> dict[str, float]:
    demand = {}
    for name, limit in limits.items():
        if limit.demand:
            demand[name], limit.demand = limit.demand, 0
    return demand
