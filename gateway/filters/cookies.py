"""Tokens in cookies. A browser adds these by itself, also to requests that another site makes."""

from collections.abc import Collection

from gateway.base.request import GRPC, HTTP, Header, Request
from gateway.config import schema
from gateway.proxy.headers import authority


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
