"""One request for a model, as a list of attempts.

`ModelFilter` holds the request until its body has come, and resolves the body's `model` once into
the models to try. Each of them gets an `Attempt`: a fresh copy of the request, which passes the
guards of that model's application and may be moved by its split. An admitted attempt becomes a
`ModelCall`. If that fails before its answer has begun, the next attempt begins.

What happens once for a request stays with the client's exchange: the caller's limits, the
reservation of tokens, the keep-alives and the record.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from time import monotonic

import msgspec

from gateway.base.errors import HANDLER_FAILED, Failure, body_too_large
from gateway.base.request import StreamInfo
from gateway.base.stream import Headers
from gateway.llm.apis import APIS, COUNT_TOKENS
from gateway.llm.apis.repairs import Change, Repair
from gateway.llm.body import NO_BODY, Body, Steps, read, session_of
from gateway.llm.call import ModelCall, TokenCount
from gateway.llm.catalog import Choice, ModelServers, unknown_model
from gateway.llm.errors import Refusal, model_failure
from gateway.llm.stream import AnswerWriter
from gateway.llm.usage import Reservation
from gateway.proxy.exchange import CONNECTED, DISPATCHED, Exchange
from gateway.proxy.filter import HOLD, Filter, FilterFactory
from gateway.proxy.router import RouteConfig

logger = logging.getLogger(__name__)

MAX_BODY = 64 * 1024 * 1024
_TURN_SECONDS = 0.005
_TOO_LARGE = body_too_large(MAX_BODY)
# While a body is translated it exists as JSON, as values, and as JSON again.
_COPIES_IN_TRANSLATION = 3


class ModelFilter(Filter):
    """The last filter of the client's exchange. It holds the body, and runs the attempts."""

    def __init__(
        self,
        exchange: Exchange,
        path: str,
        choose: Callable[[Body], list[Choice]],
        attempt_filters: Sequence[FilterFactory] = (),
    ) -> None:
        """`choose` gives the models to try, or raises `Refusal`.

        Under a prefix the request has passed its application's guards already, so an attempt
        passes only `attempt_filters`. At the root it passes its application's `root_filters`.
        """
        super().__init__(exchange)
        self.choices: list[Choice] = []  # the models that have not been tried yet
        self.body = NO_BODY  # as the client sent it; kept while an attempt may need it
        self.repairs: dict[Repair, Change] = {}  # what the running attempt's model has needed
        self.writer = AnswerWriter(exchange)
        self.dispatched_to: set[str] = set()  # the applications that have had an attempt
        self.hung_up = False  # the client has left, and has asked that the work go on
        self._path = path
        self._choose = choose
        self._own_route = exchange.route
        self._attempt_filters = attempt_filters
        info = self.request.info
        self._labels = (info.app, info.deployment, info.route)  # before any attempt changes them
        self._pieces: list[bytes] = []
        self._size = 0
        self._attempt: Attempt | None = None
        self._call: ModelCall | None = None
        self._reservation: Reservation | None = None

    def on_request_head(self) -> bool:
        if (self.request.length or 0) > MAX_BODY:
            self.exchange.fail(_TOO_LARGE)
        return HOLD

    def on_request_body(self, data: bytes, end_stream: bool) -> None:
        self._pieces.append(data)
        self._size += len(data)
        if self._size > MAX_BODY:
            self.exchange.fail(_TOO_LARGE)
            return
        self._account(self._size, queued=True)
        if end_stream:
            self._work(self._resolve())

    def on_dispatch(self) -> None:
        if (attempt := self._attempt) is not None:
            self.dispatched_to.add(attempt.app)
            attempt.on_dispatch()

    def on_response_head(self, status: int, headers: Headers) -> Headers:
        caller = self.request.caller
        if caller is not None and caller.tokens is not None:
            ours = caller.tokens.headers(b"tokens")
            names = {name for name, _ in ours}
            headers = [*(header for header in headers if header[0].lower() not in names), *ours]
        return self._attempt.filter_head(status, headers) if self._attempt else headers

    def on_end(self) -> None:
        attempt, call = self._attempt, self._call
        self._attempt = self._call = None
        self._pieces, self.body = [], NO_BODY
        self._account(0)
        self.writer.close()
        try:
            used = call.finish() if call else 0
            if self._reservation is not None:
                self._reservation.settle(used)
        finally:
            if attempt is not None:
                attempt.close()

    def shed(self, failure: Failure) -> None:
        self.exchange.fail(failure)

    def on_admitted(self, attempt: "Attempt") -> None:
        self._work(self._call_model(attempt))

    def on_answer(self) -> None:
        """The running attempt's answer has begun, so no other model will be tried."""
        self.choices, self.body = [], NO_BODY
        self._account(0)

    def try_again(self, repair: Repair, change: Change) -> None:
        """The running attempt's model has refused the request, and `change` may help."""
        assert self._attempt is not None
        self._call, self.repairs[repair] = None, change
        self.writer.close()
        asyncio.get_running_loop().call_soon(self.on_admitted, self._attempt)

    def fail_over(self, status: int) -> None:
        """The running attempt has failed with `status`, and `choices` is not empty."""
        failed, self._attempt, self._call = self._attempt, None, None
        assert failed is not None
        self.repairs = {}
        self.writer.close()
        # The request's record keeps the time that has passed, and limits that are paid stay paid.
        request, info = self.request, failed.request.info
        request.info = StreamInfo(*self._labels, outcome=info.outcome)
        request.info.queue_seconds = info.queue_seconds
        request.info.replica_seconds = info.replica_seconds
        request.charged, self.exchange.request = failed.request.charged, request
        if self.writer.has_begun:  # Keep-alives have opened a stream, so errors must be its events.
            request.error_format = failed.request.error_format
        info.outcome = str(status)  # for the plug-ins of the failed attempt
        failed.close()
        # This waits for the loop's next turn, because the pool or link that called us is not done.
        asyncio.get_running_loop().call_soon(self._work, self._next_attempt())

    def _resolve(self) -> Steps[None]:
        data, self._pieces = b"".join(self._pieces), []
        request, takes_form = self.request, APIS[self._path].takes_form
        form_type = request.header(b"content-type") or b"" if takes_form else None
        self.body = yield from read(data, form_type)
        request.session_id = request.session_id or session_of(request, self.body)
        self.choices = self._choose(self.body)
        yield from self._next_attempt()

    def _next_attempt(self) -> Steps[None]:
        choice, route = self.choices.pop(0) if self.choices else None, self._own_route
        if route is None and choice is not None:
            route = self.exchange.router.model_route(choice.model.app)
        # The application may have been deleted, or have lost its models, since the choice.
        if route is None or route.models is None:
            if not self.choices:
                raise Refusal(unknown_model(self.body.fields.get("model") or "for this request"))
            yield from self._next_attempt()
            return
        # While a guard decides, the attempt counts the body itself.
        self._account(len(self.body.data) if self.choices else 0)
        yield
        attempt = self._attempt = Attempt(self, route, choice)
        if self._own_route is None:
            route.take_over(attempt.request)
            attempt.max_body = route.max_body
        filters = self._attempt_filters if self._own_route else route.root_filters
        attempt.run(filters, self.body.data)

    def _call_model(self, attempt: "Attempt") -> Steps[None]:
        """Translate an admitted attempt, reserve its tokens, and send it."""
        assert attempt.route is not None
        exchange, body, caller = self.exchange, self.body, self.request.caller
        servers: ModelServers = attempt.route.models
        api = servers.api(self._path, attempt.model_name)
        # A guard that changes headers has the session's id read again, from Serve's header alone.
        attempt.request.session_id = attempt.request.session_id or session_of(self.request, body)
        self._account(len(body.data) * (_COPIES_IN_TRANSLATION if api.translation else 1))
        yield
        call = self._call = (TokenCount if api is COUNT_TOKENS else ModelCall)(self, servers, api)
        yield from call.prepare(body, attempt.model_name, attempt.is_resolved)
        if not (self.choices or call.repairs):
            self.body = NO_BODY
        self._account(len(self.body.data))
        yield
        must_reserve = self._reservation is None and api.path != COUNT_TOKENS.path
        if caller is not None and caller.tokens is not None and must_reserve:
            fields = call.body.fields if api.generates else None
            self._reservation = Reservation(caller, caller.tokens, call.estimate, fields)
        is_first, exchange.upstream = exchange.upstream is None, call
        if is_first:
            exchange.resume(b"")
        else:
            call.start()
            if not self.repairs:
                self.on_dispatch()

    def _account(self, size: int, queued: bool = False) -> None:
        """Going over the memory budget ends the request, so yield or return after a rise."""
        self.exchange.upstreams.buffers.hold_request(self, size, queued)

    def _work(self, steps: Steps[None]) -> None:
        """Run `steps` in short turns of the loop, and stop if the request ends."""
        exchange, pause_at = self.exchange, monotonic() + _TURN_SECONDS
        try:
            while not exchange.ended:
                next(steps)
                if monotonic() > pause_at:
                    asyncio.get_running_loop().call_soon(self._work, steps)
                    return
        except StopIteration:
            pass
        except Refusal as refusal:
            exchange.fail(refusal.failure)
        except Exception:
            logger.exception("Could not prepare a request for a model.")
            exchange.fail(HANDLER_FAILED)


