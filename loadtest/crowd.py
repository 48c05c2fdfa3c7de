"""Clients that wrk cannot play: some give up, and some arrive whether or not others were served."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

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
