"""Finds the models of ray.serve.llm applications, each time that one is deployed."""

import asyncio
import logging
from collections.abc import Callable

from gateway.bridge.controller import ClusterView
from gateway.control.records import DeploymentKey, DiscoveredModel, LlmApp
from gateway.ray_compat.actor_calls import CallError
from gateway.ray_compat.controller import Controller
from gateway.ray_compat.descriptions import DeploymentSpec
from gateway.ray_compat.llm_apps import LlmApplication

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0

Versions = dict[str, str | None]  # of an application's deployments, by name


class LlmDiscovery:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.apps: dict[str, LlmApp] = {}
        self._on_change = on_change
        self._specs: dict[DeploymentKey, DeploymentSpec] | None = None
        self._versions: dict[str, Versions] = {}  # of `_specs`, by application
        self._read: dict[DeploymentKey, Versions] = {}  # as they were last read, by ingress
        self._reading: asyncio.Task[None] | None = None

    @property
    def is_reading(self) -> bool:
        return self._reading is not None

    def follow(self, view: ClusterView, controller: Controller | None) -> None:
        """Read, in the background, the applications that are new or have a new version."""
        if view.specs is not self._specs:
            self._specs, self._versions = view.specs, {}
            for (app, name), spec in view.specs.items():
                self._versions.setdefault(app, {})[name] = spec.version
        current = {key: self._versions.get(key[0], {}) for key in view.routes or ()}
        names = {app for app, _ in current}
        self._read = {key: read for key, read in self._read.items() if key in current}
        self.apps = {name: app for name, app in self.apps.items() if name in names}
        unread = {key: now for key, now in current.items() if self._read.get(key) != now}
        if unread and controller is not None and self._reading is None:
            self._reading = asyncio.create_task(self._read_apps(controller, unread))

    def model_servers(self) -> set[DeploymentKey]:
        return {(name, model.server) for name, app in self.apps.items() for model in app.models}

    async def _read_apps(
        self, controller: Controller, unread: dict[DeploymentKey, Versions]
    ) -> None:
        try:
            found = await controller.find_llm_apps(unread)
            for name, ingress in unread:
                if name in found:
                    spec = (self._specs or {}).get((name, ingress))
                    self.apps[name] = _record(name, found[name], spec.llm_timeout if spec else None)
                else:
                    self.apps.pop(name, None)
            self._read.update(unread)
        except CallError as error:
            logger.warning("Could not look for models (%s); trying again.", error)
            await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._reading = None
            self._on_change()


def _record(name: str, app: LlmApplication, timeout: float | None) -> LlmApp:
    if app.error:
        logger.warning(
            "Cannot read the models of %s, so its own ingress serves it: %s", name, app.error
        )
    models = tuple(DiscoveredModel(**model._asdict()) for model in app.models)
    return LlmApp(models, app.customised, timeout=timeout, reason=app.reason)
