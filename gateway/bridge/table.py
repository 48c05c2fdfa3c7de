"""Builds the table. A change to a deployment's replicas rebuilds only that deployment's part."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence

from gateway.bridge import publish, states
from gateway.bridge.controller import ControllerWatch
from gateway.bridge.installer import Installer
from gateway.bridge.llm_discovery import LlmDiscovery
from gateway.config.settings import ClusterSettings
from gateway.control.records import DeploymentKey
from gateway.control.snapshot import STATE, Change, Snapshot
from gateway.ray_compat import names
from gateway.ray_compat.driver import Node
from gateway.ray_compat.serve_states import ServeStatus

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
        self.watch = ControllerWatch(
            self._replicas_changed, self._status_changed, self._layout_changed
        )
        self._llm = LlmDiscovery(self._layout_changed)
        self._installer = Installer(
            secrets, settings.link_ports, settings.encrypt, self._replicas_changed
        )
        self._installer.link_handles = settings.link_handles
        self._node = node
        self._encrypt = settings.encrypt
        self._on_stale = on_stale
        self._wanted: set[DeploymentKey] = set()
        self._published: set[DeploymentKey] = set()  # those that gateways send requests to
        self._watched: set[DeploymentKey] = set()
        self._observations: dict[tuple[str, object], Change] = {}  # not yet taken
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
            draining = self._node.id in view.status.draining_nodes
            options = publish.cluster_options(
                view.description, view.services, self._node, self._encrypt, draining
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

    def observe(self, change: Change) -> None:
        self.snapshot.apply([change])
        self._observations[change.kind, change.key] = change
        self._on_stale()

    def take_observations(self) -> list[Change]:
        """The changes to states and activity since the last call."""
        taken, self._observations = self._observations, {}
        return list(taken.values())

    def count_pending(self) -> int:
        """How many answers, from the controller and from agents, the table still waits for."""
        unheard = sum(map(self._is_unheard, self._published))
        description = self.watch.view.description
        unheard += description is not None and not description.knows_proxies
        return unheard + self._installer.count_pending() + self._llm.is_reading

    def _is_unheard(self, key: DeploymentKey) -> bool:
        if names.TABLE.lost:
            return False  # Nothing will be heard.
        view = self.watch.view
        config, status = view.configs.get(key), view.status_of(key)
        # One that is starting or broken has no replica to tell of, perhaps for ever.
        if status is not None and not status.running:
            return config is None and not status.target
        return config is None or not (key in view.replicas or config.scales_to_zero)

    def _status_changed(self, before: ServeStatus) -> None:
        now = self.watch.view.status
        for name in before.apps.keys() - now.apps.keys():
            self.observe(Change(STATE, states.encodable(name), None))
        for name, app in now.apps.items():
            if app != before.apps.get(name):
                self.observe(Change(STATE, states.encodable(name), states.app_state(app)))
                for deployment, status in app.deployments.items():
                    record = self.snapshot.deployments.get((name, deployment))
                    if record is not None and record.paused != status.has_no_capacity:
                        self._replicas_changed((name, deployment))
        if self._node.id in before.draining_nodes ^ now.draining_nodes:
            self._layout_changed()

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
        watched = keys | view.specs.keys()
        self._stale |= self._watched | watched
        self._published, self._watched = keys, watched
        self.watch.watch(watched)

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
        is_published = key in self._published
        self._installer.follow(key, view.replicas.get(key, ()), is_published)
        if not is_published:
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
