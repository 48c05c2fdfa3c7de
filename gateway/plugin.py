"""The public interface for plug-ins. docs/plugins.md is its manual.

These are plain objects with no gateway behind them, so a unit test makes a `Request` and calls the
plug-in's methods itself.
"""

import importlib
import inspect
import re
import sys
from collections import Counter
from collections.abc import Awaitable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

__all__ = ["Headers", "Plugin", "Request", "Response"]

_HeadersLike = Mapping[str, str] | Iterable[tuple[str, str]]

_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_VALUE = re.compile(r"[\t -~\x80-\xff]*")
# Serve reads these with `_` for any `-`, so a plug-in must find them in every spelling.
_STEERING = ("serve-multiplexed-model-id", "x-session-id")


class Headers(MutableMapping[str, str]):
    """Headers, or gRPC metadata. Names ignore case, and values are Latin-1, as in ASGI servers."""

    def __init__(self, headers: _HeadersLike = ()) -> None:
        if isinstance(headers, Headers):
            headers = headers._pairs
        pairs = headers.items() if isinstance(headers, Mapping) else headers
        self._pairs: list[tuple[str, str]] = [_checked(name, value) for name, value in pairs]

    def __getitem__(self, name: str) -> str:
        """All of the name's values, joined by commas, so that a second one cannot go unseen."""
        if values := self.get_all(name):
            return ", ".join(values)
        raise KeyError(name)

    def __setitem__(self, name: str, value: str) -> None:
        pair = _checked(name, value)
        self._remove(name)
        self._pairs.append(pair)

    def __delitem__(self, name: str) -> None:
        if not self._remove(name):
            raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(dict(self._pairs))

    def __len__(self) -> int:
        return len(dict(self._pairs))

    def __repr__(self) -> str:
        # Without the values, which may be credentials.
        return f"<Headers {', '.join(self)}>"

    def get_all(self, name: str) -> list[str]:
        name = name.lower()
        if (dashed := name.replace("_", "-")) in _STEERING:
            return [value for key, value in self._pairs if key.replace("_", "-") == dashed]
        return [value for key, value in self._pairs if key == name]

    def add(self, name: str, value: str) -> None:
        """Keeps the name's other values."""
        self._pairs.append(_checked(name, value))

    def _remove(self, name: str) -> bool:
        """Also removes spellings with `_` for `-`, because many frameworks read the two alike."""
        name, before = name.lower().replace("_", "-"), len(self._pairs)
        self._pairs = [pair for pair in self._pairs if pair[0].replace("_", "-") != name]
        return len(self._pairs) < before


def _checked(name: str, value: str) -> tuple[str, str]:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not a header's name")
    if not _VALUE.fullmatch(value):
        raise ValueError(f"the value of {name} has a control character, or is not Latin-1")
    return name.lower(), value


class Request:
    """A request's head. Changes to `headers` reach the application; the rest only describes it."""

    def __init__(
        self,
        method: str = "GET",
        path: str = "/",
        *,
        query: str = "",
        headers: _HeadersLike = (),
        protocol: str = "http",
        app: str = "",
        client: str | None = None,
        caller: str | None = None,
        issuer: str | None = None,
    ) -> None:
        self.method = method
        self.path = path  # decoded, after the application's prefix; for gRPC, /Service/Method
        self.query = query  # as sent
        self.headers = Headers(headers)
        self.protocol = protocol  # http, websocket or grpc
        self.app = app
        self.client = client  # the address, after `trusted_proxies`
        # The name of its key, or the one in its token: ISSUER#NAME if there are several issuers.
        self.caller = caller
        self.issuer = issuer  # of its token
        self.state: dict[str, Any] = {}  # the plug-in's own, from one phase to the next
        self.log: dict[str, str | int | float] = {}  # fields for the access log
        self.counts = Counter[str]()  # added to gateway_plugin_events_total


class Response:
    """A plug-in's own answer, or the head of the application's."""

    def __init__(self, status: int = 200, body: str | bytes = b"", *, headers: _HeadersLike = ()):
        if not 100 <= status <= 599:
            raise ValueError(f"{status} is not a status from 100 to 599")
        self._status = int(status)
        self.body = body.encode() if isinstance(body, str) else body
        self.headers = Headers(headers)

    @property
    def status(self) -> int:
        return self._status


class Plugin:
    """Made once in each worker, with the file's `with` as keyword arguments."""

    def on_request(self, request: Request) -> Response | Awaitable[Response | None] | None:
        """Return None to admit the request, or a `Response` to answer it. May be `async`."""
        return None

    def on_response(self, request: Request, response: Response) -> None:
        """May change the response's headers. Its body is not here."""

    def on_end(self, request: Request, outcome: str) -> None:
        """Called once. `outcome` is the status that the access log shows."""


# The rest is for the gateway, and is not part of the public interface.

_PHASES = ("on_request", "on_response", "on_end")
_LIKE_A_PHASE = re.compile(r"on_|on[A-Z]|(?i:_?on_?(request|response|end))")


def create_plugin(use: str, options: Mapping[str, Any], folder: str) -> Plugin:
    """Make the class that `use` names. Its module is an installed one, or lies in `folder`."""
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    module, _, name = use.partition(":")
    kind = getattr(importlib.import_module(module), name)
    if not (isinstance(kind, type) and issubclass(kind, Plugin)):
        raise TypeError(f"{name} is not a subclass of gateway.plugin.Plugin")
    # A misspelt or unawaited phase would otherwise admit everyone, in silence.
    if all(getattr(kind, phase) is getattr(Plugin, phase) for phase in _PHASES):
        raise TypeError(f"{name} defines none of {', '.join(_PHASES)}")
    for method in dir(kind):
        if _LIKE_A_PHASE.match(method) and method not in _PHASES:
            raise TypeError(f"{method} is not one of {', '.join(_PHASES)}")
    for phase in _PHASES[1:]:
        if inspect.iscoroutinefunction(getattr(kind, phase)):
            raise TypeError(f"{phase} cannot be async")
    instance = kind(**options)
    for phase in _PHASES:
        wanted = list(inspect.signature(getattr(Plugin, phase)).parameters)[1:]
        try:
            inspect.signature(getattr(instance, phase)).bind(*wanted)
        except TypeError:
            raise TypeError(f"{phase} must take self, {', '.join(wanted)}") from None
    return instance


def from_wire(pairs: Iterable[tuple[bytes, bytes]]) -> Headers:
    headers = Headers()
    headers._pairs = [(n.decode("latin-1").lower(), v.decode("latin-1")) for n, v in pairs]
    return headers


def to_wire(headers: Headers) -> list[tuple[bytes, bytes]]:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers._pairs]
