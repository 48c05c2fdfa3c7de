"""Streams chats from a paced ray.serve.llm engine, through the gateway and through Ray's ingress.

It needs the environment that `make test-llm` makes: .venv-llm/bin/python -m loadtest.llm
"""

import asyncio
import importlib.util
import statistics
import time
from dataclasses import asdict, dataclass

import aiohttp
import click
import psutil
import uvloop

from loadtest import report, usage
from loadtest.clients import percentile
from tests.apps import ray_llm
from tests.support.cluster import Cluster
from tests.support.gateways import Bridge, Gateway

_TOKEN, _DONE = b'"word "', b"data: [DONE]\n\n"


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

    async def run(self, url: str) -> list[float]:
        """Returns each chat's seconds to its first token. The clients start evenly spread."""
        waits: list[float] = []

        async def client(session: aiohttp.ClientSession, number: int) -> None:
            await asyncio.sleep(self.tokens * self.gap * number / self.streams)
            for _ in range(self.repeats):
                waits.append(await self._chat(session, f"{url}/paced/v1/chat/completions"))

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(client(session, n) for n in range(self.streams)))
        return waits

    async def _chat(self, session: aiohttp.ClientSession, url: str) -> float:
        messages = [{"role": "user", "content": "Tell me a story."}]
        body = {"messages": messages, "stream": True, "tokens": self.tokens, "gap": self.gap}
        start, wait, received = time.monotonic(), 0.0, bytearray()
        async with session.post(url, json={"model": "paced", **body}) as response:
            async for data in response.content.iter_any():
                received += data
                if not wait and _TOKEN in received:
                    wait = time.monotonic() - start
        if received.count(_TOKEN) != self.tokens or not received.endswith(_DONE):
            raise click.ClickException(f"A wrong answer from {url}: {bytes(received[-300:])!r}")
        return wait


def _measure(load: Load, url: str, processes: list[psutil.Process]) -> Round:
    meter, start = usage.CpuMeter(processes), time.monotonic()
    waits = [1000 * wait for wait in uvloop.run(load.run(url))]
    rate, cores = len(waits) * load.tokens / (time.monotonic() - start), meter.cores()
    click.echo(f"  cores: { {role: round(busy, 2) for role, busy in cores.items()} }", err=True)
    return Round(rate, rate / sum(cores.values()), percentile(waits, 50), percentile(waits, 99))


def _serving_processes(
    cluster: Cluster, ours: list[psutil.Process]
) -> dict[str, list[psutil.Process]]:
    """Both contenders count the model's replica and Ray's own processes."""
    ray = usage.tree(cluster.head.pid)
    ingress = {r["pid"] for r in cluster.replicas("paced") if r["deployment"] == "OpenAiIngress"}
    shared = [p for p in ray if usage.role(p) != "front" and p.pid not in ingress]
    return {"Gateway": shared + ours, "Stock proxy and ingress": ray}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--streams", type=click.IntRange(1, 4096), default=256)
@click.option("--tokens", type=click.IntRange(1, 10_000), default=100, help="In each chat.")
@click.option("--gap-ms", type=click.FloatRange(1, 1000), default=25.0, help="Between tokens.")
@click.option("--batch-ms", type=click.FloatRange(0), default=50.0, help="Ray's batching interval.")
@click.option("--rounds", type=click.IntRange(1, 20), default=3)
def main(streams: int, tokens: int, gap_ms: float, batch_ms: float, rounds: int) -> None:
    if importlib.util.find_spec("vllm") is None:
        raise click.UsageError("vLLM is missing; run `make test-llm`, then use .venv-llm.")
    usage.allow_many_connections()
    load, quiet = Load(streams, tokens, gap_ms / 1000, 3), {"enable_access_log": False}

    def build() -> object:
        options = {"logging_config": quiet}
        model = ray_llm.model("paced", "PacedEngine", batch_ms, deployment=options)
        return ray_llm.app(model, ingress=options)

    with Cluster(env=ray_llm.OFFLINE) as cluster:
        cluster.start_serve().deploy(paced=build)
        with Bridge(cluster) as bridge, Gateway(cluster.home, bridges=[bridge]) as gateway:
            gateway.wait_until_ready()
            ours = usage.tree(gateway.pid) + usage.tree(bridge.pid)
            processes = _serving_processes(cluster, ours)
            urls = dict(zip(processes, (gateway.url, cluster.proxy_url), strict=True))
            results: dict[str, list[Round]] = {name: [] for name in urls}
            for url in urls.values():
                uvloop.run(Load(16, 5, load.gap, 2).run(url))
            for _ in range(rounds):
                for name, url in urls.items():
                    results[name].append(_measure(load, url, processes[name]))
                    click.echo(f"{name}: {results[name][-1]}", err=True)

    saved = {name: [asdict(one) for one in runs] for name, runs in results.items()}
    lines = [
        (name, *(report.number(statistics.median(r[field] for r in runs)) for field in runs[0]))
        for name, runs in saved.items()
    ]
    ratios = [
        mine.tokens_per_cpu_second / stock.tokens_per_cpu_second
        for mine, stock in zip(*results.values(), strict=True)
    ]
    head = ["Server", "Tokens/s", "Tokens a CPU-second", "First token, median ms", "p99 ms"]
    click.echo(f"\n{report.machine()}.\n\n{report.table(head, lines)}")
    click.echo(
        f"{statistics.median(ratios):.2f} times the tokens a CPU-second "
        f"({min(ratios):.2f} to {max(ratios):.2f})."
    )
    report.save("llm", {"load": asdict(load), "batch_ms": batch_ms, "rounds": saved})


if __name__ == "__main__":
    main()
