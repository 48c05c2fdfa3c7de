"""What a request and a change of one replica cost in a small table and in large ones."""

import asyncio
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack

import click
import msgspec
import uvloop

from gateway.base.request import HTTP, Request
from gateway.routing.pool import RejectReason
from gateway.routing.replica import Replica
from loadtest.harness import idle_links, report, usage
from loadtest.harness.clients import MeasurementError
from loadtest.harness.simulated import Simulation, simulate

# Applications, and replicas in each. The target compares the first two.
_SHAPES = ((10, 10), (1000, 10), (1, 1000))
_AT_MOST_TIMES = 1.5
_REQUESTS = 2000

Costs = dict[str, float]


class _Waiter:
    arrival, priority, submitted_at = 0, 1, 0.0
    request = Request(HTTP, "GET", b"/", b"", [], "1.1", "http", None, None)
    replica: Replica

    def on_assigned(self, replica: Replica, granted: bool) -> None:
        self.replica = replica

    def on_rejected(self, why: RejectReason) -> None:
        raise MeasurementError(f"A request was rejected: {why.name}.")


def _match_and_pick(simulation: Simulation, dice: random.Random) -> float:
    """CPU seconds a request, with the requests spread over all applications."""
    table, waiter = simulation.data_plane.table, _Waiter()
    paths = [f"/app-{dice.randrange(simulation.apps)}/v1/predict" for _ in range(_REQUESTS)]
    start = time.thread_time()
    for path in paths:
        app = table.match(path)
        assert app is not None
        app.pool.submit(waiter)
        app.pool.release(waiter.replica)
    return (time.thread_time() - start) / _REQUESTS


async def _one_round(simulation: Simulation, dice: random.Random) -> Costs:
    _match_and_pick(simulation, dice)  # the other tables' rounds have emptied the CPU's caches
    seconds = defaultdict(list, {"Match and pick": [_match_and_pick(simulation, dice)]})
    for _ in range(5):
        app = dice.randrange(simulation.apps)
        for grow in (True, False):
            costs = await asyncio.wait_for(simulation.change_one_replica(app, grow), 60)
            # The first pick after a change rebuilds the deployment's balancer.
            pool, waiter = simulation.data_plane.table.apps[f"app-{app}"].pool, _Waiter()
            start = time.thread_time()
            pool.submit(waiter)
            costs["worker"] += time.thread_time() - start
            pool.release(waiter.replica)
            for role, cost in costs.items():
                seconds[f"One replica changes: {role}"].append(cost)
    return {what: 1e6 * statistics.median(costs) for what, costs in seconds.items()}


async def measure(
    shapes: Sequence[tuple[int, int]], rounds: int
) -> tuple[list[Costs], list[dict[str, int]]]:
    """For each shape, the median costs in microseconds, and the sizes of messages in bytes."""
    dice = random.Random(0)
    async with AsyncExitStack() as stack:
        simulations = [await stack.enter_async_context(simulate(*shape)) for shape in shapes]
        results = [[await _one_round(s, dice) for s in simulations] for _ in range(rounds)]
        sizes = []
        for simulation in simulations:
            await simulation.change_one_replica(0, grow=True)
            whole = msgspec.msgpack.encode(simulation.control_plane.clusters.table.changes_since())
            sizes.append({"Whole table": len(whole), "One new replica": simulation.message_bytes})
    costs = [
        {what: statistics.median(one[what] for one in shape) for what in shape[0]}
        for shape in zip(*results, strict=True)
    ]
    return costs, sizes


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(1), default=50)
def main(rounds: int) -> None:
    costs, sizes = asyncio.run(measure(_SHAPES, rounds))
    ratios = {what: costs[1][what] / costs[0][what] for what in costs[0]}
    lines = [
        [
            *(f"{what}, µs", *(report.number(shape[what]) for shape in costs), f"{ratio:.2f}"),
            "met" if ratio < _AT_MOST_TIMES else "missed",
        ]
        for what, ratio in ratios.items()
    ]
    lines += [[f"{what}, bytes", *(f"{s[what]:,}" for s in sizes), "", ""] for what in sizes[0]]
    shapes = [f"{apps:,} x {each:,}" for apps, each in _SHAPES]
    head = ["Applications x replicas each", *shapes, "Second over first", f"Under {_AT_MOST_TIMES}"]
    click.echo(f"{report.machine()}. Medians of {rounds} rounds.\n\n{report.table(head, lines)}")
    usage.allow_many_connections()
    link = uvloop.run(asyncio.wait_for(idle_links.measure(1000, rounds), 120))
    click.echo(
        f"Each of 1,000 idle links costs the worker {link['worker']:.0f} µs a second, "
        f"and its replica {link['replica']:.0f} µs."
    )
    figures = {"cpu_us": costs, "bytes": sizes, "ratios": ratios, "idle_link_us": link}
    report.save("table", {"shapes": _SHAPES, **figures})
