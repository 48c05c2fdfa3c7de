"""A real bridge, coordinator and worker core, following a simulated Serve controller.

Only Ray is missing: the controller and the replicas answer at once, from memory.
"""

import asyncio
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace as Plain
from typing import Any
from unittest import mock

import msgpack
from ray.serve._private.common import DeploymentID, EndpointInfo
from ray.serve._private.config import DeploymentConfig
from ray.serve._private.long_poll import LongPollNamespace as Topic
from ray.serve.config import HTTPOptions, gRPCOptions

from gateway.base import addresses
from gateway.base.rates import Buckets
from gateway.bridge.server import Bridge
from gateway.config.settings import ClusterSettings, Settings, tokens_from_environment
from gateway.control.messages import Reader, TableUpdate, ToWorker, encode
from gateway.ray_compat.driver import Node, long_poll
from gateway.supervisor.control_plane import ControlPlane
from gateway.worker.data_plane import DataPlane


async def _install_agent(*_: Any) -> dict[str, Any]:
    return {"port": 1, "grpc_methods": ()}  # The port is never dialled.


_REPLICA_ACTOR = Plain(__ray_call__=Plain(remote=_install_agent))


class Controller:
    def __init__(self, apps: int, replicas_each: int) -> None:
        self.listen_for_change = Plain(remote=self._listen)
        self.__ray_call__ = Plain(remote=self._call)
        self._numbers = itertools.count()
        self._latest: dict[Any, Plain] = {}
        self._listeners: dict[Any, list[asyncio.Event]] = defaultdict(list)
        self._ids = [DeploymentID("Model", f"app-{number}") for number in range(apps)]
        config = DeploymentConfig(num_replicas=replicas_each)
        self._notify(Topic.ROUTE_TABLE, [(id, EndpointInfo(f"/{id.app_name}")) for id in self._ids])
        for id in self._ids:
            self._notify((Topic.DEPLOYMENT_CONFIG, id), config)
            self._set_replicas(id, [self._new_replica() for _ in range(replicas_each)])

    def resize(self, app: int, grow: bool) -> None:
        """Add one replica, or take away the oldest."""
        id = self._ids[app]
        old = self._latest[Topic.DEPLOYMENT_TARGETS, id].object_snapshot.running_replicas
        self._set_replicas(id, [*old, self._new_replica()] if grow else old[1:])

    # What `gateway.ray_compat` asks a controller.

    get_http_config = staticmethod(HTTPOptions)
    get_grpc_config = staticmethod(gRPCOptions)
    cluster_node_info_cache = Plain(
        get_alive_node_ids=list, get_available_resources_per_node=dict, get_draining_nodes=dict
    )
    # States are polled, whatever changes, so they are no part of a change's cost.
    application_state_manager = Plain(list_app_statuses=dict)
    deployment_state_manager = Plain(_deployment_states={})
    done_recovering_event = Plain(is_set=lambda: True)
    _controller_node_id = None

    def get_proxies(self) -> dict[str, Any]:
        return {}

    def list_deployments_internal(self) -> dict[Any, Any]:
        config = Plain(deployment_def_name="Model", serialized_init_kwargs=b"")
        info = Plain(version="1", replica_config=config)
        return dict.fromkeys(self._ids, (info, None))

    async def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if function is long_poll._plain_updates:
            # A real controller does this work, so it must not count as the bridge's.
            news = await arguments[0]
            return {topic: (u.snapshot_id, u.object_snapshot) for topic, u in news.items()}
        return function(self, *arguments)

    async def _listen(self, seen: Mapping[Any, int]) -> dict[Any, Plain]:
        while True:
            latest = {topic: self._latest[topic] for topic in seen}
            if news := {t: update for t, update in latest.items() if update.snapshot_id != seen[t]}:
                return news
            changed = asyncio.Event()
            for topic in seen:
                self._listeners[topic].append(changed)
            await changed.wait()

    def _notify(self, topic: Any, value: Any) -> None:
        self._latest[topic] = Plain(object_snapshot=value, snapshot_id=next(self._numbers))
        for listener in self._listeners.pop(topic, ()):
            listener.set()

    def _set_replicas(self, id: Any, replicas: list[Plain]) -> None:
        targets = Plain(is_available=True, running_replicas=replicas)
        self._notify((Topic.DEPLOYMENT_TARGETS, id), targets)

    def _new_replica(self) -> Plain:
        number = next(self._numbers)
        return Plain(
            replica_id=Plain(unique_id=f"{number:08x}"),
            node_ip="127.0.0.1",
            node_id=f"{number % 100:056x}",
            availability_zone=f"zone-{number % 3}",
            max_ongoing_requests=5,
            multiplexed_model_ids=[],
            is_cross_language=False,
            actor_handle=_REPLICA_ACTOR,
        )


