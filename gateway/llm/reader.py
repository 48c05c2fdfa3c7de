"""A filter that holds a request until it has the whole body, and works on it in short turns."""

import asyncio
import logging
from time import monotonic

from gateway.base.errors import HANDLER_FAILED, Failure, Reason
from gateway.llm.body import Steps
from gateway.llm.errors import Refusal
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import HOLD, Filter

logger = logging.getLogger(__name__)

MAX_BODY = 64 * 1024 * 1024
_TURN_SECONDS = 0.005
_TOO_LARGE = Failure(
    Reason.BODY_TOO_LARGE, f"The request's body is over the limit of {MAX_BODY} bytes."
)


class BodyReader(Filter):
    """A holder in the worker's account of memory."""

    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._pieces: list[bytes] = []
        self._size = 0

    def on_body(self, data: bytes) -> Steps[None]:
        """Answers the request, resumes it, or raises `Refusal`."""
        raise NotImplementedError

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
        self.hold(self._size, queued=True)
        if end_stream and not self.exchange.ended:
            data, self._pieces = b"".join(self._pieces), []
            self._work(self.on_body(data))

    def on_end(self) -> None:
        self._pieces = []
        self.hold(0)

    def hold(self, size: int, queued: bool = False) -> None:
        """Growth may end the request."""
        self.exchange.upstreams.buffers.hold_request(self, size, queued)

    def shed(self, failure: Failure) -> None:
        self.exchange.fail(failure)

    def _work(self, steps: Steps[None]) -> None:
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
            logger.exception("Could not read a request for a model.")
            exchange.fail(HANDLER_FAILED)
