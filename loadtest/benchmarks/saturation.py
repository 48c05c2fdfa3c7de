"""Whether scarce slots stay busy, and what is served at ten times the capacity."""

import asyncio
import gc
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import click
import uvloop

from loadtest.harness import report, usage
from loadtest.harness.clients import MeasurementError
from loadtest.harness.contenders import Arena
from loadtest.harness.report import Figure
from tests.apps.api import Models
from tests.apps.probe import deployment, probe
from tests.support.gateways import Gateway

# Clients that wrk cannot play: some give up, and some arrive whether or not others were served.

GAVE_UP, BROKEN = 0, -1


class Answer(NamedTuple):
    status: int  # or GAVE_UP, or BROKEN
    sent: float
    ended: float
    body: bytes


@dataclass(frozen=True)
class Caller:
    """Sends one GET on each connection, to loopback."""

    port: int
    path: str
    headers: str = ""
    patience: float = 60

    async def once(self) -> Answer:
        sent = time.monotonic()
        try:
            response = await asyncio.wait_for(self._fetch(), self.patience)
            status, body = int(response[9:12]), response.partition(b"\r\n\r\n")[2]
        except asyncio.TimeoutError:
            status, body = GAVE_UP, b""
        except (OSError, ValueError) as error:
            status, body = BROKEN, repr(error).encode()
        return Answer(status, sent, time.monotonic(), body)

    async def at_once(self, count: int) -> list[Answer]:
        return await asyncio.gather(*(self.once() for _ in range(count)))

    async def looping(self, clients: int, seconds: float, pause: float = 0) -> list[list[Answer]]:
        """Each client's answers. A client asks again when it has one."""
        deadline = time.monotonic() + seconds

        async def client() -> list[Answer]:
            answers = []
            while time.monotonic() < deadline:
                answers.append(await self.once())
                await asyncio.sleep(pause)
            return answers

        return await asyncio.gather(*(client() for _ in range(clients)))

    async def arriving(self, rate: float, seconds: float) -> list[Answer]:
        """The answers that came in that time. Those who still wait at the end leave."""
        start = time.monotonic()
        calls: list[asyncio.Task[Answer]] = []
        while (elapsed := time.monotonic() - start) < seconds:
            due = int(rate * elapsed) - len(calls)
            calls += [asyncio.create_task(self.once()) for _ in range(due)]
            await asyncio.sleep(0.002)
        answers = [call.result() for call in calls if call.done()]
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        return answers

    async def _fetch(self) -> bytes:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with closing(writer):
            head = f"GET {self.path} HTTP/1.1\r\nhost: loadtest\r\nconnection: close\r\n"
            writer.write(f"{head}{self.headers}\r\n".encode())
            return await reader.read()


def served_rate(answers: Sequence[Answer], start: float, end: float) -> float:
    """Answers with status 200 a second, between two readings of `time.monotonic`."""
    return sum(a.status == 200 and start <= a.ended < end for a in answers) / (end - start)


_SECONDS = 5
# Long enough for the queue to fill, and for the first clients to give up.
_RAMP_SECONDS = 4
_SHORT_QUEUE = 20


def _models(**options: Any) -> Any:
    return deployment(Models, **options).bind("")


_BUILDERS = {
    "busy": probe(max_ongoing_requests=4),
    "single": probe(max_ongoing_requests=1),
    "four": probe(num_replicas=4, max_ongoing_requests=1),
    "models": partial(_models, num_replicas=2, max_ongoing_requests=2),
}


def _expect(answers: Sequence[Answer], statuses: Collection[int] = (200,)) -> None:
    for answer in answers:
        if answer.status not in statuses:
            raise MeasurementError(f"A request got {answer.status}: {answer.body[:200]!r}")


async def _loop(caller: Caller, clients: int) -> tuple[float, list[list[Answer]]]:
    start = time.monotonic() + 1
    each = await caller.looping(clients, 1 + _SECONDS)
    answers = [answer for answers in each for answer in answers]
    _expect(answers)
    return served_rate(answers, start, start + _SECONDS), each


