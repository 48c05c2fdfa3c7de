"""A worker without its listeners: the table, the links and the pipeline."""

import asyncio
import random
import time
from collections.abc import Callable, Mapping
from typing import Any

from gateway.base import addresses
from gateway.base.rates import Buckets, Limit
from gateway.config.schema import Config
from gateway.config.settings import Settings
from gateway.filters.keys import Keyring
from gateway.proxy.router import Pipeline
from gateway.proxy.table import Table
from gateway.routing.context import RoutingContext
from gateway.telemetry.recorder import Recorder
from gateway.transport.buffers import BufferAccount
from gateway.transport.upstream.link import Links
from gateway.transport.upstream.request import Upstreams
from gateway.worker import state

Message = Mapping[str, Any]

_TICK_SECONDS = 0.5


class DataPlane:
    def __init__(
        self, settings: Settings, buckets: Buckets, send: Callable[[Message], None]
    ) -> None:
        """`send` reaches the coordinator, whose messages come to `on_message`."""
        self.config = Config()
        self.budget = BufferAccount(self.config.limits)
        self.recorder = Recorder(settings)
        self.links = Links()
        self.table = Table(
            RoutingContext(time.monotonic, random.random, on_cold_start=self._report_soon)
        )
        self.pipeline = Pipeline(self.table, Upstreams(self.links, self.budget, self.recorder))
        self._settings = settings
        self._buckets = buckets
        self._send = send
        self._keyring: Keyring | None = None
        self._limits: dict[str, Limit] = {}
        self._shares: Mapping[str, float] = {}
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)

    def on_message(self, message: Message) -> None:
        kind = message["type"]
        if kind == "table":
            self._apply_table(message)
        elif kind == "config":
            self._apply_config(message)
        elif kind == "shares":
            self._apply_shares(message["shares"])
        elif kind == "drain":
            self.pipeline.draining = True
        elif kind == "describe":
            self._report()
            described = state.describe(self.table, self.links, self.recorder, self.connections())
            self._send({"type": "state", "state": described})

    def connections(self) -> int:
        return 0

    def settings_changed(self) -> None:
        """The configuration or the cluster's options have changed."""
        self.pipeline.configure(self.config, self._keyring)

    async def close(self) -> None:
        self._timer.cancel()
        self.links.close()
        await self.pipeline.close()
        self._report()
        self.recorder.close()

    def _apply_table(self, message: Message) -> None:
        table, changes = self.table, message["changes"]
        self.links.secrets = message["secrets"]
        for kind, key, record in changes:
            if kind == "options" and record is not None:
                self.links.require_tls = message["encrypt"] or record["encrypt"]
                self.pipeline.proxy_hosts = _proxy_hosts(
                    record["proxy"], message["bridge_is_local"]
                )
                # Only a bridge of our own is known to share our node.
                place = record if message["own_bridge"] else {}
                table.site.node = place.get("node")
                table.site.zone = self._settings.zone or place.get("zone")
            elif kind == "deployment" and record is not None:
                table.pool(*key).set_balance(self.config.app(key[0]).balance)
        table.apply(changes)
        self.pipeline.forget(key for kind, key, _ in changes if kind == "app")
        self.pipeline.forget(key[0] for kind, key, _ in changes if kind == "deployment")
        self.pipeline.ready = message["ready"]
        if any(kind == "options" for kind, _, _ in changes):
            self.settings_changed()

    def _apply_config(self, message: Message) -> None:
        config = self.config = Config.model_validate(message["config"])
        self.budget.limits = config.limits
        self.table.site.max_queued = config.limits.max_queued
        self.table.site.queue_timeout = config.limits.queue_timeout
        for pool in self.table.pools.values():
            pool.set_balance(config.app(pool.app).balance)
        keyring = Keyring(config.keys, self._buckets, message["slots"])
        self._keyring = keyring if config.keys else None
        self._limits = {name: limit for key in keyring.keys for name, limit in key.limits.items()}
        self._apply_shares(self._shares)
        self.settings_changed()

    def _apply_shares(self, shares: Mapping[str, float]) -> None:
        self._shares = shares
        for name, share in shares.items():
            if name in self._limits:
                self._limits[name].set_share(share)

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)
        self.links.check()
        for pool in self.table.waiting_pools():
            pool.expire()
        self._report()

    def _report_soon(self) -> None:
        self._loop.call_soon(self._report, True)

    def _report(self, urgent: bool = False) -> None:
        demand = {name: limit.demand for name, limit in self._limits.items() if limit.demand}
        for name in demand:
            self._limits[name].demand = 0
        self._send(
            {
                "type": "report",
                "urgent": urgent,
                "queued": [((p.app, p.name), p.queue.size) for p in self.table.waiting_pools()],
                "demand": demand,
                "measured": self.recorder.take_report(),
            }
        )


def _proxy_hosts(proxy: Mapping[str, Any], bridge_is_local: bool) -> list[str]:
    if not addresses.is_loopback(proxy["host"]):
        return list(proxy["nodes"])
    # Otherwise we would dial our own loopback, and might well reach ourselves.
    return [proxy["host"]] if proxy["nodes"] and bridge_is_local else []
