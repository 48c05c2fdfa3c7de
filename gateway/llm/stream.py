"""Writes a model's answer to the client, as it is or translated.

The head waits for the model's first item, so that an early error has its own status. A stream that
stays silent gets a keep-alive instead. Its status is then 200, and any later error is an event.
Keep-alives say nothing about the model, so another one may still answer after them.
"""

import asyncio
from dataclasses import replace
from time import monotonic

from gateway.base.errors import Failure
from gateway.base.stream import Headers
from gateway.llm.apis.chat import KEEP_ALIVE, Translator
from gateway.llm.errors import Refusal, bad_answer, model_failure, openai_error_event
from gateway.proxy.exchange import Exchange

_EVENT_STREAM = (b"content-type", b"text/event-stream; charset=utf-8")
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n")
_MAX_KEPT = 32 * 1024 * 1024
_ACCOUNT_STEP = 16 * 1024


class AnswerWriter:
    """All of a request's attempts share one, so that keep-alives go on across a failover."""

    def __init__(self, exchange: Exchange) -> None:
        self._translator: Translator | None = None
        self.has_begun = False  # a byte has left, if only of a keep-alive
        self.is_complete = False
        self._exchange = exchange
        self._streams = False
        self._keep_alive = self._wrote_at = 0.0
        self._status = 0
        self._headers: Headers = [_EVENT_STREAM]
        self._whole: bytearray | None = None  # an answer that is rewritten once it is all here
        self._held = 0
        self._is_between_events = True
        self._timer: asyncio.TimerHandle | None = None

    def begin(self, translator: Translator | None, streams: bool, keep_alive: float) -> None:
        """An attempt has started. `streams` is what the client asked for."""
        self._translator, self._streams, self._keep_alive = translator, streams, keep_alive
        self._status, self._headers, self._whole = 0, [_EVENT_STREAM], None
        self._wrote_at = self._wrote_at or monotonic()
        if self.has_begun and translator is not None:
            self._send_errors_as_events()
        if streams:
            self._wait(self._wrote_at + keep_alive - monotonic())

    def on_head(self, status: int, headers: Headers, is_event_stream: bool) -> None:
        self._status = status
        is_good_stream = status == 200 and is_event_stream and self._streams
        if self._translator is None and not self.has_begun:
            self._headers = headers
            # A comment would not fit into an answer of a declared length, or a compressed one.
            fixed = (b"content-length", b"content-encoding")
            if not is_good_stream or any(name.lower() in fixed for name, _ in headers):
                self._stop_timer()
            if is_event_stream:
                self._send_errors_as_events()
            return
        self._headers = [h for h in headers if not h[0].lower().startswith(b"content-")]
        if is_good_stream:
            self._headers.append(_EVENT_STREAM)
        else:
            self._headers.append((b"content-type", b"application/json"))
            self._whole = bytearray()
            self._stop_timer()

    def on_body(self, data: bytes, end_stream: bool) -> None:
        try:
            if self._whole is not None:
                self._whole += data
                if end_stream:
                    self._rewrite(bytes(self._whole))
                else:
                    self._account(len(self._whole))
            elif self._translator is not None:
                self._write(self._translator.feed(data, end_stream), end_stream)
                self._account(self._translator.size)
            else:
                if data:
                    self._is_between_events = data.endswith(_EVENT_ENDS)
                self._write(data, end_stream)
        except Refusal as refusal:
            self._send_error(refusal.failure)

    def shed(self, failure: Failure) -> None:
        self._exchange.fail(failure)

    def close(self) -> None:
        """An attempt has ended. No keep-alive leaves until the next one begins."""
        self._stop_timer()
        if self._held:
            self._exchange.upstreams.buffers.hold_response(self, 0)

    def _rewrite(self, data: bytes) -> None:
        if self._status >= 400:
            raise Refusal(model_failure(self._status, data))
        if self._status != 200:
            raise bad_answer(f"has the status {self._status}")
        if self._streams or self._translator is None:
            raise bad_answer("is not a stream")
        self._write(self._translator.whole(data), True)

    def _send_error(self, failure: Failure) -> None:
        """Send the model's error, or ours about its answer, and end the response normally."""
        request = self._exchange.request
        if self._streams and self._translator and self._translator.is_event(failure):
            self._status, self._headers, self._whole = 200, [_EVENT_STREAM], None
        if self.has_begun or self._whole is None:
            info = request.info
            info.log_fields = {**(info.log_fields or {}), "stream_error": failure.http_status}
            events = self._translator.fail if self._translator else openai_error_event
            self._write(events(failure), True)
        else:
            self._status = failure.http_status
            self._write(request.error_format.body(failure), True)

    def _send_errors_as_events(self) -> None:
        """Tells the exchange how to announce a failure of its own in this stream."""
        request = self._exchange.request
        event = self._translator.fail if self._translator else openai_error_event
        request.error_format = replace(request.error_format, event=event)

    def _write(self, data: bytes, end_stream: bool) -> None:
        self.is_complete = end_stream
        if self.has_begun:
            if data or end_stream:
                self._wrote_at = monotonic()
                self._exchange.on_response_body(data, end_stream)
            return
        self.has_begun, self._wrote_at = True, monotonic()
        is_keep_alive = not self._status
        if is_keep_alive or (self._translator is not None and not end_stream):
            self._send_errors_as_events()
        self._exchange.on_response_head(self._status or 200, self._headers, data, end_stream)

    def _account(self, size: int) -> None:
        if size > _MAX_KEPT:
            raise bad_answer(f"is over the limit of {_MAX_KEPT} bytes for a translation")
        if size > self._held + _ACCOUNT_STEP and not self._exchange.ended:
            self._held = size
            self._exchange.upstreams.buffers.hold_response(self, size)

    def _wait(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._check_silence)

    def _check_silence(self) -> None:
        left = self._wrote_at + self._keep_alive - monotonic()
        # The loop's timers count in milliseconds, and may fire a little early.
        self._wait(left if left > 0.002 else self._keep_alive)
        if left <= 0.002 and self._is_between_events and self._exchange.is_writable():
            self._write(self._translator.ping if self._translator else KEEP_ALIVE, False)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
