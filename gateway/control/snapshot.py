"""The whole table, for the processes that store it and pass it on, and the changes to it."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from gateway.control.observations import Activity, AppState
from gateway.control.records import (
    AppRecord,
    ClusterOptions,
    DeploymentKey,
    DeploymentRecord,
    ReplicaRecord,
)

logger = logging.getLogger(__name__)

OPTIONS, DEPLOYMENT, REPLICA, APP = "options", "deployment", "replica", "app"
STATE, ACTIVITY = "state", "activity"

# In this order, a record is added before those that refer to it.
_KINDS: dict[str, tuple[Any, Any]] = {
    OPTIONS: (str, ClusterOptions),
    DEPLOYMENT: (DeploymentKey, DeploymentRecord),
    REPLICA: (str, ReplicaRecord),
    APP: (str, AppRecord),
}
# These travel in a message of their own, and never to workers.
_OBSERVED: dict[str, tuple[Any, Any]] = {
    STATE: (str, AppState),
    ACTIVITY: (DeploymentKey, Activity),
}


class Change(NamedTuple):
    kind: str
    key: Any
    record: Any  # None deletes


def parse_changes(changes: Iterable[Change]) -> Iterator[Change]:
    """Give each record its type. Kinds that a later release may add are skipped."""
    for kind, key, record in changes:
        if types := _KINDS.get(kind) or _OBSERVED.get(kind):
            key_type, record_type = types
            try:
                typed = None if record is None else msgspec.convert(record, record_type)
                yield Change(kind, msgspec.convert(key, key_type), typed)
            except msgspec.ValidationError as error:
                logger.error("Skipped the table's %s %.200r: %s", kind, key, error)


@dataclass(slots=True)
class Snapshot:
    options: ClusterOptions | None = None  # None until a bridge has been heard
    deployments: dict[DeploymentKey, DeploymentRecord] = field(default_factory=dict)
    replicas: dict[str, ReplicaRecord] = field(default_factory=dict)
    apps: dict[str, AppRecord] = field(default_factory=dict)
    states: dict[str, AppState] = field(default_factory=dict)  # of every application
    activity: dict[DeploymentKey, Activity] = field(default_factory=dict)

    def apply(self, changes: Iterable[Change]) -> None:
        by_kind = self._by_kind()
        for kind, key, record in changes:
            if kind == OPTIONS:
                self.options = record
            elif record is None:
                by_kind[kind].pop(key, None)
            else:
                by_kind[kind][key] = record

    def changes_since(self, old: "Snapshot | None" = None) -> list[Change]:
        """The changes that turn `old`, or an empty table, into this one, for routing."""
        before, after = (old or Snapshot())._by_kind(), self._by_kind()
        put = [
            Change(kind, key, record)
            for kind in _KINDS
            for key, record in after[kind].items()
            if before[kind].get(key) != record
        ]
        deleted = [
            Change(kind, key, None)
            for kind in reversed(_KINDS)
            for key in before[kind].keys() - after[kind].keys()
        ]
        return put + deleted

    def observations(self) -> list[Change]:
        """What `changes_since` leaves out, as changes to an empty table."""
        by_kind = self._by_kind()
        return [Change(kind, *entry) for kind in _OBSERVED for entry in by_kind[kind].items()]

    def paused_apps(self) -> set[str]:
        """Those that have been given no capacity, on purpose."""
        paused = {key for key, record in self.deployments.items() if record.paused}
        return {name for name, app in self.apps.items() if (name, app.ingress) in paused}

    def servable_apps(self) -> set[str]:
        """Those that have a replica, have none on purpose, or go through Serve's proxy."""
        servable = {replica.deployment for replica in self.replicas.values()}
        servable.update(key for key, d in self.deployments.items() if d.scales_to_zero or d.paused)
        return {
            name
            for name, app in self.apps.items()
            if app.fallback or (name, app.ingress) in servable
        }

    def _by_kind(self) -> dict[str, dict[Any, Any]]:
        return {
            OPTIONS: {} if self.options is None else {"": self.options},
            DEPLOYMENT: self.deployments,
            REPLICA: self.replicas,
            APP: self.apps,
            STATE: self.states,
            ACTIVITY: self.activity,
        }
