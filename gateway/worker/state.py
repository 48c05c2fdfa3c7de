"""A worker's present state, for the status page and the gauges."""

import os
from typing import Any

from gateway.proxy.table import Table
from gateway.routing.replica import Replica
from gateway.telemetry.recorder import Recorder
from gateway.transport.upstream.link import Link, Links


def describe(table: Table, links: Links, recorder: Recorder, connections: int) -> dict[str, Any]:
    """Leaves out what the table says, so its size follows the traffic and not the cluster."""
    return {
        "pid": os.getpid(),
        "busy": recorder.pulse.busy,
        "memory_bytes": _resident_bytes(),
        "ongoing": dict(recorder.ongoing),
        "connections": connections,
        "queued": [((p.app, p.name), p.queue.size) for p in table.waiting_pools()],
        "links": {
            replica.id: {
                "state": _link_state(replica, link),
                "ongoing": replica.inflight,
                "vitals": link.vitals,
            }
            for replica, link in links.by_replica.items()
        },
    }


def _link_state(replica: Replica, link: Link) -> str:
    if replica.stopping:
        return "stopping"
    if replica.ejected:
        return "unreachable"
    return "idle" if link.channel is None else "open"


def _resident_bytes() -> int | None:
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return None  # Only Linux says.
