"""Runs the same applications through the gateway, Serve's proxies and bare uvicorn, in turns."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import click

from loadtest.harness import apps, chart, clients, report, usage
from loadtest.harness.clients import Http
from loadtest.harness.contenders import LABELS, Arena
from loadtest.harness.ratios import judge_all
from loadtest.harness.rows import ROWS, SERVE, Row, targets
from loadtest.harness.turns import take_turns


def _some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise ValueError(f"{unknown[0]!r} is not one of {', '.join(known)}.")
        return text.split(",")

    return parse


def _own_rows(options: Mapping[str, Any]) -> dict[str, Row]:
    load = partial(
        Http,
        app="own",
        path="/" + options["path"].removeprefix("/"),
        answer=options["expect"].encode(),
        body=options["body"].read_bytes() if options["body"] else None,
        headers=options["header"],
        whole_answer=False,
    )
    app, many = options["app"], options["connections"]
    return {
        "own": Row(f"{app}, {many} connections", load(connections=many), SERVE),
        "own-latency": Row(f"{app}, 1 connection", load(connections=1), SERVE, "p50_ms"),
    }


@click.command(help=__doc__)
@click.option("--rows", type=_some_of(ROWS), default=",".join(ROWS), metavar="NAMES")
@click.option("--contenders", type=_some_of(LABELS), default=",".join(LABELS), metavar="NAMES")
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--seconds", type=click.IntRange(1), default=10, help="Of each measurement.")
@click.option("--app", metavar="MODULE:APP", help="Measure your own application instead.")
@click.option(
    "--app-dir",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    default=".",
    help="Where to import it from.",
)
@click.option("--path", default="/", help="What to request from it.")
@click.option(
    "--body", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="POST this file."
)
@click.option("--header", multiple=True, metavar="'NAME: VALUE'", help="Send this too.")
@click.option("--expect", default="", help="Text that each of its answers must contain.")
@click.option("--connections", type=click.IntRange(1), default=64, help="Of its throughput row.")
def main(rows: list[str], contenders: list[str], rounds: int, seconds: int, **own: Any) -> None:
    clients.require("wrk", "h2load")
    usage.allow_many_connections()
    builders: dict[str, Callable[[], Any]]
    if own["app"]:
        chosen, builders = _own_rows(own), {"own": partial(apps.imported, own["app"])}
        apps.check_import(own["app"], own["app_dir"])
    else:
        chosen = {name: ROWS[name] for name in rows}
        builders = {app: apps.BUILDERS[app] for row in chosen.values() for app in row.load.apps}
    names = [name for name in contenders if any(name in r.contenders for r in chosen.values())]
    if not names:
        raise click.UsageError("None of these contenders runs any of these rows.")

    with ExitStack() as stack:
        arena = Arena(stack, builders, [own["app_dir"]], stock_proxy="stock" in names)
        started = {name: arena.start(name) for name in names}
        samples, problems = take_turns(chosen, started, rounds, seconds)

    method = f"Medians of {rounds} rounds of {seconds} s."
    if "gateway" in started:
        method += f" The default engine is {started['gateway'].engine}."
    outcomes = judge_all(list(targets(chosen)), samples)
    titles = {name: row.title for name, row in chosen.items()}
    report.publish("compare", samples, outcomes, titles, LABELS, method)
    if chart.draw(samples, chosen, picture := report.RESULTS / "compare.png"):
        click.echo(f"Wrote {picture}", err=True)
    report.require_right_answers(samples, problems)
