"""Finds the models of ray.serve.llm applications."""

from collections.abc import Callable
from typing import Any

from gateway.cluster.controller import Key, View


class LlmDiscovery:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change

    def follow(self, view: View, controller: Any) -> None:
        """Called on every change. Must not block. `controller` is None while it is away."""

    def deployments(self) -> set[Key]:
        """The model servers that need agents and a place in the table."""
        return set()

    def app_fields(self, app: str) -> dict[str, Any]:
        """Plain data to add to this application's record."""
        return {}

    @property
    def settled(self) -> bool:
        """False while a first look at an application is under way."""
        return True
