"""Compares the prefix-cache hit rate of `balance: prefix` with least-load's and an ideal."""

import asyncio
import uuid
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import aiohttp
import click

from loadtest.harness import report
from loadtest.harness.prefix_workload import WORKLOADS, CachingModel, PrefixCache, prompt_of
from tests.apps.probe import deployment
from tests.support.cluster import Cluster
from tests.support.gateways import Bridge, Gateway
from tests.support.process import eventually
from tests.support.watch import application

_REPLICAS, _USERS, _CACHE_BLOCKS = 8, 96, 2500
_CONTENDERS = (("least-load", 1), ("prefix", 1), ("prefix", 4), ("default", 4))

Conversation = list[dict[str, str]]


@dataclass(frozen=True)
class Result:
    requests: int
    hit_rate: float
    busiest: float  # its requests, over the mean
    sticky_hit_rate: float  # of the same requests, had no conversation ever changed its replica


def sticky_hit_rate(conversations: list[Conversation], turns: list[tuple[int, int]]) -> float:
    """Replays the `turns`, each a conversation's number and its length so far, in their order.

    A conversation goes to the replica that has the fewest, and stays there.
    """
    caches = [PrefixCache(_CACHE_BLOCKS) for _ in range(_REPLICAS)]
    homes: dict[int, PrefixCache] = {}
    uses = []
    for number, end in turns:
        if number not in homes:
            homes[number] = min(caches, key=list(homes.values()).count)
        uses.append(homes[number].use(prompt_of(conversations[number][:end])))
        if end + 2 > len(conversations[number]) - 1:
            del homes[number]
    return sum(hits for hits, _ in uses) / sum(blocks for _, blocks in uses)


async def replay(url: str, conversations: list[Conversation], sends_ids: bool) -> Result:
    """Each user holds one conversation after another. Each turn has a new connection, so that
    the turns of one conversation meet different workers."""
    waiting, run = enumerate(conversations), uuid.uuid4().hex
    answers: list[dict[str, Any]] = []
    turns: list[tuple[int, int]] = []

    async def user(session: aiohttp.ClientSession) -> None:
        for number, messages in waiting:
            headers = {"session-id": str(uuid.uuid4())} if sends_ids else {}
            for end in range(2, len(messages), 2):
                body = {"messages": messages[:end], "run": run}
                turns.append((number, end))
                async with session.post(url, json=body, headers=headers) as response:
                    answers.append(await response.json())

    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
        await asyncio.gather(*(user(session) for _ in range(_USERS)))
    hit_rate = sum(a["hits"] for a in answers) / sum(a["blocks"] for a in answers)
    busiest = max(Counter(a["replica"] for a in answers).values())
    sticky = sticky_hit_rate(conversations, turns)
    return Result(len(answers), hit_rate, busiest * _REPLICAS / len(answers), sticky)


def _measure(
    cluster: Cluster, bridge: Bridge, balance: str, workers: int, seed: int, names: list[str]
) -> dict[str, Result]:
    config = {
        "apps": {"cache": {} if balance == "default" else {"balance": balance}},
        "models": [{"id": "cache", "app": "cache", "server": "CachingModel"}],
    }
    with Gateway(cluster.home, "--workers", workers, bridges=[bridge], config=config) as gateway:
        gateway.wait_until_ready()
        eventually(
            lambda: len(application(gateway, "cache")["deployments"][0]["replicas"]) == _REPLICAS
        )
        url, results = f"{gateway.url}/cache/v1/chat/completions", {}
        for name in names:
            workload = WORKLOADS[name]
            # Without a session's id, the default is least-load.
            if balance == "default" and not workload.is_agent:
                continue
            results[name] = asyncio.run(replay(url, workload.generate(seed), workload.is_agent))
            click.echo(f"{balance}, {workers} workers, {name}: {results[name]}", err=True)
        return results


@click.command(help=__doc__)
@click.option("--seed", default=1)
@click.option("--workload", "chosen", multiple=True, type=click.Choice(list(WORKLOADS)))
def main(seed: int, chosen: tuple[str, ...]) -> None:
    names = list(chosen or WORKLOADS)
    with Cluster() as cluster:
        model = deployment(CachingModel, num_replicas=_REPLICAS)
        cluster.start_serve("Disabled").deploy(cache=lambda: model.bind(_CACHE_BLOCKS))
        with Bridge(cluster) as bridge:
            results = {pair: _measure(cluster, bridge, *pair, seed, names) for pair in _CONTENDERS}

    lines, saved = [], []
    for name in names:
        baseline = results[_CONTENDERS[0]][name].hit_rate
        for balance, workers in _CONTENDERS:
            if (result := results[balance, workers].get(name)) is None:
                continue
            figures = (f"{result.hit_rate / baseline:.2f}", f"{result.busiest:.2f}")
            rates = (f"{result.hit_rate:.1%}", f"{result.sticky_hit_rate:.1%}")
            lines.append((WORKLOADS[name].title, balance, workers, *rates, *figures))
            saved.append(
                {"workload": name, "balance": balance, "workers": workers, **asdict(result)}
            )
    head = ["Workload", "Balance", "Workers", "Hit rate", "Ideal stickiness"]
    head += ["Times least-load", "Busiest / mean"]
    click.echo(f"\n{report.machine()}. Seed {seed}.\n\n{report.table(head, lines)}")
    report.save("prefix", {"seed": seed, "results": saved})
