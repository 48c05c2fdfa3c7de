"""Composed applications with no option set, against Serve's proxy and its HAProxy mode."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import click

from loadtest.harness import apps, chart, clients, report
from loadtest.harness.clients import Http, MeasurementError
from loadtest.harness.composed_apps import ITEMS
from loadtest.harness.contenders import LABELS, Arena
from loadtest.harness.ratios import Target, judge_all
from loadtest.harness.rows import Row
from loadtest.harness.turns import take_turns
from tests.apps.composed import tally
from tests.support.cluster import Cluster

_CONTENDERS = ("gateway", "stock", "haproxy")
_ALL = (*_CONTENDERS, "gateway-tuned")
_APPS = {
    "steps": "loadtest.harness.composed_apps:app",
    "images": "loadtest.harness.composed_apps:images",
    "recommender": "examples.recommender:app",
}
# Worked out from the example's seeds with NumPy alone.
_RECOMMENDED = b'{"items":[11982,24657,17277,44697,27050]}'


def _array(size: int, connections: int) -> Http:
    return Http("steps", f"/array/{size}", connections, b"%d" % size)


_steps = partial(Http, "steps", "/steps", answer=b"2")
_items = Http("steps", "/items", 8, "".join(ITEMS).encode())
_recommend = partial(Http, "recommender", "/recommend?user=7", answer=_RECOMMENDED)
_image = Http("images", "/classify", 8, b"class 999", bytes(1_999_999) + b"\1")
_embed = partial(
    Http,
    "embeddings",
    "/embed",
    answer=b'{"topic":"sports","vector":[',
    body=b'{"text":"Football and tennis draw the largest crowds of athletes and fans."}',
    headers=("content-type: application/json",),
    whole_answer=False,
)

ROWS = {
    "steps": Row("Two trivial steps, 32 connections", _steps(32), _ALL),
    "steps-latency": Row("Two trivial steps, 1 connection", _steps(1), _ALL, "p50_ms"),
    "stream": Row("200 items from a child, 8 connections", _items, _CONTENDERS),
    "array": Row("A 100 kB array and back, 8 connections", _array(100_000, 8), _CONTENDERS),
    "large-array": Row("A 20 MB array and back, 2 connections", _array(20_000_000, 2), _CONTENDERS),
    "images": Row("A 2 MB image and three steps, 8 connections", _image, _ALL),
    "embeddings": Row("Embeddings, 32 connections", _embed(32), _CONTENDERS),
    "embeddings-latency": Row(
        "Sentence embeddings, 1 connection", _embed(1), _CONTENDERS, "p50_ms"
    ),
    "recommender": Row("Recommender, 32 connections", _recommend(32), _CONTENDERS),
    "recommender-latency": Row("Recommender, 1 connection", _recommend(1), _CONTENDERS, "p50_ms"),
}
# How many times better than the stock proxy, and than HAProxy mode, the gateway must be.
_FLOORS: dict[str, tuple[float, float]] = {
    "steps": (32, 4),
    "steps-latency": (11, 2.5),
    "stream": (8, 3),
    "array": (8, 2),
    "large-array": (1, 1),
    "images": (1.8, 1.8),
}
_TUNED_FLOORS = {"steps": 4}


def _builder(app: str) -> Callable[[], Any]:
    if app in _APPS:
        return partial(apps.imported, _APPS[app])
    from loadtest.harness import embeddings  # Only these rows need its libraries and its model.

    return partial(embeddings.build, embeddings.download())


def _count_calls(cluster: Cluster, app_names: list[str]) -> Counter[str]:
    """The gateway's handle calls: "carried", or by the reason why not."""
    counts = Counter[str]()
    for app in app_names:
        for replica in cluster.replicas(app):
            counts += cluster.in_replica(replica, lambda _: tally())
    del counts["other_traffic"]  # Serve's own proxies share the replicas.
    if counts["unsupported"] or not counts["carried"]:
        raise MeasurementError("Handle calls did not take the link on this version of Ray.")
    return counts


@click.command(help=__doc__)
@click.option("--row", "rows", type=click.Choice(list(ROWS)), multiple=True, default=list(ROWS))
@click.option("--contender", "names", type=click.Choice(_ALL), multiple=True, default=_ALL)
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--seconds", type=click.IntRange(1), default=10, help="Of each measurement.")
def main(rows: list[str], names: list[str], rounds: int, seconds: int) -> None:
    clients.require("wrk")
    chosen = {name: ROWS[name] for name in rows}
    needed = {app for row in chosen.values() for app in row.load.apps}
    builders = {app: _builder(app) for app in sorted(needed)}
    method = f"Medians of {rounds} rounds of {seconds} s."
    with ExitStack() as stack:
        arena = Arena(stack, builders, stock_proxy="stock" in names)
        started = {name: arena.start(name) for name in names}
        samples, problems = take_turns(chosen, started, rounds, seconds)
        for name in sorted(started.keys() & {"gateway", "gateway-tuned"}):
            cluster = arena.cluster if name == "gateway" else arena.haproxy_cluster
            counts = _count_calls(cluster, list(builders)).most_common()
            listed = ", ".join(f"{count:,} {reason}" for reason, count in counts)
            method += f" Handle calls of {LABELS[name]}: {listed}."

    targets = [
        Target(LABELS[peer], row.metric, (name, "gateway"), (name, peer), floor)
        for name, row in chosen.items()
        for peer, floor in zip(_CONTENDERS[1:], _FLOORS.get(name, (None, None)), strict=True)
    ]
    targets += [
        Target(
            "HAProxy mode, on its own cluster",
            row.metric,
            (name, "gateway-tuned"),
            (name, "haproxy"),
            _TUNED_FLOORS.get(name),
        )
        for name, row in chosen.items()
    ]
    titles = {name: row.title for name, row in chosen.items()}
    report.publish("composed", samples, judge_all(targets, samples), titles, LABELS, method)
    if chart.draw(samples, chosen, picture := report.RESULTS / "composed.png"):
        click.echo(f"Wrote {picture}", err=True)
    report.require_right_answers(samples, problems)
