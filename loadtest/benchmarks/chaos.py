"""Kills replicas, workers, bridges and the controller under mixed load, and checks each answer.

Beside the POST load there are clients of every protocol, and clients that stall, flood and abort.
"""

import asyncio
import contextlib
import os
import random
import statistics
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import psutil

from loadtest.harness import mix, report
from loadtest.harness.clients import percentile
from tests.apps.composed import tally
from tests.apps.probe import Probe, deployment
from tests.support.cluster import Cluster
from tests.support.gateways import Bridge, Gateway
from tests.support.load import Failure, Load
from tests.support.process import eventually
from tests.support.watch import status

# Which failures a killed process excuses. docs/reliability.md states the promises.

# A request that is sent this soon after a kill can still meet the dying process.
_NOTICE_SECONDS = 1.0
# The status that a client may see, where None is a broken connection.
_EXCUSED = {"replica": 500, "worker": None}


@dataclass
class Kill:
    victim: str
    at: float
    # How many requests the victim can have held.
    may_cost: int
    cost: list[Failure] = field(default_factory=list)

    def excuses(self, failure: Failure) -> bool:
        return (
            len(self.cost) < self.may_cost
            and (self.victim, failure.status) in _EXCUSED.items()
            and failure.at - failure.seconds - _NOTICE_SECONDS <= self.at <= failure.at
            # A request must fail promptly, not hang.
            and failure.at - self.at < 5
        )


def charge(failures: Iterable[Failure], kills: Sequence[Kill]) -> list[Failure]:
    """Add each failure to the cost of a kill that excuses it. Returns the others."""
    unexcused: list[Failure] = []
    for failure in failures:
        cause = next((kill for kill in kills if kill.excuses(failure)), None)
        (cause.cost if cause else unexcused).append(failure)
    return unexcused


# Follows the workers' memory through a long run, and judges whether it is flat.

MB = 10**6
# Clients that hold megabytes come and go, so only a larger rise than theirs is a trend.
_FLAT_MB = 16


