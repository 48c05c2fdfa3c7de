"""Tokens in cookies. A browser adds these by itself, also to requests that another site makes."""

from collections.abc import Collection

from gateway.base.request import GRPC, HTTP, Request
from gateway.config import schema
from gateway.proxy import hosts


def read(request: Request, names: Collection[bytes]) -> dict[bytes, bytes]:
    """The first value of each of these cookies."""
    found: dict[bytes, bytes] = {}
    for cookie in _cookies(request):
        name, _, value = cookie.partition(b"=")
        if name in names:
            found.setdefault(name, value.strip(b'"'))
    return found


def remove(request: Request, name: bytes) -> None:
    kept = [cookie for cookie in _cookies(request) if cookie.partition(b"=")[0] != name]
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
        return site is None and not is_downgrade and host == hosts.authority(request).lower()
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
    return host.lower() != hosts.authority(request).lower()


def _cookies(request: Request) -> list[bytes]:
    lines = [value for name, value in request.headers if name == b"cookie"]
    return [cookie.strip() for line in lines for cookie in line.split(b";")]
