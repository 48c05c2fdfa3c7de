"""Reads the HTTP headers and gRPC metadata that the gateway itself acts on."""

import itertools
import math
import os
import re
from collections.abc import Iterator

from gateway.base.request import GRPC, ISSUER_HEADER, NAME_HEADER, Request
from gateway.base.stream import Headers
from gateway.proxy.client_address import FORWARDED_HEADERS, TrustedProxies
from gateway.routing.replica import tag_of

MCP_SESSION = b"mcp-session-id"
# A session's id as its client has it: the application's own id, and then its replica's tag.
_TAGGED = re.compile(rb"(.*)~r([0-9a-f]{16})")

# What the gateway does with a header.
_ID, _MODEL, _SESSION, _TIMEOUT, _OUTLIVE, _FORWARDED, _RESERVED, _APPLICATION, _MCP = range(9)
_STEERING = (_MODEL, _SESSION, _APPLICATION)  # these decide where a request goes

# A dot stands for a random hex digit. The space separates the ids of a batch.
_UUID = "........-....-4...-a...-............ "
_HEX_DIGITS = b"0123456789abcdef" * 16
_IDS_AT_ONCE = 128


def _spellings(name: str) -> list[bytes]:
    """Proxies swap dashes and underscores, and Serve accepts either."""
    first, *words = name.lower().replace("_", "-").split("-")
    return [
        (first + "".join(mark + word for mark, word in zip(marks, words, strict=True))).encode()
        for marks in itertools.product("-_", repeat=len(words))
    ]


def _request_ids() -> Iterator[str]:
    """Version 4 UUIDs, made by the batch, which is many times faster than the uuid module."""
    while True:
        text = bytearray(os.urandom(_IDS_AT_ONCE * len(_UUID)).translate(_HEX_DIGITS))
        for place, character in enumerate(_UUID):
            if character != ".":
                text[place :: len(_UUID)] = character.encode() * _IDS_AT_ONCE
        yield from text.decode().split()


class HeaderReader:
    def __init__(self, session_header: str, proxies: TrustedProxies) -> None:
        self._proxies = proxies
        self._ids = _request_ids()
        self._always_check_peer = proxies.is_configured
        both = dict.fromkeys(FORWARDED_HEADERS, _FORWARDED)
        for reserved in (NAME_HEADER, ISSUER_HEADER):
            both |= dict.fromkeys(_spellings(reserved.decode()), _RESERVED)
        self._http = {
            b"x-request-id": _ID,
            b"x-request-timeout-seconds": _TIMEOUT,
            b"x-request-disconnect-disabled": _OUTLIVE,
            MCP_SESSION: _MCP,
            **dict.fromkeys(_spellings("serve_multiplexed_model_id"), _MODEL),
            **dict.fromkeys(_spellings(session_header), _SESSION),
            **both,
        }
        self._grpc = {
            b"request_id": _ID,
            b"multiplexed_model_id": _MODEL,
            b"session_id": _SESSION,
            b"application": _APPLICATION,
            **dict.fromkeys(_spellings(session_header), _SESSION),
            **both,
        }

    def read(self, request: Request) -> None:
        """Fill in the request's fields. A timeout of infinity means that the client wants none."""
        is_grpc = request.protocol == GRPC
        roles = self._grpc if is_grpc else self._http
        is_forwarded, is_forged = self._always_check_peer, False
        for name, value in request.headers:
            if name not in roles:
                continue
            role, text = roles[name], value.decode("utf-8", "replace")
            if role == _ID:
                request.id = text
            elif role == _MODEL:
                request.model_id = text
            elif role == _SESSION:
                request.session_id = text
            elif role == _APPLICATION:
                request.grpc_app = text
            elif role == _TIMEOUT:
                request.timeout = _timeout(text)
            elif role == _OUTLIVE:
                request.outlives_client = text == "?1"
            elif role == _MCP:
                request.has_mcp_session = True
            elif role == _FORWARDED:
                is_forwarded = True
            else:
                is_forged = True
        if is_forged:
            request.headers[:] = [h for h in request.headers if roles.get(h[0]) != _RESERVED]
        if is_forwarded:
            self._proxies.apply(request)
        if not request.id:
            request.id = next(self._ids)
            if not is_grpc:
                request.headers.append((b"x-request-id", request.id.encode()))

    def read_steering(self, request: Request) -> None:
        """Read the model id and the session id again, after a guard has changed headers."""
        roles = self._grpc if request.protocol == GRPC else self._http
        found = {roles[name]: value for name, value in request.headers if name in roles}
        request.model_id = found.get(_MODEL, b"").decode(errors="replace")
        request.session_id = found.get(_SESSION, b"").decode(errors="replace")

    def drop_overridden(self, request: Request) -> None:
        """Keep only the last of repeated steering headers, so that guards check the one in use."""
        roles = self._grpc if request.protocol == GRPC else self._http
        found = [(roles[h[0]], h) for h in request.headers if roles.get(h[0]) in _STEERING]
        if len(last := dict(found)) < len(found):
            others = [h for h in request.headers if roles.get(h[0]) not in _STEERING]
            request.headers[:] = [*others, *last.values()]


def with_tag(headers: Headers, name: bytes, replica_id: str) -> Headers:
    """Adds the replica's tag to the session id that it has issued in the header `name`."""
    suffix = b"~r" + tag_of(replica_id)
    return [(key, value + suffix if key.lower() == name else value) for key, value in headers]


def split_tag(value: bytes) -> tuple[bytes, bytes] | None:
    """The application's own id and the replica's tag, if the value has a tag."""
    return (found[1], found[2]) if (found := _TAGGED.fullmatch(value)) else None


def authority(request: Request) -> str:
    """The host and port that the client asked for."""
    if request.protocol == GRPC:
        return request.authority
    return (request.header(b"host") or b"").decode("latin-1")


def host_name(request: Request) -> str:
    return authority(request).partition(":")[0].lower().removesuffix(".")


def _timeout(text: str) -> float | None:
    try:
        seconds = float(text)
    except ValueError:
        return None
    return seconds if seconds > 0 else math.inf
