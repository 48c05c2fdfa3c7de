"""What forward authentication and plug-ins share: waiting for a verdict, and ambiguous paths."""

import asyncio
import inspect
import logging
import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from gateway.base.errors import HANDLER_FAILED, Failure, Reason
from gateway.base.request import GRPC
from gateway.base.stream import Headers
from gateway.proxy.filter import HOLD, Filter

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_WAITING = 1024  # for one guard, in one worker
_TOO_MANY = Failure(Reason.OVERLOADED, "Too many requests are waiting to be admitted.", 1)
NO_VERDICT = Failure(Reason.UNAVAILABLE, "The request could not be checked in time.", 1)
# Applications disagree on what such a path means. Starlette's StaticFiles resolves // and ..,
# and other servers take \ for /, drop what follows a semicolon, or ignore a final newline.
is_ambiguous = re.compile(r"[/\\](\.\.?([/\\;]|$)|[/\\])|[\x00-\x1f]").search
# StaticFiles also serves /x.txt/ as /x.txt, but /users/ada@example.com/ is an ordinary route.
has_slash_after_file = re.compile(r"\.[^/.]+/$").search
AMBIGUOUS_PATH = Failure(
    Reason.BAD_REQUEST,
    "The path must not have //, a control character, a . or .. segment, or / after a file's name.",
)
_REASON_BY_STATUS = {
    400: Reason.BAD_REQUEST,
    401: Reason.NO_KEY,
    404: Reason.NOT_FOUND,
    408: Reason.TIMEOUT,
    413: Reason.BODY_TOO_LARGE,
    429: Reason.RATE_LIMITED,
    500: Reason.HANDLER_FAILED,
}
# A redirect usually leads to a sign-in page, so for gRPC it means "unauthenticated".
_REASON_BY_CLASS = {3: Reason.NO_KEY, 5: Reason.UNAVAILABLE}

Tasks = set[asyncio.Future[Any]]


class WaitingFilter(Filter):
    _task: asyncio.Future[Any] | None = None
    _timer: asyncio.TimerHandle | None = None

    def hold(
        self, work: Awaitable[T], timeout: float, waiting: Tasks, then: Callable[[T], None]
    ) -> bool:
        """Hold the request until `work` is done, and give its result to `then`.

        `then` must resume the request or answer it. An error, or no result in time, fails it.
        """

        def on_done(task: asyncio.Future[T]) -> None:
            waiting.discard(task)
            # The exception is read even if nobody waits any more, or asyncio would log it.
            error = None if task.cancelled() else task.exception()
            if self._task is not task:
                return
            self._stop_waiting()
            try:
                then(task.result())
            except (Exception, asyncio.CancelledError) as raised:
                app = self.request.info.app
                logger.error("A guard failed on a request to %s.", app, exc_info=error or raised)
                self.exchange.fail(HANDLER_FAILED)

        if len(waiting) >= MAX_WAITING:
            if inspect.iscoroutine(work):
                work.close()
            self.exchange.fail(_TOO_MANY)
            return HOLD
        task = self._task = asyncio.ensure_future(work)
        waiting.add(task)
        task.add_done_callback(on_done)
        # This is not `wait_for`, because the work may swallow its cancellation.
        self._timer = task.get_loop().call_later(timeout, self.exchange.fail, NO_VERDICT)
        self.exchange.pause_reading()
        return HOLD

    def answer(self, status: int, headers: Headers, body: bytes, grpc_details: str) -> None:
        """Send a guard's own HTTP answer. A gRPC call gets the nearest status code instead."""
        if self.request.protocol != GRPC:
            self.exchange.respond(status, headers, body)
            return
        reason = _REASON_BY_STATUS.get(status) or _REASON_BY_CLASS.get(status // 100)
        self.exchange.fail(Failure(reason or Reason.FORBIDDEN, grpc_details))

    def on_end(self) -> None:
        if self._task is not None:
            self._task.cancel()
            self._stop_waiting()

    def _stop_waiting(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._task = self._timer = None
