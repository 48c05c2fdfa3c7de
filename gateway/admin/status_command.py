"""`gateway status`."""

import contextlib
import http.client
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click

from gateway.base import addresses
from gateway.base.errors import UserError
from gateway.base.logs import without_controls

Plain = Mapping[str, Any]

_TIMEOUT_SECONDS = 10.0
_OWN_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def show(host: str, port: int, as_json: bool) -> None:
    status = _fetch(_OWN_ADDRESS.get(host, host), port)
    click.echo(json.dumps(status, indent=2) if as_json else render(status))


def render(status: Plain) -> str:
    apps = status["applications"]
    sections = [
        _heading(status),
        _table(_APPLICATION_TITLES, [_application(app) for app in apps], texts=3)
        or ["No applications yet."],
        _table(_REPLICA_TITLES, [row for app in apps for row in _replicas(app)], texts=5),
        [f"Warning: {warning}" for warning in status["warnings"]],
        [f"Slow: {found['message']}" for found in status["diagnoses"]],
    ]
    return "\n\n".join("\n".join(map(without_controls, lines)) for lines in sections if lines)


def _fetch(host: str, port: int) -> Plain:
    where = addresses.join(host, port)
    remedy = "check --admin-host and --admin-port"
    try:
        connection = http.client.HTTPConnection(host, port, timeout=_TIMEOUT_SECONDS)
        with contextlib.closing(connection):
            connection.request("GET", "/status")
            status = json.load(connection.getresponse())
    except OSError as error:
        problem = error.strerror or error
        raise UserError(f"No gateway answers at {where} ({problem}); {remedy}.") from None
    except (ValueError, http.client.HTTPException):
        status = None
    if not isinstance(status, dict) or not {"applications", "workers"} <= status.keys():
        raise UserError(f"{where} is not a gateway's admin port; {remedy}.")
    return status


def _heading(status: Plain) -> list[str]:
    state = "draining" if status["draining"] else "ready" if status["ready"] else "not ready"
    age, workers = status["table_age_seconds"], status["workers"]
    table = "no table yet" if age is None else f"table {age:.1f} s old"
    busy = " ".join(_percent(worker["busy"]) for worker in workers) or "-"
    connections = sum(worker["connections"] for worker in workers)
    return [
        f"Gateway  {state}, {status['id']}, version {status['version']}",
        f"Bridge   {status['bridge'] or 'not connected'}, {table}",
        f"Workers  {len(workers)}, busy {busy}, connections {connections}, "
        f"restarts {status['worker_restarts']}",
    ]


_APPLICATION_TITLES = (
    *("APPLICATION", "ROUTE", "VIA", "QUEUED", "REQ/S", "ERR/S", "ERRORS"),
    *("P50 MS", "P99 MS", "QUEUE MS", "REPLICA MS", "GATEWAY MS"),
)


def _application(app: Plain) -> list[str]:
    recent = app["recent"]
    figures = [
        sum(deployment["queued"] for deployment in app["deployments"]),
        *(recent["requests_per_second"], recent["errors_per_second"], app["errors"]),
        *(recent[f"{name}_ms"] for name in ("p50", "p99", "queue", "replica", "overhead")),
    ]
    return [app["name"], app["route"], app["via"], *map(_number, figures)]


_REPLICA_TITLES = (
    *("APPLICATION", "DEPLOYMENT", "REPLICA", "NODE", "LINK"),
    *("REQUESTS", "CPU", "LOOP BLOCKED"),
)


def _replicas(app: Plain) -> Iterator[list[str]]:
    for deployment in app["deployments"] if app["via"] == "link" else ():
        names = [app["name"], deployment["name"]]
        if not deployment["replicas"]:
            yield [*names, "none", *"-----"]
        for replica in deployment["replicas"]:
            vitals = replica["vitals"] or {}
            yield [
                *(*names, replica["id"], replica["host"], replica["link"]),
                f"{replica['ongoing']}/{replica['capacity']}",
                *(_percent(vitals.get("cpu")), _percent(vitals.get("blocked"))),
            ]


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]], texts: int) -> list[str]:
    """The first `texts` columns are aligned left, and the figures right."""
    lines = [titles, *rows] if rows else []
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [
        "  ".join(
            cell.ljust(widths[index]) if index < texts else cell.rjust(widths[index])
            for index, cell in enumerate(line)
        )
        for line in lines
    ]


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{round(value, 2):.3g}"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"
