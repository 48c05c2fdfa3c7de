"""Applications that are also served at `/`, under a host's name."""

from urllib.parse import quote

from gateway.base.request import GRPC, Request


def authority(request: Request) -> str:
    """The host and port that the client asked for."""
    if request.protocol == GRPC:
        return request.authority
    return (request.header(b"host") or b"").decode("latin-1")


def name(request: Request) -> str:
    return authority(request).partition(":")[0].lower().removesuffix(".")


def add_prefix(request: Request, prefix: str, via_proxy: bool) -> None:
    """Filters then see one form of path, however the request found its application."""
    # Behind Serve's proxy an application knows only its prefix, and puts that in its URLs.
    if via_proxy and (request.path + "/").startswith(prefix + "/"):
        return
    request.by_host = True
    request.path = prefix + request.path
    request.raw_path = quote(prefix).encode() + request.raw_path
