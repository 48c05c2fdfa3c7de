"""Streams from a paced engine through the gateway, in each API, and through its peers.

It needs the environment that `make test-llm` makes: .venv-llm/bin/python -m loadtest llm
"""

import asyncio
import importlib.util
import statistics
import time
from contextlib import ExitStack
from dataclasses import asdict, astuple, dataclass

import aiohttp
import click
import uvloop

from loadtest.harness import report, usage
from loadtest.harness.clients import percentile
from loadtest.harness.llm_servers import CHAT, MESSAGES, RESPONSES, TITLES, Server, Servers
from tests.apps.paced import TOKEN

_TOKEN = f'"{TOKEN}"'.encode()
_LAST_EVENTS = {
    CHAT: b"data: [DONE]",
    RESPONSES: b"event: response.completed",
    MESSAGES: b"event: message_stop",
}


@dataclass(frozen=True)
class Round:
    tokens_per_second: float
    tokens_per_cpu_second: float
    first_token_p50_ms: float
    first_token_p99_ms: float


@dataclass(frozen=True)
class Load:
    streams: int
    tokens: int
    gap: float
    repeats: int

    async def run(self, server: Server) -> list[float]:
        """Returns each chat's seconds to its first token. The clients start evenly spread."""
        waits: list[float] = []

        async def client(session: aiohttp.ClientSession, number: int) -> None:
            await asyncio.sleep(self.tokens * self.gap * number / self.streams)
            for _ in range(self.repeats):
                waits.append(await self._chat(session, server))

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(client(session, n) for n in range(self.streams)))
        return waits

    async def _chat(self, session: aiohttp.ClientSession, server: Server) -> float:
        messages = [{"role": "user", "content": str(self.gap)}]
        body: dict[str, object] = {"messages": messages, "max_tokens": self.tokens}
        if server.api == RESPONSES:
            body = {"input": messages, "max_output_tokens": self.tokens}
        body |= {"model": server.model, "stream": True}
        start, wait, received = time.monotonic(), 0.0, bytearray()
        async with session.post(server.url + server.api, json=body) as response:
            async for data in response.content.iter_any():
                received += data
                if not wait and _TOKEN in received:
                    wait = time.monotonic() - start
        events = received.rstrip()
        if server.api == RESPONSES:
            events = events.removesuffix(b"\n\n" + _LAST_EVENTS[CHAT])
        last = events.rpartition(b"\n\n")[2]
        if received.count(_TOKEN) != self.tokens or not last.startswith(_LAST_EVENTS[server.api]):
            tail = bytes(received[-300:])
            raise click.ClickException(f"A wrong answer from {response.url}: {tail!r}")
        return wait


def _measure(load: Load, server: Server) -> Round:
    meter, start = usage.CpuMeter(server.processes), time.monotonic()
    waits = [1000 * wait for wait in uvloop.run(load.run(server))]
    rate, cores = len(waits) * load.tokens / (time.monotonic() - start), meter.cores()
    click.echo(f"  cores: { {role: round(busy, 2) for role, busy in cores.items()} }", err=True)
    return Round(rate, rate / sum(cores.values()), percentile(waits, 50), percentile(waits, 99))


def _table(results: dict[str, list[Round]]) -> str:
    """Medians. The last column compares each round with the same round of the first server."""
    first, lines = next(iter(results.values())), []
    for name, runs in results.items():
        columns = zip(*map(astuple, runs), strict=True)
        ratios = [
            its.tokens_per_cpu_second / other.tokens_per_cpu_second
            for its, other in zip(runs, first, strict=True)
        ]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        lines.append((TITLES[name], *(report.number(statistics.median(c)) for c in columns), ratio))
    head = ["Server", "Tokens/s", "Tokens a CPU-second", "First token, median ms", "p99 ms"]
    return report.table([*head, "Tokens a CPU-second, over the first row's"], lines)


@click.command(help=__doc__)
@click.option("--streams", type=click.IntRange(1, 4096), default=256)
@click.option("--tokens", type=click.IntRange(2, 10_000), default=100, help="In each chat.")
@click.option("--gap-ms", type=click.FloatRange(1, 1000), default=25.0, help="Between tokens.")
@click.option("--batch-ms", type=click.FloatRange(0), default=50.0, help="Ray's batching interval.")
@click.option("--rounds", type=click.IntRange(1, 20), default=3)
@click.option("--only", type=click.Choice(list(TITLES)), multiple=True, help="The default is all.")
def main(
    streams: int, tokens: int, gap_ms: float, batch_ms: float, rounds: int, only: tuple[str, ...]
) -> None:
    if importlib.util.find_spec("vllm") is None:
        raise click.UsageError("vLLM is missing; run `make test-llm`, then use .venv-llm.")
    usage.allow_many_connections()
    load = Load(streams, tokens, gap_ms / 1000, 3)
    with ExitStack() as stack:
        servers = Servers(stack, batch_ms)
        chosen = {name: servers.get(name) for name in only or TITLES}
        results: dict[str, list[Round]] = {name: [] for name in chosen}
        for server in chosen.values():
            uvloop.run(Load(16, 5, load.gap, 2).run(server))
        for _ in range(rounds):
            for name, server in chosen.items():
                results[name].append(_measure(load, server))
                click.echo(f"{name}: {results[name][-1]}", err=True)

    click.echo(f"\n{report.machine()}.\n\n{_table(results)}")
    saved = {TITLES[name]: list(map(asdict, runs)) for name, runs in results.items()}
    report.save("llm", {"load": asdict(load), "batch_ms": batch_ms, "rounds": saved})