class Attempt(Exchange):
    """One model's try at a request: a copy of the request, with a chain of filters of its own.

    It has no client and no upstream. What its filters answer goes to the client's exchange, and
    the head of that exchange's response passes its filters. While it runs, the client's exchange
    has its request and its route, so the timeout and the record are the attempt's.
    """

    __slots__ = ("_parent", "app", "is_resolved", "model_name", "owner")
    is_recorded = False

    def __init__(self, owner: ModelFilter, route: RouteConfig, choice: Choice | None) -> None:
        parent, sent = owner.exchange, owner.request
        request = msgspec.structs.replace(sent, headers=list(sent.headers))
        super().__init__(parent.router, parent.upstreams, parent.recorder, request, None)
        self.owner, self.app = owner, route.app.name
        self.model_name = choice.name if choice else owner.body.fields.get("model")
        self._parent, self.is_resolved = parent, choice is not None
        self.route = parent.route = route
        parent.request = request

    def run(self, filters: Sequence[FilterFactory], body: bytes) -> None:
        """Ends in the owner's `on_admitted`, unless a filter answers the request."""
        self.begin(self.route, filters)
        self._parent.set_timer(monotonic() - self._parent.started_at)
        self.on_request_body(body, True)
        self._may_start = True
        self._dispatch()

    def on_dispatch(self) -> None:
        if self._chain is not None:
            self._chain.dispatch()

    def filter_head(self, status: int, headers: Headers) -> Headers:
        return self._chain.response_head(status, headers) if self._chain else headers

    def close(self) -> None:
        self._end()

    # What an exchange does for its filters

    def redirect(self, target: RouteConfig) -> None:
        self._parent.route = target
        super().redirect(target)

    def respond(self, status: int, headers: Headers = (), body: bytes = b"") -> None:
        if self.owner.writer.has_begun:
            self.fail(model_failure(status if status >= 400 else 502, body))
        elif not self.ended:
            self._parent.respond(status, headers, body)

    def fail(self, failure: Failure) -> None:
        if not self.ended:
            self._parent.fail(failure)

    shed = fail

    def _connect(self) -> None:
        self._state = CONNECTED

    def _dispatch(self) -> None:
        if self._state is CONNECTED:
            self._state = DISPATCHED
            self.owner.on_admitted(self)


def once_per_app(factory: FilterFactory, attempt: Exchange) -> Filter | None:
    """Skips a filter, such as a mirror, if an earlier attempt went to the same application."""
    assert isinstance(attempt, Attempt)
    return None if attempt.app in attempt.owner.dispatched_to else factory(attempt)
