"""Closed-loop load from wrk, h2load and the CatBoost example's client, with its answers checked."""

import json
import math
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import click
import grpc

from examples.catboost_grpc.client import timed_calls
from tests.apps.echo_pb2 import Note

_SCRIPT = Path(__file__).with_name("check.lua")
_PACKAGES = {"wrk": "wrk", "h2load": "nghttp2-client", "ip": "iproute2", "nft": "nftables"}


class MeasurementError(click.ClickException):
    pass


class TooFewAnswers(MeasurementError):
    pass


@dataclass(frozen=True)
class Sample:
    answers: int
    failed: int
    rate: float
    p50_ms: float
    p99_ms: float
    # Microseconds of CPU a request, by the kind of process.
    cpu_us: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Address:
    """Where a contender serves each application, and the headers that it needs."""

    urls: Mapping[str, str]
    grpc: str = ""
    headers: tuple[str, ...] = ()


class Load(Protocol):
    @property
    def apps(self) -> tuple[str, ...]: ...

    def run(self, address: Address, seconds: int) -> Sample: ...


def require(*programs: str) -> None:
    for program in programs:
        if not shutil.which(program):
            raise MeasurementError(
                f"{program} is missing; on Debian, install {_PACKAGES[program]}."
            )


def percentile(values: Sequence[float], rank: float) -> float:
    return sorted(values)[max(0, math.ceil(len(values) * rank / 100) - 1)]


def steady_rate(answers: int, concurrency: int, first: float, last: float) -> float:
    """Answers a second from answer number `concurrency`, at `first`, to the final one, at `last`.

    Dividing by the whole run would count against a slow server the requests it still has open.
    """
    if answers < 2 * concurrency or last <= first:
        raise TooFewAnswers(
            f"Only {answers} answers came for {concurrency} clients; raise --seconds."
        )
    return (answers - concurrency) / (last - first)


def parse_wrk(output: str, connections: int) -> Sample:
    line = re.search(r"^\{.*\}$", output, re.MULTILINE)
    if line is None:
        raise MeasurementError(f"wrk printed no result:\n{output}")
    seen = json.loads(line[0])
    rate = steady_rate(seen["answers"], connections, seen["first"], seen["last"])
    failed = seen["wrong"] + seen["lost"]
    return Sample(seen["answers"], failed, rate, seen["p50"] / 1000, seen["p99"] / 1000)


