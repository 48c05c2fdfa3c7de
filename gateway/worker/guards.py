"""What the guards of all routes share in one worker, and each route's own guards."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.base.rates import Buckets
from gateway.config.schema import Config
from gateway.filters.allow import check_address
from gateway.filters.forward_auth import ForwardAuth, ForwardAuthFilter
from gateway.filters.per_address import limit_address
from gateway.filters.plugins import LoadedPlugin
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import FilterFactory
from gateway.proxy.route import RouteConfig

if TYPE_CHECKING:
    from gateway.filters.auth_client import AuthClient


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
            from gateway.filters.auth_client import AuthClient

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
            yield partial(ForwardAuthFilter, ForwardAuth(route, self._client))
        for entry in route.settings.filters:
            yield self._plugins[entry.model_dump_json()].filter

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()


def _drop_overridden_headers(exchange: Exchange) -> None:
    exchange.router.headers.drop_overridden(exchange.request)
