"""A worker's present state, for the status page and the gauges."""

from typing import Any

from gateway.routing.table import Table
from gateway.telemetry.recorder import Recorder
from gateway.transport.link import Links


def describe(table: Table, links: Links, recorder: Recorder, connections: int) -> dict[str, Any]:
    return {
        "ongoing": recorder.ongoing,
        "connections": connections,
        "pools": [
            {
                "app": pool.app,
                "deployment": pool.name,
                "queued": pool.queue.size,
                "replicas": {
                    replica.id: {"inflight": replica.inflight, "usable": replica.usable}
                    for replica in pool.replicas.values()
                },
            }
            for pool in table.pools.values()
        ],
    }