def parse_h2load(output: str, log: str, concurrency: int, answer_size: int) -> Sample:
    """A failed gRPC call has HTTP status 200 but no message, so it shows as missing bytes."""
    counts = re.search(r"(\d+) succeeded, (\d+) failed", output)
    data = re.search(r"\((\d+)\) data", output)
    if counts is None or data is None:
        raise MeasurementError(f"h2load printed no result:\n{output}")
    calls = [[int(column) for column in line.split()[:3]] for line in log.splitlines()]
    ends = sorted((start + micros) / 1e6 for start, _, micros in calls) or [0.0]
    rate = steady_rate(len(calls), concurrency, ends[:concurrency][-1], ends[-1])
    without_message = max(0, int(counts[1]) - int(data[1]) // answer_size)
    latencies = [micros / 1000 for _, _, micros in calls]
    p50, p99 = percentile(latencies, 50), percentile(latencies, 99)
    return Sample(len(calls), int(counts[2]) + without_message, rate, p50, p99)


def _output_of(command: Sequence[object], headers: Sequence[str], seconds: int) -> str:
    program, *arguments = map(str, command)
    options = [part for header in headers for part in ("-H", header)]
    done = subprocess.run(
        [program, *options, *arguments], capture_output=True, text=True, timeout=seconds + 60
    )
    return done.stdout + done.stderr


@dataclass(frozen=True)
class Http:
    app: str
    path: str
    connections: int
    answer: bytes
    body: bytes | None = None
    headers: tuple[str, ...] = ()
    whole_answer: bool = True

    @property
    def apps(self) -> tuple[str, ...]:
        return (self.app,)

    def run(self, address: Address, seconds: int) -> Sample:
        with tempfile.TemporaryDirectory() as folder:
            answer, body = Path(folder, "answer"), Path(folder, "body")
            answer.write_bytes(self.answer)
            command = [
                *(
                    "wrk",
                    "-t1",
                    f"-c{self.connections}",
                    f"-d{seconds}",
                    f"--timeout={seconds + 1}",
                ),
                *("-s", _SCRIPT, address.urls[self.app] + self.path, "--", self.connections),
                *(answer, "whole" if self.whole_answer else "part"),
            ]
            if self.body is not None:
                body.write_bytes(self.body)
                command.append(body)
            output = _output_of(command, (*self.headers, *address.headers), seconds)
        return parse_wrk(output, self.connections)


def _run_h2load(
    url: str, body: bytes, headers: Sequence[str], shape: tuple[int, int], size: int, seconds: int
) -> Sample:
    """`shape` is the connections and the streams on each, and `size` that of a right answer."""
    connections, streams = shape
    with tempfile.TemporaryDirectory() as folder:
        file, log = Path(folder, "body"), Path(folder, "log")
        file.write_bytes(body)
        log.touch()
        command = [
            *("h2load", f"-c{connections}", f"-m{streams}", f"-D{seconds}"),
            *("-d", file, f"--log-file={log}", url),
        ]
        output = _output_of(command, headers, seconds)
        return parse_h2load(output, log.read_text(), connections * streams, size)


@dataclass(frozen=True)
class Http2:
    """The POST of `like`, by prior knowledge. h2load checks only an answer's status and size."""

    like: Http

    @property
    def apps(self) -> tuple[str, ...]:
        return self.like.apps

    def run(self, address: Address, seconds: int) -> Sample:
        like = self.like
        url, headers = address.urls[like.app] + like.path, (*like.headers, *address.headers)
        shape = (like.connections, 1)
        return _run_h2load(url, like.body or b"", headers, shape, len(like.answer), seconds)


@dataclass(frozen=True)
class Grpc:
    connections: int
    calls_each: int
    apps = ("plain",)

    def run(self, address: Address, seconds: int) -> Sample:
        method, message = "/gatewaytest.Echo/Unary", Note(text="hello").SerializeToString()
        frame = struct.pack(">BI", 0, len(message)) + message
        headers = ("content-type: application/grpc", "te: trailers", "application: plain")
        url, shape = f"http://{address.grpc}{method}", (self.connections, self.calls_each)
        sample = _run_h2load(url, frame, (*headers, *address.headers), shape, len(frame), seconds)
        with grpc.insecure_channel(address.grpc) as channel:
            call = channel.unary_unary(method)
            echo = call(message, metadata=[("application", "plain")], timeout=60)
        return replace(sample, failed=sample.failed + (echo != message))


@dataclass(frozen=True)
class CatBoost:
    """The example's client. `beside` runs meanwhile; of that, only failures count."""

    beside: Http | None = None

    @property
    def apps(self) -> tuple[str, ...]:
        return ("catboost", *(self.beside.apps if self.beside else ()))

    def run(self, address: Address, seconds: int) -> Sample:
        with ThreadPoolExecutor(1) as threads:
            # A second longer, to cover the client's warm-up.
            beside = self.beside and threads.submit(self.beside.run, address, seconds + 1)
            estimates, latencies = zip(*timed_calls(address.grpc, seconds), strict=True)
            failed = beside.result().failed if beside else 0
        # The formula that made the training data gives 34.2 minutes for the client's trip.
        failed += sum(abs(minutes - 34.2) > 2 for minutes in estimates)
        p50, p99 = percentile(latencies, 50), percentile(latencies, 99)
        return Sample(len(latencies), failed, len(latencies) / seconds, p50, p99)
