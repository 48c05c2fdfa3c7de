"""Compares the prefix-cache hit rate of `balance: prefix` with that of least-load."""

import asyncio
import uuid
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import aiohttp
import click

from loadtest.harness import report
from loadtest.harness.prefix_workload import WORKLOADS, CachingModel
from tests.apps.probe import deployment
from tests.support.cluster import Cluster
from tests.support.gateways import Bridge, Gateway
from tests.support.process import eventually
from tests.support.watch import application

_REPLICAS, _USERS, _CACHE_BLOCKS = 8, 96, 2500
_CONTENDERS = (("least-load", 1), ("prefix", 1), ("prefix", 4))


@dataclass(frozen=True)
class Result:
    requests: int
    hit_rate: float
    busiest: float  # its requests, over the mean


async def replay(url: str, conversations: list[list[dict[str, str]]]) -> Result:
    """Each user holds one conversation after another. Each turn has a new connection, so that
    the turns of one conversation meet different workers."""
    waiting, run = iter(conversations), uuid.uuid4().hex
    answers: list[dict[str, Any]] = []

    async def user(session: aiohttp.ClientSession) -> None:
        for messages in waiting:
            for end in range(2, len(messages), 2):
                body = {"messages": messages[:end], "run": run}
                async with session.post(url, json=body, raise_for_status=True) as response:
                    answers.append(await response.json())

    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector) as session:
        await asyncio.gather(*(user(session) for _ in range(_USERS)))
    hit_rate = sum(a["hits"] for a in answers) / sum(a["blocks"] for a in answers)
    busiest = max(Counter(a["replica"] for a in answers).values())
    return Result(len(answers), hit_rate, busiest * _REPLICAS / len(answers))


def _measure(
    cluster: Cluster, bridge: Bridge, balance: str, workers: int, seed: int
) -> dict[str, Result]:
    config = {
        "apps": {"cache": {"balance": balance}},
        "models": [{"id": "cache", "app": "cache", "server": "CachingModel"}],
    }
    with Gateway(cluster.home, "--workers", workers, bridges=[bridge], config=config) as gateway:
        gateway.wait_until_ready()
        eventually(
            lambda: len(application(gateway, "cache")["deployments"][0]["replicas"]) == _REPLICAS
        )
        url, results = f"{gateway.url}/cache/v1/chat/completions", {}
        for name, workload in WORKLOADS.items():
            results[name] = asyncio.run(replay(url, workload.generate(seed)))
            click.echo(f"{balance}, {workers} workers, {name}: {results[name]}", err=True)
        return results


@click.command(help=__doc__)
@click.option("--seed", default=1)
def main(seed: int) -> None:
    with Cluster() as cluster:
        model = deployment(CachingModel, num_replicas=_REPLICAS)
        cluster.start_serve("Disabled").deploy(cache=lambda: model.bind(_CACHE_BLOCKS))
        with Bridge(cluster) as bridge:
            results = {pair: _measure(cluster, bridge, *pair, seed) for pair in _CONTENDERS}

    lines, saved = [], []
    for name, workload in WORKLOADS.items():
        baseline = results[_CONTENDERS[0]][name].hit_rate
        for balance, workers in _CONTENDERS:
            result = results[balance, workers][name]
            figures = (f"{result.hit_rate / baseline:.2f}", f"{result.busiest:.2f}")
            lines.append((workload.title, balance, workers, f"{result.hit_rate:.0%}", *figures))
            saved.append(
                {"workload": name, "balance": balance, "workers": workers, **asdict(result)}
            )
    head = ["Workload", "Balance", "Workers", "Hit rate", "Times least-load", "Busiest / mean"]
    click.echo(f"\n{report.machine()}. Seed {seed}.\n\n{report.table(head, lines)}")
    report.save("prefix", {"seed": seed, "results": saved})
