"""`gateway status`."""

import contextlib
import http.client
import json
from collections.abc import Mapping
from typing import Any

import click

from gateway.admin.status_text import render
from gateway.base import addresses
from gateway.base.errors import UserError

Plain = Mapping[str, Any]

_TIMEOUT_SECONDS = 10.0
_OWN_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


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