async def _overload(default: int, short_queue: int) -> AsyncIterator[Figure]:
    path = "/busy?sleep=0.05"
    peak, _ = await _loop(Caller(default, path), 8)
    yield Figure("Peak of 4 slots, 50 ms handler", peak, "a second")
    for what, caller in {
        # First, so that the gateway has learnt nothing from an earlier case's clients.
        "clients give up after 1 s": Caller(default, path, patience=1),
        "clients wait": Caller(default, path),
        f"they give up, queue of {_SHORT_QUEUE}": Caller(short_queue, path, patience=1),
    }.items():
        start, seconds = time.monotonic() + _RAMP_SECONDS, _RAMP_SECONDS + _SECONDS
        answers, (checks,) = await asyncio.gather(
            caller.arriving(10 * peak, seconds),
            Caller(caller.port, "/-/healthz").looping(1, seconds, pause=0.1),
        )
        _expect(answers, (200, 503, GAVE_UP))
        _expect(checks)
        counts = Counter(answer.status for answer in answers)
        click.echo(f"{counts[200]} served, {counts[503]} refused, {counts[GAVE_UP]} left", err=True)
        share = 100 * served_rate(answers, start, start + _SECONDS) / peak
        yield Figure(f"Ten times that, {what}: served", share, "% of the peak", at_least=90)
        slowest = 1000 * max(check.ended - check.sent for check in checks)
        yield Figure(f"Ten times that, {what}: slowest health check", slowest, "ms", under=1000)
        await asyncio.sleep(1)


async def _one_slot(port: int, through: str) -> AsyncIterator[Figure]:
    rate, each = await _loop(Caller(port, "/single?sleep=0.1"), 5)
    what = f"1 slot, 100 ms handler, 5 clients, {through}"
    yield Figure(what, rate, "a second", at_least=9)
    counts = [len(answers) for answers in each]
    yield Figure(f"{what}: least served client", 100 * min(counts) / max(counts), "% of the most")


async def _bursts(port: int) -> AsyncIterator[Figure]:
    await Caller(port, "/four?sleep=0.2").at_once(8)  # opens the links
    for count in (4, 12):
        answers = await Caller(port, "/four?sleep=0.5").at_once(count)
        _expect(answers)
        took = max(a.ended for a in answers) - min(a.sent for a in answers)
        what = f"4 replicas of 1 slot, 500 ms handler, {count} requests at once"
        yield Figure(what, 1000 * took, "ms", under=1.1 * 500 * count / 4)


async def _one_model(port: int) -> AsyncIterator[Figure]:
    caller = Caller(port, "/models?sleep=0.2", "serve_multiplexed_model_id: popular\r\n")
    rate, each = await _loop(caller, 20)
    what = "2 replicas of 2 slots, 200 ms handler, 20 clients of one model"
    yield Figure(what, rate, "a second", at_least=18)
    if len({json.loads(answer.body)["replica"] for answers in each for answer in answers}) != 2:
        raise MeasurementError("The model did not spill to the second replica.")


async def _measure(default: int, four_workers: int, short_queue: int) -> list[Figure]:
    cases = (
        _one_slot(default, "1 worker"),
        _one_slot(four_workers, "4 workers"),
        _bursts(default),
        _one_model(default),
        _overload(default, short_queue),
    )
    return [figure.shown() for case in cases async for figure in case]


@click.command(help=__doc__)
def main() -> None:
    usage.allow_many_connections()
    click.echo("Starting 8 replicas", err=True)
    with ExitStack() as stack:
        arena = Arena(stack, _BUILDERS, stock_proxy=False)
        start = partial(Gateway, arena.cluster.home, bridges=[arena.bridge])
        gateways = [
            stack.enter_context(start()),
            stack.enter_context(start("--workers", 4)),
            stack.enter_context(start(config={"limits": {"max_queued": _SHORT_QUEUE}})),
        ]
        ports = [gateway.wait_until_ready().port for gateway in gateways]
        # A pause in the clients would be taken for one in the gateway.
        gc.disable()
        figures = uvloop.run(_measure(*ports))
    report.publish_figures("saturation", figures, f"Rates are over {_SECONDS} s.")