class MemoryLog:
    def __init__(self, workers: Sequence[psutil.Process]) -> None:
        self.readings: list[tuple[float, float, int]] = []  # seconds, MB, descriptors
        self._workers = workers
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._read, daemon=True)

    def __enter__(self) -> "MemoryLog":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def rows(self, count: int = 10) -> list[tuple[str, str, str, str]]:
        """For each part of the run: its end, the median and highest MB, and the descriptors."""
        return [
            (
                f"{part[-1][0]:.0f}",
                f"{statistics.median(reading[1] for reading in part):.0f}",
                f"{max(reading[1] for reading in part):.0f}",
                f"{statistics.median(reading[2] for reading in part):.0f}",
            )
            for part in self._parts(count)
        ]

    def problems(self) -> list[str]:
        if not all(worker.is_running() for worker in self._workers):
            return ["A worker ended during the soak."]
        # The first quarter is the warm-up.
        _, early, _, late = (statistics.median(r[1] for r in part) for part in self._parts(4))
        if late - early > _FLAT_MB * len(self._workers):
            return [f"The workers' memory rose from {early:.0f} to {late:.0f} MB."]
        return []

    def _parts(self, count: int) -> list[list[tuple[float, float, int]]]:
        size = len(self.readings)
        parts = (self.readings[n * size // count : (n + 1) * size // count] for n in range(count))
        return [part for part in parts if part]

    def _read(self) -> None:
        start = time.monotonic()
        with contextlib.suppress(psutil.NoSuchProcess):
            while not self._stop.wait(0.25):
                memory = sum(worker.memory_info().rss for worker in self._workers) / MB
                descriptors = sum(worker.num_fds() for worker in self._workers)
                self.readings.append((time.monotonic() - start, memory, descriptors))


# More clients than slots, so that there is always a queue for a kill to upset.
_REPLICAS, _SLOTS, _WORKERS, _CLIENTS = 3, 4, 2, 16
# A worker can also hold a request of each of the mix's well-behaved clients.
_MAY_COST = {"replica": _SLOTS * _WORKERS, "worker": _CLIENTS + 6, "bridge": 0, "controller": 0}
_PAUSE_SECONDS = (1, 5)
_RECOVERY_SECONDS = 60


class Journal(Probe):
    """Writes down each request that it starts, in a file that outlives it."""

    def __init__(self, folder: Path) -> None:
        super().__init__("")
        self._journal = (folder / f"{os.getpid()}.journal").open("ab", buffering=0)

    async def describe(self, request: Any) -> Any:
        self._journal.write(await request.body() + b"\n")
        await asyncio.sleep(0.03)
        return await super().describe(request)


class System:
    def __init__(self, stack: ExitStack, engine: str) -> None:
        cluster = self._cluster = stack.enter_context(Cluster()).start_serve()
        home = cluster.home
        options = {"num_replicas": _REPLICAS, "max_ongoing_requests": _SLOTS}
        cluster.deploy(journal=lambda: deployment(Journal, **options).bind(home), **mix.BUILDERS)
        self._bridges = [stack.enter_context(Bridge(cluster)) for _ in range(2)]
        arguments = ("--workers", _WORKERS, "--engine", engine)
        gateway = Gateway(home, *arguments, bridges=self._bridges, config=mix.CONFIG)
        self.gateway = stack.enter_context(gateway).wait_until_ready()
        gateway.wait_for_apps(mix.BUILDERS)

    def alive(self, kind: str) -> list[psutil.Process]:
        if kind == "replica":
            return list(self._serving_replicas())
        if kind == "worker":
            return list(self.gateway.workers())
        if kind == "bridge":
            return [p for b in self._bridges for p in b.descendants("gateway.bridge.main")]
        return list(self._cluster.head.descendants("ray::ServeController"))

    def missing(self) -> list[str]:
        whole = {"replica": _REPLICAS, "worker": _WORKERS, "bridge": 2, "controller": 1}
        return [kind for kind, count in whole.items() if len(self.alive(kind)) < count]

    def started_twice(self) -> int:
        journals = self._cluster.home.glob("*.journal")
        starts = Counter(line for path in journals for line in path.read_bytes().splitlines())
        return sum(count > 1 for count in starts.values())

    def held(self) -> dict[str, int]:
        """What is still taken, by the workers' word and by each replica's own."""
        workers = status(self.gateway)["workers"]
        held = {name: sum(w[name] for w in workers) for name in ("ongoing", "connections")}
        for app in ("journal", *mix.BUILDERS):
            held[f"slots of {app}"] = sum(
                self._cluster.in_replica(replica, lambda actor: actor.get_num_ongoing_requests())
                for replica in self._cluster.replicas(app)
            )
        return {name: count for name, count in held.items() if count}

    def carried_calls(self) -> int:
        return sum(
            self._cluster.in_replica(replica, lambda _: tally()["carried"])
            for replica in self._cluster.replicas("composed")
        )

    def logs(self) -> str:
        return "\n".join(process.log for process in (self.gateway, *self._bridges))

    def _serving_replicas(self) -> Iterator[psutil.Process]:
        for journal in sorted(self._cluster.home.glob("*.journal")):
            stat = journal.stat()
            if stat.st_size and time.time() - stat.st_mtime < 0.9:
                with contextlib.suppress(psutil.NoSuchProcess):
                    yield psutil.Process(int(journal.stem))


def _kill_at_random(system: System, dice: random.Random, seconds: int, soak: bool) -> list[Kill]:
    # A soak spares the workers, whose memory it follows.
    kinds = [kind for kind in ("replica", "worker", *_MAY_COST) if kind != "worker" or not soak]
    kills, start = [], time.monotonic()
    deck: list[str] = []
    while time.monotonic() - start < seconds:
        time.sleep(dice.uniform(*_PAUSE_SECONDS) * (3 if soak else 1))
        # Dealt, not rolled, so that a short run meets every kind.
        deck = deck or dice.sample(kinds, len(kinds))
        kind, place = deck.pop(), dice.random()
        victims = system.alive(kind)
        # With no replica left, requests only wait for Serve to start one.
        if len(victims) > (kind == "replica"):
            with contextlib.suppress(psutil.NoSuchProcess):
                at = time.monotonic()
                victims[int(place * len(victims))].kill()
                kills.append(Kill(kind, at, _MAY_COST[kind]))
                click.echo(f"{at - start:5.1f} s  killed a {kind}", err=True)
    return kills


def _wait_for_recovery(system: System, load: Load) -> list[str]:
    try:
        eventually(lambda: not system.missing(), _RECOVERY_SECONDS, interval=0.5)
    except AssertionError:
        return [f"A {kind} did not come back." for kind in system.missing()]
    load.wait_for_more(200)
    return []


def _wait_for_release(system: System) -> list[str]:
    try:
        eventually(lambda: not system.held(), _RECOVERY_SECONDS, interval=1)
    except AssertionError:
        return [f"With every client gone, this is still held: {system.held()}"]
    return []


@click.command(help=__doc__)
@click.option("--seconds", type=click.IntRange(10, 3600), default=90, help="Of killing.")
@click.option("--seed", type=int, help="Repeat a run's order of kills.")
@click.option("--engine", default="auto")
@click.option("--soak", is_flag=True, help="Go slower, kill no worker, require flat memory.")
def main(seconds: int, seed: int | None, engine: str, soak: bool) -> None:
    seed = random.randrange(10_000) if seed is None else seed
    click.echo(f"Starting, with seed {seed}", err=True)
    with ExitStack() as stack:
        system = System(stack, engine)
        url, limit = f"{system.gateway.url}/journal", seconds + 3 * _RECOVERY_SECONDS
        pause = 0.3 if soak else 0.002
        with Load(url, clients=_CLIENTS, pause=pause, limit=limit) as load:
            load.wait_for_more(200)
            memory = MemoryLog(system.alive("worker"))
            with mix.Mix(system.gateway, seed, limit) as others, memory:
                kills = _kill_at_random(system, random.Random(seed), seconds, soak)
            broken = _wait_for_recovery(system, load)
        held = _wait_for_release(system)
        broken += held + (memory.problems() if soak else [])
        twice, carried, logs = system.started_twice(), system.carried_calls(), system.logs()

    failures = load.failures + others.failures
    unexcused = charge(failures, kills)
    broken += [f"No {name} request was served." for name in others.clients.keys() - others.answers]
    broken += [f"No promise allows this: {failure}" for failure in unexcused[:20]]
    broken += [f"{twice} POST requests were started twice."] if twice else []
    broken += [] if carried else ["No handle call took the link."]
    broken += ["The gateway or a bridge logged a traceback."] if "Traceback" in logs else []
    costs = {kind: [len(k.cost) for k in kills if k.victim == kind] for kind in _MAY_COST}
    latencies = [1000 * success.seconds for success in load.successes]
    totals = {
        "Right answers": len(latencies),
        **{f"Right answers, {name}": count for name, count in sorted(others.answers.items())},
        "Handle calls on the link": carried,
        "Clients that misbehaved": others.misdeeds.total(),
        "Failures that a promise allows": len(failures) - len(unexcused),
        "Other failures, and wrong answers": len(unexcused),
        "Requests started twice": twice,
        **{f"p{rank} latency, ms": round(percentile(latencies, rank)) for rank in (50, 99)},
        "Longest latency, ms": round(max(latencies)),
    }
    lines = [(kind, len(cost), sum(cost), max(cost, default=0)) for kind, cost in costs.items()]
    click.echo(f"\n{report.machine()}. Seed {seed}, {seconds} s, engine {engine}.\n")
    click.echo(report.table(["Killed", "Times", "Requests lost", "Most in one kill"], lines))
    click.echo(report.table(["Whole run", ""], [(name, f"{n:,}") for name, n in totals.items()]))
    if soak:
        head = ["Until, s", "Workers' median MB", "Highest MB", "Descriptors"]
        click.echo(report.table(head, memory.rows()))
    click.echo(held[0] if held else "At the end no slot, request or connection was held.")
    results = {"seed": seed, "costs": costs, "totals": totals, "broken": broken}
    path = report.save("soak" if soak else "chaos", results | {"memory": memory.rows()})
    path.with_suffix(".log").write_text(logs)
    if broken:
        raise click.ClickException("\n".join(broken))
