"""Finds the size from which a handle call's value travels faster through the object store."""

import statistics
import sys
import time
from typing import Any

import click
import numpy as np
from ray import serve

from loadtest.harness.clients import MeasurementError
from tests.apps.composed import Front, tally
from tests.support.cluster import Cluster
from tests.support.gateways import Bridge, Gateway
from tests.support.process import eventually
from tests.support.programs import run

_MIB = 2**20
_WAYS = ("argument", "result", "passed on")
_STORE = ["--object-store-memory=1000000000"]


class Step:
    def __init__(self) -> None:
        self._array = np.ones(0)

    async def make(self, size: int) -> Any:
        if self._array.nbytes != size:
            self._array = np.ones(size // 8)
        return self._array

    async def add_up(self, array: Any) -> float:
        return float(array.sum())


def _app() -> Any:
    """`Front` can call steps on its own node and on the other."""

    def on(node: str, cls: type, name: str) -> Any:
        options = {"num_cpus": 0, "resources": {node: 0.01}}
        return serve.deployment(cls, name=name, ray_actor_options=options)

    near = [on("near", Step, f"Near{n}").bind() for n in (1, 2)]
    far = [on("far", Step, f"Far{n}").bind() for n in (1, 2)]
    return on("near", Front, "Front").bind(near, far)


def _set_limit(_actor: Any, limit: int) -> None:
    for name, module in list(sys.modules.items()):
        if name.endswith(".handles.values"):
            vars(module)["MAX_INLINE"] = limit


async def _time_calls(front: Any, nodes: int, way: str, size: int) -> tuple[float, bool]:
    """The median seconds of a few calls, and whether all of them went on the link."""
    first, second = front.middle if nodes == 1 else front.leaf
    array, seconds, before = np.ones(size // 8), [], tally()
    for _ in range(4):
        started = time.perf_counter()
        if way == "result":
            total = (await first.make.remote(size)).sum()
        else:
            total = await second.add_up.remote(
                array if way == "argument" else first.make.remote(size)
            )
        seconds.append(time.perf_counter() - started)
        assert total == size // 8
    return statistics.median(seconds[1:]), (tally() - before).keys() == {"carried"}


@click.command(help=__doc__)
@click.option("--mib", "sizes", type=click.IntRange(2), multiple=True, default=[2, 8, 16, 32, 64])
@click.option("--rounds", type=click.IntRange(1), default=3)
def main(sizes: list[int], rounds: int) -> None:
    with Cluster(arguments=['--resources={"near": 1}', *_STORE]) as cluster:
        cluster.add_node(arguments=['--resources={"far": 1}', *_STORE])
        cluster.start_serve("Disabled").deploy(app=_app)
        with Bridge(cluster) as bridge, Gateway(cluster.home, bridges=[bridge]) as gateway:
            gateway.wait_until_ready()
            url, replicas = f"{gateway.url}/app", cluster.replicas("app")
            for nodes in (1, 2):
                eventually(lambda n=nodes: run(url, _time_calls, n, "passed on", 8)[1], 120)
            cells = [(nodes, way, mib) for nodes in (1, 2) for way in _WAYS for mib in sizes]
            seconds: dict[tuple[bool, tuple[int, str, int]], list[float]] = {}
            for on_link in (True, False) * rounds:
                for replica in replicas:
                    cluster.in_replica(replica, _set_limit, 255 * _MIB if on_link else _MIB)
                for nodes, way, mib in cells:
                    took, carried = run(url, _time_calls, nodes, way, mib * _MIB)
                    if on_link and not carried:
                        raise MeasurementError("A call did not take the link.")
                    seconds.setdefault((on_link, (nodes, way, mib)), []).append(took)

    click.echo("Median ms of a call: on the link / through the object store")
    for nodes, way, mib in cells:
        link, store = (statistics.median(seconds[on, (nodes, way, mib)]) for on in (True, False))
        click.echo(
            f"{nodes} node(s), {way}, {mib} MiB: {link * 1000:.1f} / {store * 1000:.1f}, "
            f"so the link is {store / link:.2f} times as fast"
        )
