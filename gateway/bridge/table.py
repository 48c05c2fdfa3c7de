"""Builds the table. A change to a deployment's replicas rebuilds only that deployment's part."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence

from gateway.bridge import publish
from gateway.bridge.controller import ControllerWatch
from gateway.bridge.installer import Installer
from gateway.bridge.llm_discovery import LlmDiscovery
from gateway.config.settings import ClusterSettings
from gateway.control.records import DeploymentKey
from gateway.control.snapshot import Change, Snapshot
from gateway.ray_compat.driver import Node

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class TableBuilder:
    def __init__(
        self,
        settings: ClusterSettings,
        secrets: Sequence[str],
        node: Node,
        on_stale: Callable[[], None],
    ) -> None:
        """`on_stale` asks for a call of `refresh`."""
        self.snapshot = Snapshot()
        self.watch = ControllerWatch(self._replicas_changed, self._layout_changed)
        self._llm = LlmDiscovery(self._layout_changed)
        self._installer = Installer(
            secrets, settings.link_ports, settings.encrypt, self._replicas_changed
        )
        self._node = node
        self._encrypt = settings.encrypt
        self._on_stale = on_stale
        self._wanted: set[DeploymentKey] = set()
        self._published: set[DeploymentKey] = set()
        self._ingresses: dict[str, DeploymentKey] = {}
        self._apps_with_routers: set[str] = set()
        self._parts: dict[DeploymentKey, Snapshot] = {}
        self._stale: set[DeploymentKey] = set()
        self._layout_is_stale = True
        self._failing: set[DeploymentKey] = set()

    def want(self, keys: set[DeploymentKey]) -> None:
        """Have these deployments in the table too, if they exist."""
        if keys != self._wanted:
            self._wanted = keys
            self._layout_changed()

    def refresh(self) -> list[Change]:
        """Bring `snapshot` up to date, and return what changed."""
        view = self.watch.view
        if view.routes is None or view.description is None:
            return []
        options = self.snapshot.options
        if self._layout_is_stale:
            self._follow_layout()
            options = publish.cluster_options(
                view.description, view.services, self._node, self._encrypt
            )
            self._layout_is_stale = False
        parts = self._rebuild_stale_parts()

        # Compare the parts together, since an application moves to another with its ingress.
        old = _merge(self._parts.pop(key) for key in parts if key in self._parts)
        new = _merge(parts.values())
        old.options, new.options = self.snapshot.options, options
        self._parts.update((key, part) for key, part in parts.items() if part.deployments)
        changes = new.changes_since(old)
        self.snapshot.apply(changes)
        return changes

    def count_pending(self) -> int:
        """How many answers, from the controller and from agents, the table still waits for."""
        view = self.watch.view
        unheard = sum(
            key not in view.configs
            or not (key in view.replicas or view.configs[key].scales_to_zero)
            for key in self._published
        )
        return unheard + self._installer.count_pending() + self._llm.is_reading

    def _replicas_changed(self, key: DeploymentKey) -> None:
        self._stale.add(key)
        self._on_stale()

    def _layout_changed(self) -> None:
        self._layout_is_stale = True
        self._on_stale()

    def _follow_layout(self) -> None:
        view = self.watch.view
        self._llm.follow(view, self.watch.controller)
        self._installer.set_grpc_methods(view.services.methods)
        self._ingresses = {key[0]: key for key in view.routes or ()}
        self._apps_with_routers = {a for (a, _), spec in view.specs.items() if spec.routes_ingress}
        wanted = self._wanted & view.specs.keys()
        keys = {*self._ingresses.values(), *self._llm.model_servers(), *wanted}
        self._stale |= self._published | keys
        self._published = keys
        self.watch.watch(keys)

    def _rebuild_stale_parts(self) -> dict[DeploymentKey, Snapshot]:
        """A deployment that fails keeps its old part, and does not hold up the others."""
        parts = {}
        stale, self._stale = self._stale, set()
        for key in stale:
            try:
                parts[key] = self._build_part(key)
                self._failing.discard(key)
            except Exception:
                if key not in self._failing:
                    self._failing.add(key)
                    logger.exception("Could not update %s of %s; trying again.", key[1], key[0])
                asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._replicas_changed, key)
        return parts

    def _build_part(self, key: DeploymentKey) -> Snapshot:
        view, (app, name) = self.watch.view, key
        self._installer.follow(key, view.replicas.get(key, ()))
        if key not in self._published:
            return Snapshot()
        part = publish.deployment_part(view, key, self._installer.installations.get(key, {}))
        if view.routes and self._ingresses.get(app) == key:
            has_router = app in self._apps_with_routers
            part.apps[app] = publish.app_record(
                view.routes[key], name, part.deployments[key], has_router, self._llm.apps.get(app)
            )
        return part


def _merge(parts: Iterable[Snapshot]) -> Snapshot:
    merged = Snapshot()
    for part in parts:
        merged.deployments |= part.deployments
        merged.replicas |= part.replicas
        merged.apps |= part.apps
    return merged
