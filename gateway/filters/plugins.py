"""Takes a user's plug-in through a request's phases. `gateway.plugin` is what it sees."""

import asyncio
import inspect
import logging
import math
from collections.abc import Awaitable, Callable, Collection

from gateway import plugin
from gateway.base.errors import HANDLER_FAILED
from gateway.base.logs import printable
from gateway.base.request import GRPC, Header
from gateway.base.stream import Headers
from gateway.config.schema import RESERVED_HEADERS, PluginUse
from gateway.filters.waiting import (
    AMBIGUOUS_PATH,
    Tasks,
    WaitingFilter,
    has_slash_after_file,
    is_ambiguous,
)
from gateway.plugin import from_wire, to_wire
from gateway.proxy.client_address import client_host
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter

logger = logging.getLogger(__name__)

MAX_EVENTS = 100  # the event names of one plug-in; further ones are counted as "other"
_MAX_LOG_FIELDS = 16
_RESERVED = {name.encode() for name in RESERVED_HEADERS}


class LoadedPlugin:
    """One instance, for all requests of one worker."""

    def __init__(self, entry: PluginUse, folder: str) -> None:
        self.name, self.timeout = entry.use, entry.timeout
        self.waiting: Tasks = set()
        self.instance: plugin.Plugin | None = None
        self._events: set[str] = set()
        try:
            self.instance = plugin.create_plugin(entry.use, entry.options, folder)
        except BaseException:
            # The supervisor has loaded it once, so its module has probably changed since then.
            logger.exception("Cannot load %s, so its requests fail until it loads.", entry.use)

    def filter(self, exchange: Exchange) -> Filter | None:
        if self.instance is None:
            exchange.fail(HANDLER_FAILED)
            return None
        return PluginFilter(self, self.instance, exchange)

    def label(self, event: object) -> str:
        name = printable(str(event), 64)
        if len(self._events) < MAX_EVENTS:
            self._events.add(name)
        return name if name in self._events else "other"


