"""What a right key or token stands for, and who gets to see a token."""

from collections.abc import Mapping
from dataclasses import dataclass

from gateway.base.caller import ISSUER_HEADER, NAME_HEADER, Caller
from gateway.base.concurrency import Concurrency
from gateway.base.rates import Buckets, Limit
from gateway.base.request import Header, Request
from gateway.config.callers import Rights
from gateway.filters import cookies
from gateway.routing.queue import PRIORITIES


@dataclass(frozen=True, slots=True)
class Identity:
    caller: Caller
    expires_at: float  # in seconds since the epoch
    headers: tuple[Header, ...]  # for the application


def rates(rights: Rights) -> dict[str, tuple[float, float]]:
    """Each limit's rate a second, and its burst."""
    found = {}
    if per_second := rights.requests_per_second:
        found["requests"] = (per_second, rights.burst or per_second)
    if per_minute := rights.tokens_per_minute:
        found["tokens"] = (per_minute / 60, per_minute)
    return found


def identity(
    name: str,
    rights: Rights,
    limits: Mapping[str, Limit],
    buckets: Buckets,
    expires_at: float,
    *,
    issuer: str = "",
    unique_name: str = "",
    key_digest: bytes = b"",
) -> Identity:
    most, unique_name = rights.max_concurrent, unique_name or name
    caller = Caller(
        name,
        unique_name,
        PRIORITIES[rights.priority],
        frozenset(rights.apps),
        limits.get("requests"),
        limits.get("tokens"),
        Concurrency(buckets, most, f"{issuer} {name}") if most else None,
        None if "*" in rights.models else frozenset(rights.models),
        issuer,
        is_label=not issuer or buckets.claim_label(unique_name),
        key_digest=key_digest,
    )
    headers = {NAME_HEADER: name, ISSUER_HEADER: issuer}
    return Identity(caller, expires_at, tuple((n, v.encode()) for n, v in headers.items() if v))


def headers_with_tokens(request: Request) -> list[Header]:
    """The request's headers with its accepted tokens, unless a guard has set others in place."""
    headers = request.headers
    for name, value in request.tokens:
        if name == b"cookie":
            headers = cookies.added(headers, value)
        elif request.header(name) is None:
            headers = [*headers, (name, value)]
    return headers


def withhold_tokens(request: Request) -> None:
    for header in request.tokens:
        if header[0] == b"cookie":
            cookies.remove(request, cookies.name_of(header[1]))
        elif header in request.headers:
            request.headers.remove(header)
