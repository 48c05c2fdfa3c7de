"""Finds the models of ray.serve.llm applications, each time that one is deployed."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError

from gateway.bridge import llm_apps
from gateway.bridge.controller import Key, View

logger = logging.getLogger(__name__)

ray.cloudpickle.register_pickle_by_value(llm_apps)

_RETRY_SECONDS = 1.0

Versions = dict[str, Any]  # of an application's deployments, by name


class LlmDiscovery:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._read: dict[Key, Versions] = {}  # by ingress
        self._found: dict[str, dict[str, Any]] = {}
        self._description: Any = None
        self._versions: dict[str, Versions] = {}
        self._reading: asyncio.Task[None] | None = None

    def follow(self, view: View, controller: Any) -> None:
        """Called on every change. Must not block. `controller` is None while it is away."""
        if view.description is not self._description:
            self._description, self._versions = view.description, {}
            for (app, name), make in view.description["deployments"].items():
                self._versions.setdefault(app, {})[name] = make.get("version")
        current = {key: self._versions.get(key[0], {}) for key in view.routes or ()}
        apps = {app for app, _ in current}
        self._read = {key: read for key, read in self._read.items() if key in current}
        self._found = {app: found for app, found in self._found.items() if app in apps}
        unread = {key: now for key, now in current.items() if self._read.get(key) != now}
        if unread and controller is not None and self._reading is None:
            self._reading = asyncio.create_task(self._read_apps(controller, unread))

    def deployments(self) -> set[Key]:
        """The model servers that need agents and a place in the table."""
        return {
            (app, model["server"])
            for app, found in self._found.items()
            for model in found["models"]
        }

    def app_fields(self, app: str) -> dict[str, Any]:
        """Plain data to add to this application's record."""
        return {"llm": self._found[app]} if app in self._found else {}

    @property
    def settled(self) -> bool:
        """False while a look at an application is under way."""
        return self._reading is None

    async def _read_apps(self, controller: Any, unread: dict[Key, Versions]) -> None:
        try:
            pickles = await controller.__ray_call__.remote(llm_apps.fetch_pickles, list(unread))
            for app, ingress in unread:
                if app in pickles:
                    self._found[app] = await asyncio.to_thread(
                        _describe, app, ingress, pickles[app]
                    )
                else:
                    self._found.pop(app, None)
            self._read.update(unread)
        except RayError as error:
            logger.warning("Could not look for models (%s); trying again.", type(error).__name__)
            await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._reading = None
            self._on_change()


def _describe(app: str, ingress: str, pickles: Any) -> dict[str, Any]:
    try:
        return llm_apps.describe(app, ingress, *pickles)
    except Exception as error:
        logger.warning("Cannot read the models of %s, so its own ingress serves it: %r", app, error)
        return {"models": (), "customised": True}
