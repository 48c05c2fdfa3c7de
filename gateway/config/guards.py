"""The sections that guard one application."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from gateway.config.section import Count, Name, Rate, Section, Url, matching
from gateway.config.units import Duration

# They frame or route the request, or are the gateway's own word.
RESERVED_HEADERS = frozenset(
    {"connection", "content-length", "expect", "host", "transfer-encoding", "upgrade"}
    | {"x-gateway-issuer", "x-gateway-key-name"}
)

_Wait = Annotated[Duration, Field(le=3600)]


def _copyable(name: str) -> str:
    if name.lower().replace("_", "-") in RESERVED_HEADERS:
        raise ValueError(f"{name} is the gateway's to set")
    return name


class ForwardAuth(Section):
    url: Url
    copy_headers: list[Annotated[Name, AfterValidator(_copyable)]] = []
    timeout: _Wait = 5


class PerAddress(Section):
    requests_per_second: Rate
    burst: Count | None = None


class PluginUse(Section):
    use: Annotated[
        str, matching(r"[A-Za-z_]\w*(\.\w+)*:[A-Za-z_]\w*", "a class, as in my_package.rules:Name")
    ]
    options: Annotated[dict[str, Any], Field(alias="with")] = {}
    timeout: _Wait = 5
