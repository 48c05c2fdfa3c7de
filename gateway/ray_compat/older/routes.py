"""Finds a request's route template where the controller publishes none to the gateway."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ray.serve._private.common import EndpointInfo
from ray.serve._private.thirdparty.get_asgi_route_name import get_asgi_route_name

from ..adapter import Head


def route_finder(replica: Any) -> Callable[[str, Head], str] | None:
    """None if the gateway's name for a route is already the replica's."""
    if any(field.name == "route_patterns" for field in dataclasses.fields(EndpointInfo)):
        return None
    app = replica._user_callable_asgi_app
    if not hasattr(app, "routes"):
        return None

    def find_route(kind: str, head: Head) -> str:
        if kind not in ("http", "websocket"):
            return head.route
        scope = {
            "type": kind,
            "method": head.method,
            "path": head.path,
            "root_path": head.root_path,
            "headers": head.headers,
        }
        return get_asgi_route_name(app, scope) or head.route

    return find_route