class Simulation:
    """The bridge has a thread to itself, and so a CPU clock."""

    def __init__(self, apps: int, replicas_each: int) -> None:
        self.apps = apps
        self.controller = Controller(apps, replicas_each)
        self.socket = addresses.listen("127.0.0.1", 0, "--port")
        settings = Settings(bridges=(self.socket.getsockname(),))
        self.control_plane = ControlPlane(settings)
        self.data_plane = DataPlane(
            settings, Buckets(), lambda sent: self.control_plane.on_message(0, sent)
        )
        self.table_arrived = asyncio.Event()
        self.message_bytes = 0
        self.thread = threading.Thread(target=lambda: asyncio.run(self._run_bridge()), daemon=True)
        self._worker_seconds = 0.0
        self._worker_reader = Reader(ToWorker, self.data_plane.on_message)
        self.control_plane.attach(0, self._to_worker)

    async def change_one_replica(self, app: int, grow: bool) -> dict[str, float]:
        """Returns the CPU seconds that it cost each role."""
        before = self._clocks()
        self.table_arrived.clear()
        self._bridge_loop.call_soon_threadsafe(self.controller.resize, app, grow)
        await self.table_arrived.wait()
        return {role: seconds - before[role] for role, seconds in self._clocks().items()}

    def stop_bridge(self) -> None:
        self._bridge_loop.call_soon_threadsafe(self._serving.cancel)
        self.thread.join()

    def _clocks(self) -> dict[str, float]:
        assert self.thread.ident is not None
        return {
            "bridge": time.clock_gettime(time.pthread_getcpuclockid(self.thread.ident)),
            "supervisor": time.thread_time() - self._worker_seconds,
            "worker": self._worker_seconds,
        }

    def _to_worker(self, message: ToWorker) -> None:
        packed = msgpack.packb(encode(message))
        start = time.thread_time()
        self._worker_reader(msgpack.unpackb(packed, use_list=False))
        self._worker_seconds += time.thread_time() - start
        if isinstance(message, TableUpdate):
            self.message_bytes = len(packed)
            self.table_arrived.set()

    async def _run_bridge(self) -> None:
        self._bridge_loop = asyncio.get_running_loop()
        node = Node("simulated")
        bridge = Bridge(ClusterSettings(), tokens_from_environment(), node)
        self._serving = asyncio.create_task(bridge.serve(self.socket))
        with suppress(asyncio.CancelledError):
            await self._serving


@asynccontextmanager
async def simulate(apps: int, replicas_each: int) -> AsyncIterator[Simulation]:
    """Yields once the worker has the whole table."""
    simulation = Simulation(apps, replicas_each)
    pools = simulation.data_plane.table.pools
    following = asyncio.create_task(simulation.control_plane.run())
    try:
        with mock.patch("ray.get_actor", return_value=simulation.controller):
            simulation.thread.start()
            while sum(len(pool.replicas) for pool in pools.values()) < apps * replicas_each:
                await asyncio.wait_for(simulation.table_arrived.wait(), 60)
                simulation.table_arrived.clear()
            yield simulation
    finally:
        following.cancel()
        await simulation.data_plane.close()
        simulation.stop_bridge()
