"""Credentials: why one is refused, what a valid one stands for, and how a JWT is passed on.

No message here repeats any part of a credential.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, final

from gateway.base.errors import Failure, Reason
from gateway.base.rates import Buckets, Concurrency, Limit
from gateway.base.request import GRPC, HTTP, ISSUER_HEADER, NAME_HEADER, Caller, Header, Request
from gateway.config import schema
from gateway.config.schema import Rights
from gateway.proxy.headers import authority
from gateway.routing.queue import PRIORITIES

# The error codes of RFC 6750. A request without a credential gets none.
INVALID_TOKEN = "invalid_token"
INSUFFICIENT_SCOPE = "insufficient_scope"


@final
@dataclass(frozen=True, slots=True)
class UnknownSigningKey:
    """A token names a signing key that its issuer may have published since the last fetch."""

    source: str  # where that issuer's keys come from


def invalid_token(why: str) -> Failure:
    return Failure(Reason.NO_KEY, f"The token is not valid: {why}.", bearer_error=INVALID_TOKEN)


def lacks_rights(message: str) -> Failure:
    return Failure(Reason.FORBIDDEN, message, bearer_error=INSUFFICIENT_SCOPE)


def throttled(wait: float) -> Failure:
    return Failure(Reason.RATE_LIMITED, "This address has sent too many wrong credentials.", wait)


NO_KEY = Failure(
    Reason.NO_KEY, "Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
)
NO_TOKEN = Failure(Reason.NO_KEY, "Send a valid token or API key, as `Authorization: Bearer ...`.")
WRONG_KEY = replace(NO_KEY, bearer_error=INVALID_TOKEN)
WRONG_TOKEN = replace(NO_TOKEN, bearer_error=INVALID_TOKEN)
KEY_EXPIRED = Failure(Reason.NO_KEY, "The key has expired.", bearer_error=INVALID_TOKEN)
TOKEN_EXPIRED = Failure(Reason.NO_KEY, "The token has expired.", bearer_error=INVALID_TOKEN)
TOKEN_IS_EARLY = invalid_token("its time has not come")
NOT_SIGNED = invalid_token("none of its issuer's keys signed it")
WITHDRAWN = Failure(Reason.NO_KEY, "The credential is no longer accepted.")
CROSS_SITE = Failure(Reason.FORBIDDEN, "A request from another site cannot use the token's cookie.")
KEYS_UNAVAILABLE = Failure(
    Reason.UNAVAILABLE, "The keys of the token's issuer are not known yet.", 1
)
# These do not count as guesses, because their clients need the 401 to renew the credential.
OUT_OF_TIME = (KEY_EXPIRED, TOKEN_EXPIRED, TOKEN_IS_EARLY)


@dataclass(frozen=True, slots=True)
class Identity:
    caller: Caller
    expires_at: float  # in seconds since the epoch
    headers: tuple[Header, ...]  # for the application


class Rate(NamedTuple):
    per_second: float
    burst: float


def rates(rights: Rights) -> dict[str, Rate]:
    """The limits that are set: on requests, and on a model's tokens."""
    found = {}
    if per_second := rights.requests_per_second:
        found["requests"] = Rate(per_second, rights.burst or per_second)
    if per_minute := rights.tokens_per_minute:
        found["tokens"] = Rate(per_minute / 60, per_minute)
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


def headers_with_jwts(request: Request) -> list[Header]:
    """The request's headers with its accepted JWTs, unless a guard has set others in place."""
    headers = request.headers
    for name, value in request.jwts:
        if name == b"cookie":
            headers = _with_cookie(headers, value)
        elif request.header(name) is None:
            headers = [*headers, (name, value)]
    return headers


def withhold_jwts(request: Request) -> None:
    for header in request.jwts:
        if header[0] == b"cookie":
            remove_cookie(request, _cookie_name(header[1]))
        elif header in request.headers:
            request.headers.remove(header)


# Cookies


def find_cookies(headers: list[Header], names: Collection[bytes]) -> dict[bytes, bytes]:
    """The first cookie of each of these names, as `name=value`."""
    found: dict[bytes, bytes] = {}
    for cookie in _cookies(headers):
        if (name := _cookie_name(cookie)) in names:
            found.setdefault(name, cookie)
    return found


def _cookie_name(cookie: bytes) -> bytes:
    return cookie.partition(b"=")[0]


def cookie_value(cookie: bytes) -> bytes:
    return cookie.partition(b"=")[2].strip(b'"')


def _with_cookie(headers: list[Header], cookie: bytes) -> list[Header]:
    """Joins all cookies into one header, because many frameworks read only one."""
    if find_cookies(headers, [_cookie_name(cookie)]):
        return headers
    others = [header for header in headers if header[0] != b"cookie"]
    return [*others, (b"cookie", b"; ".join([*_cookies(headers), cookie]))]


def remove_cookie(request: Request, name: bytes) -> None:
    kept = [cookie for cookie in _cookies(request.headers) if _cookie_name(cookie) != name]
    request.remove_header(b"cookie")
    if kept:
        request.headers.append((b"cookie", b"; ".join(kept)))


def may_use_cookies(request: Request, cors: schema.Cors | None) -> bool:
    """Whether the user, or a page that the application trusts, is behind this request.

    A browser also adds cookies to requests that another site makes, which must not act as the user.
    """
    site, origin = request.header(b"sec-fetch-site"), request.header(b"origin")
    if site in (b"same-origin", b"none"):
        return True
    if origin is not None:
        text = origin.decode("latin-1").lower()
        if cors and cors.credentials and text in map(str.lower, cors.origins):
            return True
        # Browsers send no Sec-Fetch-Site on a WebSocket, or over plain HTTP.
        scheme, _, host = text.partition("://")
        is_downgrade = scheme != "https" and request.scheme in ("https", "wss")
        return site is None and not is_downgrade and host == authority(request).lower()
    if site is None:
        return request.protocol == GRPC or not _is_embedded_elsewhere(request)
    # Like SameSite=Lax, this allows following a link, or coming back from a sign-in page.
    is_visit = request.header(b"sec-fetch-dest") == b"document"
    return is_visit and request.protocol == HTTP and request.method == "GET"


def _is_embedded_elsewhere(request: Request) -> bool:
    """Over plain HTTP, only the referrer shows that another site's page embeds this resource."""
    referrer = request.header(b"referer")
    if referrer is None or request.header(b"upgrade-insecure-requests"):  # sent on navigations
        return False
    host = referrer.decode("latin-1").partition("://")[2].partition("/")[0]
    return host.lower() != authority(request).lower()


def _cookies(headers: list[Header]) -> list[bytes]:
    lines = [value for name, value in headers if name == b"cookie"]
    return [cookie.strip() for line in lines for cookie in line.split(b";")]
