"""What a right key or token stands for, and who gets to see a token."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import final

from gateway.base.errors import Failure, Reason
from gateway.base.rates import Buckets, Concurrency, Limit
from gateway.base.request import GRPC, HTTP, ISSUER_HEADER, NAME_HEADER, Caller, Header, Request
from gateway.config import schema
from gateway.config.schema import Rights
from gateway.proxy.headers import authority
from gateway.routing.queue import PRIORITIES

# Tokens in cookies. A browser adds these by itself, also to requests that another site makes.


def read(headers: list[Header], names: Collection[bytes]) -> dict[bytes, bytes]:
    """The first cookie of each of these names, as `name=value`."""
    found: dict[bytes, bytes] = {}
    for cookie in _cookies(headers):
        if (name := name_of(cookie)) in names:
            found.setdefault(name, cookie)
    return found


def name_of(cookie: bytes) -> bytes:
    return cookie.partition(b"=")[0]


def value_of(cookie: bytes) -> bytes:
    return cookie.partition(b"=")[2].strip(b'"')


def added(headers: list[Header], cookie: bytes) -> list[Header]:
    """In one line, because many frameworks read only one."""
    if read(headers, [name_of(cookie)]):
        return headers
    others = [header for header in headers if header[0] != b"cookie"]
    return [*others, (b"cookie", b"; ".join([*_cookies(headers), cookie]))]


def remove(request: Request, name: bytes) -> None:
    kept = [cookie for cookie in _cookies(request.headers) if name_of(cookie) != name]
    request.remove_header(b"cookie")
    if kept:
        request.headers.append((b"cookie", b"; ".join(kept)))


def is_users_own(request: Request, cors: schema.Cors | None) -> bool:
    """Whether the user, or a page that the application trusts, is behind this request."""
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
    # A link, or the way back from signing in, as SameSite=Lax allows.
    is_visit = request.header(b"sec-fetch-dest") == b"document"
    return is_visit and request.protocol == HTTP and request.method == "GET"


def _is_embedded_elsewhere(request: Request) -> bool:
    """All that plain HTTP shows of an image or a script on another site's page."""
    referrer = request.header(b"referer")
    if referrer is None or request.header(b"upgrade-insecure-requests"):  # sent on navigations
        return False
    host = referrer.decode("latin-1").partition("://")[2].partition("/")[0]
    return host.lower() != authority(request).lower()


def _cookies(headers: list[Header]) -> list[bytes]:
    lines = [value for name, value in headers if name == b"cookie"]
    return [cookie.strip() for line in lines for cookie in line.split(b";")]


# Why a request has no caller. No message repeats any part of a credential.

# The error codes of RFC 6750. A request without a credential gets none.
INVALID_TOKEN = "invalid_token"
INSUFFICIENT_SCOPE = "insufficient_scope"


@final
@dataclass(frozen=True, slots=True)
class UnknownKey:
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
# These credentials are real, so they are no guesses. Their clients need the 401 to renew them.
OUT_OF_TIME = (KEY_EXPIRED, TOKEN_EXPIRED, TOKEN_IS_EARLY)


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
            headers = added(headers, value)
        elif request.header(name) is None:
            headers = [*headers, (name, value)]
    return headers


def withhold_tokens(request: Request) -> None:
    for header in request.tokens:
        if header[0] == b"cookie":
            remove(request, name_of(header[1]))
        elif header in request.headers:
            request.headers.remove(header)
