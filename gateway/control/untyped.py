"""The table as plain records, for the processes that only store it and pass it on."""

from collections.abc import Iterable, Mapping
from typing import Any

from gateway.proxy.table import Change, Record

Records = dict[tuple[str, Any], Record]

# A thing is added before what refers to it, and deleted after.
_ORDER = {"options": 0, "deployment": 1, "replica": 2, "app": 3}


def difference(old: Mapping[tuple[str, Any], Record], new: Records) -> list[Change]:
    """The changes that turn `old` into `new`."""
    put = sorted((key for key in new if old.get(key) != new[key]), key=_rank)
    deleted = sorted(old.keys() - new.keys(), key=_rank, reverse=True)
    return [(*key, new.get(key)) for key in put + deleted]


def apply(records: Records, changes: Iterable[Change]) -> None:
    for kind, key, record in changes:
        if record is None:
            records.pop((kind, key), None)
        else:
            records[kind, key] = record


def of_kind(records: Records, wanted: str) -> dict[Any, Record]:
    return {key: record for (kind, key), record in records.items() if kind == wanted}


def servable_apps(records: Records) -> set[str]:
    """Those with a replica, those meant to sleep at zero, and those that Serve's proxy carries."""
    staffed = {replica["deployment"] for replica in of_kind(records, "replica").values()}
    return {
        name
        for name, app in of_kind(records, "app").items()
        if app.get("fallback")
        or (name, app["ingress"]) in staffed
        or records.get(("deployment", (name, app["ingress"])), {}).get("may_sleep")
    }


def _rank(key: tuple[str, Any]) -> int:
    return _ORDER.get(key[0], len(_ORDER))
