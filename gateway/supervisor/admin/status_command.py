"""`gateway status`: fetches /status from a running gateway, and prints it as tables."""

import contextlib
import http.client
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click

from gateway.base import addresses
from gateway.base.errors import UserError
from gateway.base.logs import without_controls
from gateway.config.changes import listed
from gateway.supervisor.admin.traffic import ERROR_KINDS, MODEL_RATES

Plain = Mapping[str, Any]

_TIMEOUT_SECONDS = 10.0
_OWN_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_MESSAGE_LINES = 12
_APPLICATIONS = (
    *("APPLICATION", "ROUTE", "VIA", "STATE", "QUEUED", "REQ/S", "4XX/S", "5XX/S", "LEFT/S"),
    *("ERRORS", "P50 MS", "P99 MS", "QUEUE MS", "REPLICA MS", "GATEWAY MS"),
)
_DEPLOYMENTS = (
    *("APPLICATION", "DEPLOYMENT", "STATE", "REPLICAS", "LOAD", "QUEUED"),
    *("REQ/S", "ERRORS/S", "MEAN MS", "OWN MS", "TIME"),
)
_CALLS = (
    *("APPLICATION", "CALLER", "CALLEE", "VIA SERVE"),
    *("VIA LINK", "CALLS/S", "MEAN MS", "HANDLE MS"),
)
_REPLICAS = (
    *("APPLICATION", "DEPLOYMENT", "REPLICA", "NODE", "LINK"),
    *("ONGOING", "CPU", "LOOP BLOCKED"),
)
_CLUSTERS = ("CLUSTER", "BRIDGE", "RAY", "APPLICATION", "STATE", "WEIGHT", "REPLICAS", "REQUESTS")
_LAST_ERRORS = ("APPLICATION", "FAILED AT", "STATUS", "CAUSE", "REQUEST", "REPLICA")
_LABELS = {"failing": "Failing"}
_RATES = ("REQ/S", "TOKENS IN/S", "TOKENS OUT/S")
_MODELS = ("APPLICATION", "MODEL", *_RATES, "FIRST TOKEN P50 MS", "P99 MS")


def show(host: str, port: int, as_json: bool) -> None:
    status = _fetch(_OWN_ADDRESS.get(host, host), port)
    click.echo(json.dumps(status, indent=2) if as_json else render(status))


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


def render(status: Plain) -> str:
    apps = status["applications"]
    callers = [[c["name"] or "(no key)", *_rates(c)] for c in status.get("top_callers", ())]
    loosened = status["config"]["loosened"]
    clusters = [row for cluster in status.get("clusters", ()) for row in _cluster(cluster)]
    sections = [
        _heading(status),
        _table(_CLUSTERS, clusters, texts=5),
        _table(_APPLICATIONS, [_application(app) for app in apps], texts=4)
        or ["No applications yet."],
        [line for app in apps for line in _splits(app)],
        _table(_DEPLOYMENTS, [row for app in apps for row in _deployments(app)], texts=3),
        _table(_CALLS, [row for app in apps for row in _calls(app)], texts=4),
        _table(_REPLICAS, [row for app in apps for row in _replicas(app)], texts=5),
        [line for app in apps for line in _decorators(app)],
        _table(_LAST_ERRORS, [row for app in apps for row in _last_errors(app)], texts=6),
        _table(_MODELS, [_model(model) for model in status.get("models", ())], texts=2),
        _table(("TOP CALLER", *_RATES), callers, texts=1),
        [line for app in apps for line in _messages(app)],
        [f"Warning: {warning}" for warning in status["warnings"]],
        [f"The last reload loosened {listed(loosened)}."] if loosened else [],
        [f"{_LABELS.get(d['kind'], 'Slow')}: {d['message']}" for d in status["diagnoses"]],
    ]
    return "\n\n".join("\n".join(map(without_controls, lines)) for lines in sections if lines)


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


def _cluster(cluster: Plain) -> Iterator[list[str]]:
    bridge = cluster["bridge"] or ("not connected" if cluster["reachable"] else "unreachable")
    for app in cluster["applications"] or [{"name": "-", "state": None}]:
        yield [
            *(cluster["name"], bridge, cluster["ray"] or "-", app["name"], _state(app)),
            *map(_number, (cluster["weight"], app.get("replicas"), app.get("requests"))),
        ]


def _application(app: Plain) -> list[str]:
    recent = app["recent"]
    figures = [
        sum(deployment["queued"] for deployment in app["deployments"]),
        *(recent[f"{n}_per_second"] for n in ("requests", *ERROR_KINDS)),
        app["client_errors"] + app["server_errors"],
        *(recent[f"{name}_ms"] for name in ("p50", "p99", "queue", "replica", "overhead")),
    ]
    return [app["name"], app["route"] or "-", app["via"], _state(app), *map(_number, figures)]