class PluginFilter(WaitingFilter):
    def __init__(self, loaded: LoadedPlugin, instance: plugin.Plugin, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._loaded = loaded
        self._plugin = instance
        self._view = _view_of(exchange)
        self._awaitable: object = None
        self._has_seen_response = False

    def on_request_head(self) -> bool | None:
        loaded = self._loaded
        result = _call(self._plugin.on_request, self._view)
        if not inspect.isawaitable(result):
            self._decide(result)
            return None
        self._awaitable = result
        return self.hold(_await(result), loaded.timeout, loaded.waiting, self._decide_late)

    def on_response_head(self, status: int, headers: Headers) -> Headers:
        # A second head is the 500 for a failure in this phase.
        if self._has_seen_response:
            return headers
        self._has_seen_response = True
        response = plugin.Response(status)
        response.headers = from_wire(headers)
        # A returned `Response` may be meant as a refusal, so it must not be ignored.
        if isinstance(_call(self._plugin.on_response, self._view, response), plugin.Response):
            raise TypeError(f"{self._loaded.name}: on_response cannot return a Response")
        return _with_own(to_wire(response.headers), headers)

    def on_end(self) -> None:
        super().on_end()
        view, info, loaded = self._view, self.request.info, self._loaded
        # A coroutine that never started would otherwise warn that it was never awaited.
        if inspect.iscoroutine(self._awaitable) and (
            inspect.getcoroutinestate(self._awaitable) == inspect.CORO_CREATED
        ):
            self._awaitable.close()
        try:
            _call(self._plugin.on_end, view, info.outcome)
        finally:
            if fields := list(view.log.items())[:_MAX_LOG_FIELDS]:
                own = {_field_name(name): _field_value(value) for name, value in fields}
                info.log_fields = own | (info.log_fields or {})
            for event, amount in view.counts.items():
                if 0 < amount < math.inf:
                    labels = (view.app, loaded.name, loaded.label(event))
                    self.exchange.recorder.count("plugin_events", labels, float(amount))

    def _decide(self, result: object) -> bool:
        """Returns whether the request goes on."""
        request = self.request
        if result is None:
            if isinstance(self._view, _AmbiguousRequest) and self._view.path_is_read:
                self.exchange.fail(AMBIGUOUS_PATH)
                return False
            headers = to_wire(self._view.headers)
            if headers != request.headers:
                request.headers[:] = _with_own(headers, request.headers)
                self.exchange.router.headers.read_steering(request)
            return True
        # Any other result, such as False, may be meant as a refusal, so it must not admit.
        if not isinstance(result, plugin.Response) or result.status < 200:
            raise TypeError(f"{self._loaded.name}: on_request must return None or a final Response")
        headers = _with_own(to_wire(result.headers), ())
        body = b"" + result.body  # This raises if the plug-in has set a body that is not bytes.
        if "content-type" not in result.headers and body:
            headers.append((b"content-type", b"text/plain; charset=utf-8"))
        self.answer(result.status, headers, body, body[:1024].decode(errors="replace"))
        return False

    def _decide_late(self, result: object) -> None:
        if self._decide(result):
            self.exchange.resume()


def _call(method: Callable[..., object], *arguments: object) -> object:
    """A plug-in that calls `sys.exit` must fail its own request, and not end the worker."""
    try:
        return method(*arguments)
    except Exception:
        raise
    except BaseException as error:
        raise RuntimeError(f"the plug-in raised {type(error).__name__}") from error


async def _await(result: Awaitable[object]) -> object:
    """Does the same for an `async` method, whose task must still be able to be cancelled."""
    try:
        return await result
    except (Exception, asyncio.CancelledError, GeneratorExit):
        raise
    except BaseException as error:
        raise RuntimeError(f"the plug-in raised {type(error).__name__}") from error


class _AmbiguousRequest(plugin.Request):
    """A request with an ambiguous path. Only a plug-in that never reads the path may admit it."""

    path_is_read = False

    def __getattribute__(self, name: str) -> object:
        if name in ("path", "__dict__"):
            self.path_is_read = True
        return super().__getattribute__(name)


def _may_mean_file(exchange: Exchange) -> bool:
    """A path that matches none of the application's declared routes may go to a mounted folder."""
    request, route = exchange.request, exchange.route
    if route is None or route.app.templates is None or not has_slash_after_file(request.path):
        return False
    return route.app.templates.match(request.method, request.path[len(request.prefix) :]) is None


def _view_of(exchange: Exchange) -> plugin.Request:
    request = exchange.request
    has_ambiguous_path = is_ambiguous(request.path) or _may_mean_file(exchange)
    is_grpc = request.protocol == GRPC
    view = (_AmbiguousRequest if has_ambiguous_path else plugin.Request)(
        "POST" if is_grpc else request.method,
        request.method if is_grpc else request.path[len(request.prefix) :] or "/",
        query=request.query.decode("latin-1"),
        protocol=request.protocol,
        app=request.info.app,
        client=client_host(request) or None,
        caller=request.caller.unique_name if request.caller else None,
        issuer=(request.caller.issuer or None) if request.caller else None,
    )
    view.headers = from_wire(request.headers)
    return view


def _with_own(changed: Collection[Header], original: Headers) -> list[Header]:
    """The plug-in's headers, except that the reserved ones stay as they were."""
    return [h for h in original if _is_reserved(h)] + [h for h in changed if not _is_reserved(h)]


def _is_reserved(header: Header) -> bool:
    return header[0].lower().replace(b"_", b"-") in _RESERVED


def _field_name(name: object) -> str:
    return "".join(c if c.isalnum() or c == "." else "_" for c in printable(str(name), 64))


def _field_value(value: object) -> object:
    """A number that JSON cannot hold exactly, such as NaN or 2**60, is logged as text."""
    is_number = type(value) in (int, float, bool) and abs(value) < 2**53  # type: ignore[arg-type]
    return value if is_number else str(value)
