"""A worker's present state, for the status page and the gauges."""

import os

from gateway.control.child_messages import LinkState, WorkerState
from gateway.control.records import DeploymentKey
from gateway.proxy.table import Table
from gateway.routing.replica import Replica
from gateway.telemetry.recorder import Recorder
from gateway.transport.buffers import resident_bytes
from gateway.wire.link import Link, Links


def describe(table: Table, links: Links, recorder: Recorder, connections: int) -> WorkerState:
    """Leaves out what the table says, so its size follows the traffic and not the cluster."""
    return WorkerState(
        pid=os.getpid(),
        busy=recorder.loop_monitor.busy,
        memory_bytes=resident_bytes(),
        ongoing=dict(recorder.ongoing),
        connections=connections,
        queued=queue_lengths(table),
        links={
            replica.id: LinkState(
                _link_state(replica, link),
                min(replica.inflight, replica.capacity),
                link.stats,
                replica.ejected,
            )
            for replica, link in links.by_replica.items()
        },
    )


def queue_lengths(table: Table) -> list[tuple[DeploymentKey, int]]:
    return [((pool.app, pool.name), pool.queue.size) for pool in table.waiting_pools()]


def _link_state(replica: Replica, link: Link) -> str:
    if replica.stopping:
        return "stopping"
    if replica.unreachable:
        return "unreachable"
    return "idle" if link.channel is None else "open"
