"""Holds a request whose token has an unknown key id, until the issuer's keys have been fetched.

Dex and Keycloak sign with a new key from the moment that they publish it. The supervisor does the
fetching, and limits its rate.
"""

import asyncio
import time
from collections.abc import Callable

from gateway.base.errors import Failure
from gateway.control.messages import KeysFetched, WantKeys
from gateway.filters.auth import credentials
from gateway.filters.auth.credentials import UnknownKey
from gateway.filters.waiting import MAX_WAITING
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import HOLD, Filter

WAIT_SECONDS = 5.0


class KeyFetches:
    """One worker's questions to its supervisor, and the requests that wait for the answers."""

    def __init__(self, send: Callable[[WantKeys], None]) -> None:
        self.waiting: dict[KeyWaitFilter, str] = {}  # each with the source that it waits for
        self._send = send
        self._asked: set[str] = set()

    def ask(self, source: str) -> None:
        if source not in self._asked:
            self._asked.add(source)
            self._send(WantKeys(source))

    def on_fetched(self, fetch: KeysFetched) -> None:
        self._asked.discard(fetch.source)
        for waiter in list(self.waiting):
            if self.waiting.get(waiter) == fetch.source:
                waiter.on_fetched(fetch)


class KeyWaitFilter(Filter):
    def __init__(
        self,
        exchange: Exchange,
        fetches: KeyFetches,
        source: str,
        identify: Callable[[], Failure | UnknownKey | None],
        decide: Callable[[Failure | None], None],
    ) -> None:
        """`decide` gets the last result of `identify`, and may fail the request."""
        super().__init__(exchange)
        self._fetches = fetches
        self._source = source
        self._identify = identify
        self._decide = decide
        self._since = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None

    def on_request_head(self) -> bool | None:
        if len(self._fetches.waiting) >= MAX_WAITING:
            self._decide(credentials.KEYS_UNAVAILABLE)
            return None
        self._fetches.waiting[self] = self._source
        self._fetches.ask(self._source)
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(WAIT_SECONDS, self._go_on, credentials.KEYS_UNAVAILABLE)
        self.exchange.pause_reading()
        return HOLD

    def on_fetched(self, fetch: KeysFetched) -> None:
        refusal = self._identify()
        if not isinstance(refusal, UnknownKey):
            self._go_on(refusal)
        elif fetch.began_at < self._since:
            # That fetch may be older than the key.
            self._fetches.ask(self._source)
        else:
            self._go_on(credentials.NOT_SIGNED if fetch.succeeded else credentials.KEYS_UNAVAILABLE)

    def on_end(self) -> None:
        self._fetches.waiting.pop(self, None)
        if self._timer is not None:
            self._timer.cancel()

    def _go_on(self, refusal: Failure | None) -> None:
        self.on_end()
        self._decide(refusal)
        self.exchange.resume()