def _splits(app: Plain) -> Iterator[str]:
    for kind in ("split", "mirror"):
        if shares := app[kind]:
            targets = ", ".join(f"{share:g}% to {name}" for name, share in shares.items())
            yield f"{kind.title()}: {app['name']} sends {targets}"


def _deployments(app: Plain) -> Iterator[list[str]]:
    for each in app["deployments"]:
        yield [
            *(app["name"], each["name"], _state(each)),
            _of(each["running_replicas"], each["target_replicas"]),
            _of(each["load"], each["capacity"]),
            _number(each["queued"] + each["handle_queued"]),
            *(_number(each[f"{name}_per_second"]) for name in ("requests", "errors")),
            *(_number(each[name]) for name in ("mean_ms", "own_ms")),
            _percent(each["time_share"]),
        ]
    if share := app["handle_time_share"]:
        yield [app["name"], "(handle calls)", *[""] * 8, _percent(share)]


def _calls(app: Plain) -> Iterator[list[str]]:
    for deployment in app["deployments"]:
        for calls in deployment["calls"]:
            elsewhere = "" if calls["application"] == app["name"] else f" in {calls['application']}"
            reasons = ", ".join(f"{reason} {n}" for reason, n in calls["not_carried"].items())
            yield [
                *(app["name"], deployment["name"], calls["deployment"] + elsewhere, reasons or "-"),
                *(_number(calls[n]) for n in ("carried", "per_second", "mean_ms", "overhead_ms")),
            ]


def _replicas(app: Plain) -> Iterator[list[str]]:
    for deployment in app["deployments"]:
        linked = deployment["replicas"] if app["via"] == "link" else ()
        for replica in linked or deployment["sampled_replicas"]:
            vitals = replica["vitals"] or {}
            link = replica.get("link", "-")
            node = " in ".join(filter(None, (replica["host"], replica.get("cluster"))))
            if why := replica.get("ejected"):
                link = f"ejected ({why})"
            yield [
                *(app["name"], deployment["name"], replica["id"], node, link),
                _of(replica.get("ongoing", vitals.get("load")), replica["capacity"]),
                *(_percent(vitals.get("cpu")), _percent(vitals.get("blocked"))),
            ]


def _decorators(app: Plain) -> Iterator[str]:
    for deployment in app["deployments"]:
        name = f"{deployment['name']} in {app['name']}"
        for batch in deployment["batches"]:
            yield (
                f"Batches: {batch['method'] or 'a method'} of {name} gets {batch['mean_size']:g} "
                f"on average and {batch['largest_size']:g} at most, of {batch['max_batch_size']:g}"
            )
        if each := deployment["multiplexed"]:
            yield (
                f"Multiplexed: {name} holds {each['models']:.0f} of {each['capacity']:.0f} models, "
                f"after {each['loads']:.0f} loads and {each['evictions']:.0f} evictions"
            )


def _last_errors(app: Plain) -> Iterator[list[str]]:
    for error in app["last_errors"]:
        cause, replica = error["exception"] or error["reason"] or "-", error["replica"] or "-"
        yield [app["name"], error["time"], error["status"], cause, error["request_id"], replica]


def _model(model: Plain) -> list[str]:
    waits = (_number(model[f"first_token_{p}_ms"]) for p in ("p50", "p99"))
    return [model["application"], model["name"], *_rates(model), *waits]


def _rates(entry: Plain) -> list[str]:
    return [_number(entry[f"{name}_per_second"]) for name in MODEL_RATES]


def _messages(app: Plain) -> Iterator[str]:
    """Serve's messages. An application's is left out if a deployment has one, which it repeats."""
    named = [(f"{each['name']} in {app['name']}", each) for each in app["deployments"]]
    speaking = [(name, each) for name, each in named if each["message"]]
    for name, each in speaking or ([(app["name"], app)] if app["message"] else []):
        lines = each["message"].splitlines()
        if len(lines) > _MESSAGE_LINES:
            lines[1 : 2 - _MESSAGE_LINES] = ["..."]
        yield f"{name} ({_state(each)}):"
        yield from (f"    {line}" for line in lines)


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


def _state(entry: Plain) -> str:
    return "failing" if entry.get("failing") else str(entry["state"] or "-").replace("_", " ")


def _of(part: float | None, whole: float | None) -> str:
    return f"{_number(part)}/{_number(whole)}" if whole is not None else _number(part)


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{round(value, 2):.3g}"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"
