"""What the configuration and the table say about one application, worked out once."""

import math
import random
from collections.abc import Mapping
from typing import Any

from gateway.config.schema import Config
from gateway.filters.cors import Cors
from gateway.filters.keys import Key
from gateway.filters.split import Split
from gateway.proxy.table import App


def fallback_reason(
    name: str,
    app: Mapping[str, Any],
    options: Mapping[str, Any],
    config: Config,
    grpc: bool = False,
) -> str | None:
    """Why this application's requests go through Serve's proxy, if they do."""
    if config.app(name).via == "proxy":
        return "the configuration says via: proxy"
    if options.get("has_middleware") and not grpc:
        return "Serve's proxy has middleware, which the link would bypass"
    return app.get("fallback")


class Rules:
    def __init__(self, app: App, options: Mapping[str, Any], config: Config) -> None:
        own = config.app(app.name)
        self.app = app
        self.guarded = bool(config.keys) and own.auth != "none"
        self.http_timeout = own.timeout or options.get("http_timeout")
        self.grpc_timeout = own.timeout or options.get("grpc_timeout")
        self.longest_timeout = own.timeout or math.inf
        self.max_body = own.max_body
        self.cors = Cors(own.cors) if own.cors else None
        self.split = Split(app.name, own.split, random.random) if own.split else None
        self.mirrors = [
            (name, share / 100) for name, share in own.mirror.items() if name != app.name
        ]
        self.http_fallback = fallback_reason(app.name, app.record, options, config)
        self.grpc_fallback = fallback_reason(app.name, app.record, options, config, grpc=True)

    def admits(self, key: Key | None) -> bool:
        return not self.guarded or (key is not None and key.may_use(self.app.name))
