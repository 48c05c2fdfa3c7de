"""The bridge's table. A change to a deployment's replicas redoes only that deployment's records."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gateway.bridge import publish
from gateway.bridge.controller import ControllerWatch, Key
from gateway.bridge.installer import Installer
from gateway.bridge.llm_discovery import LlmDiscovery
from gateway.config.settings import ClusterSettings
from gateway.control import untyped as records
from gateway.control.untyped import Records
from gateway.proxy.table import Change

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class Catalog:
    def __init__(
        self,
        settings: ClusterSettings,
        secrets: Sequence[str],
        options: Mapping[str, Any],
        on_stale: Callable[[], None],
    ) -> None:
        """`on_stale` asks for a call of `refresh`."""
        self.records: Records = {}
        self.watch = ControllerWatch(self._replicas_changed, self._layout_changed)
        self._llm = LlmDiscovery(self._layout_changed)
        self._installer = Installer(
            secrets, settings.link_ports, settings.encrypt, self._replicas_changed
        )
        self._options = {**options, "encrypt": settings.encrypt}
        self._on_stale = on_stale
        self._wanted: set[Key] = set()
        self._keys: set[Key] = set()
        self._ingresses: dict[str, Key] = {}
        self._with_routers: set[str] = set()
        self._parts: dict[Key | None, Records] = {}  # by deployment; None has the cluster's
        self._stale: set[Key] = set()
        self._layout_is_stale = True
        self._failing: set[Key] = set()

    def want(self, keys: set[Key]) -> None:
        """Have these deployments in the table too, if they exist."""
        if keys != self._wanted:
            self._wanted = keys
            self._layout_changed()

    def refresh(self) -> list[Change]:
        """Bring `records` up to date, and say what changed."""
        if self.watch.view.routes is None:
            return []
        parts: dict[Key | None, Records] = {}
        if self._layout_is_stale:
            self._follow_layout()
            parts[None] = publish.cluster_records(self.watch.view, self._options)
            self._layout_is_stale = False
        stale, self._stale = self._stale, set()
        for key in stale:
            try:
                parts[key] = self._records_of(key)
                self._failing.discard(key)
            except Exception:
                if key not in self._failing:
                    self._failing.add(key)
                    logger.exception("Could not update %s of %s; trying again.", key[1], key[0])
                asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._replicas_changed, key)

        old: Records = {}
        new: Records = {}
        for owner, part in parts.items():
            old |= self._parts.pop(owner, {})
            new |= part
            if part:
                self._parts[owner] = part
        changes = records.difference(old, new)
        records.apply(self.records, changes)
        return changes

    def count_unknowns(self) -> int:
        """How many answers the table still waits for."""
        view = self.watch.view
        unheard = sum(
            key not in view.configs
            or not (key in view.replicas or publish.may_sleep(view.configs[key]))
            for key in self._keys
        )
        return unheard + self._installer.count_pending() + (not self._llm.settled)

    def _replicas_changed(self, key: Key) -> None:
        self._stale.add(key)
        self._on_stale()

    def _layout_changed(self) -> None:
        self._layout_is_stale = True
        self._on_stale()

    def _follow_layout(self) -> None:
        view = self.watch.view
        self._llm.follow(view, self.watch.controller)
        self._installer.set_grpc_methods(view.services.get("methods", {}))
        self._ingresses = {key[0]: key for key in view.routes or ()}
        self._with_routers = publish.apps_with_routers(view)
        wanted = self._wanted & view.description["deployments"].keys()
        keys = {*self._ingresses.values(), *self._llm.deployments(), *wanted}
        self._stale |= self._keys | keys
        self._keys = keys
        self.watch.watch(keys)

    def _records_of(self, key: Key) -> Records:
        view, app = self.watch.view, key[0]
        self._installer.follow(key, view.replicas.get(key, ()))
        if key not in self._keys:
            return {}
        part = publish.deployment_records(view, key, self._installer.installations.get(key, {}))
        if view.routes and self._ingresses.get(app) == key:
            has_router = app in self._with_routers
            record = publish.app_record(key, view.routes[key], part["deployment", key], has_router)
            part["app", app] = {**record, **self._llm.app_fields(app)}
        return part
