"""How throughput grows with replicas, for a handler that blocks and for one that computes."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import click

from loadtest.harness import apps, clients, report
from loadtest.harness.clients import Http
from loadtest.harness.contenders import Arena
from loadtest.harness.ratios import Target, judge_all
from loadtest.harness.rows import Row
from loadtest.harness.turns import take_turns

_COUNTS = (1, 2, 4, 8)
# Serve's default. There are more clients than slots, so the workers compete for them.
_SLOTS, _CLIENTS_EACH = 5, 8
_GATEWAYS = ("one", "four")
_LABELS = {"one": "Gateway, 1 worker", "four": "Gateway, 4 workers", "uvicorn": "Bare uvicorn"}

_BLOCKING = {
    f"block-{count}": Row(
        f"Blocks for 20 ms, {count} replica{'s' * (count > 1)}",
        Http(f"block-{count}", "/block", _CLIENTS_EACH * count, b"ok"),
        _GATEWAYS,
    )
    for count in _COUNTS
}
_COMPUTING = {
    "compute": Row(
        "Computes for 20 ms, 2 replicas",
        Http("fastapi", "/compute", 2 * _CLIENTS_EACH, b"ok"),
        ("one", "uvicorn"),
    )
}
_TARGETS = [
    Target(
        f"1 replica ({_LABELS[key]})",
        "rate",
        (f"block-{count}", key),
        ("block-1", key),
        0.9 * count,
    )
    for count in _COUNTS[1:]
    for key in _GATEWAYS
]
_TARGETS.append(
    Target("One FastAPI process", "rate", ("compute", "one"), ("compute", "uvicorn"), 1.6)
)


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--seconds", type=click.IntRange(1), default=3, help="Of each measurement.")
def main(rounds: int, seconds: int) -> None:
    clients.require("wrk")
    # The replicas outnumber the CPUs that the cluster claims to have.
    options = {"max_ongoing_requests": _SLOTS, "ray_actor_options": {"num_cpus": 0}}
    builders: dict[str, Callable[[], Any]] = {
        f"block-{count}": partial(apps.plain, num_replicas=count, **options) for count in _COUNTS
    }
    click.echo(f"Starting {sum(_COUNTS)} replicas", err=True)
    with ExitStack() as stack:
        arena = Arena(stack, builders, stock_proxy=False)
        contenders = {"one": arena.gateway(), "four": arena.gateway("--workers", 4)}
        samples, problems = take_turns(_BLOCKING, contenders, rounds, seconds)
    # On a cluster of their own: these fill both cores, so the idle replicas above would count.
    click.echo("Starting 2 replicas", err=True)
    with ExitStack() as stack:
        builders = {"fastapi": partial(apps.fastapi, num_replicas=2, **options)}
        arena = Arena(stack, builders, stock_proxy=False)
        contenders = {"one": arena.gateway(), "uvicorn": arena.uvicorn(["fastapi"])}
        more_samples, more_problems = take_turns(_COMPUTING, contenders, rounds, seconds)
    samples, problems = samples | more_samples, problems + more_problems
    titles = {name: row.title for name, row in (_BLOCKING | _COMPUTING).items()}
    method = f"Medians of {rounds} rounds of {seconds} s."
    report.publish("scaling", samples, judge_all(_TARGETS, samples), titles, _LABELS, method)
    report.require_right_answers(samples, problems)
