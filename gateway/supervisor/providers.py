"""Keeps the identity providers' public keys current, for all of a gateway's workers.

It asks on a timer, and earlier when a worker has seen an unknown key id. There is always a pause
between two fetches, so no client can make it flood a provider.
"""

import asyncio
import json
import time
from collections.abc import Callable, Iterable
from urllib.parse import urlsplit

import aiohttp

from gateway.base import addresses
from gateway.config.schema import Jwt, checked_url, is_url
from gateway.control.messages import KeysFetched

REFRESH_SECONDS = 20.0
LEAST_PAUSE_SECONDS = 2.0
_FILE_SECONDS = 1.0
_FIRST_RETRY_SECONDS = 1.0
_FETCH_SECONDS = 10.0


class _IssuerMismatch(ValueError):
    """The provider's name differs from the configured `issuer`, often by a trailing slash."""


class Providers:
    def __init__(
        self, on_change: Callable[[], None], on_fetched: Callable[[KeysFetched], None]
    ) -> None:
        """`on_change` is called when `key_sets` or `problems` has changed, before `on_fetched`."""
        self.key_sets: dict[str, str] = {}  # by source
        self.problems: dict[str, str] = {}
        self.has_tried_all = False  # once true, it stays so: a reload must not end readiness
        self._on_change = on_change
        self._on_fetched = on_fetched
        self._entries: dict[str, Jwt] = {}
        self._due: dict[str, asyncio.Event] = {}
        self._reconfigured = asyncio.Event()

    def configure(self, entries: Iterable[Jwt]) -> None:
        """Each source is asked again at once."""
        self._entries = {entry.key_source: entry for entry in entries}
        self.key_sets = {s: keys for s, keys in self.key_sets.items() if s in self._entries}
        self.problems = {s: text for s, text in self.problems.items() if s in self._entries}
        self.has_tried_all |= not self._entries
        self._reconfigured.set()

    def fetch_early(self, source: str) -> None:
        if due := self._due.get(source):
            due.set()

    async def run(self) -> None:
        while True:
            self._reconfigured.clear()
            self._due = {source: asyncio.Event() for source in self._entries}
            tasks = [
                asyncio.create_task(self._follow(entry, self._due[source]))
                for source, entry in self._entries.items()
            ]
            try:
                await self._reconfigured.wait()
            finally:
                for task in tasks:
                    task.cancel()

    async def _follow(self, entry: Jwt, due: asyncio.Event) -> None:
        source, retry = entry.key_source, _FIRST_RETRY_SECONDS
        while True:
            before = self.key_sets.get(source), self.problems.get(source)
            due.clear()
            began_at, succeeded = time.monotonic(), False
            try:
                self.key_sets[source], has_keys = await _fetch_keys(entry)
            # Whatever a provider sends, the last keys stay and the next attempt comes.
            except Exception as error:
                effect = "The last ones stay" if source in self.key_sets else "Its tokens get 503"
                if isinstance(error, _IssuerMismatch):
                    # They match no entry, so they are refused before any key is looked for.
                    effect = "Tokens with that name get 401"
                self.problems[source] = (
                    f"Cannot get the keys of {entry.issuer}: {_cause(error)}. {effect}."
                )
                pause, retry = retry, min(2 * retry, REFRESH_SECONDS)
            else:
                succeeded = True
                self.problems.pop(source, None)
                if not has_keys:
                    self.problems[source] = (
                        f"{entry.issuer} publishes no usable signing key. Its tokens are refused."
                    )
                pause = REFRESH_SECONDS if is_url(source) else _FILE_SECONDS
                retry = _FIRST_RETRY_SECONDS
            if before != (self.key_sets.get(source), self.problems.get(source)):
                self._on_change()
            self.has_tried_all |= self._entries.keys() <= {*self.key_sets, *self.problems}
            self._on_fetched(KeysFetched(source, began_at, succeeded))
            timer = asyncio.get_running_loop().call_later(pause, due.set)
            try:
                await asyncio.sleep(min(pause, LEAST_PAUSE_SECONDS))
                await due.wait()
            finally:
                timer.cancel()


async def _fetch_keys(entry: Jwt) -> tuple[str, bool]:
    """The key set, and whether any key in it can check a signature."""
    # Imported late: most gateways have no use for a JOSE library.
    from gateway.config import key_sets

    source = entry.key_source
    entry.check_source(source)
    if entry.jwks is None:
        source = _jwks_uri(entry, await _get(source, key_sets.MAX_BYTES))
    if is_url(source):
        text = await _get(source, key_sets.MAX_BYTES)
    else:
        text = await asyncio.to_thread(key_sets.read, source)
    try:
        return text, bool(key_sets.parse(text))
    except key_sets.NoUsableKey:
        return key_sets.EMPTY, False


def _jwks_uri(entry: Jwt, text: str) -> str:
    try:
        document = json.loads(text)
        issuer, uri = document["issuer"], checked_url(document["jwks_uri"])
    except (ValueError, TypeError, KeyError):
        raise ValueError("its discovery document has no issuer and jwks_uri") from None
    if issuer != entry.issuer:
        raise _IssuerMismatch(
            f"it calls itself {issuer!a:.200}, and the issuer must be exactly that"
        )
    if urlsplit(entry.issuer).scheme == "https" and urlsplit(uri).scheme != "https":
        raise ValueError("its jwks_uri is not HTTPS")
    entry.check_source(uri)
    return uri


async def _get(url: str, most: int) -> str:
    timeout = aiohttp.ClientTimeout(total=_FETCH_SECONDS)
    # HTTPS_PROXY is often the only way out of a cluster.
    may_use_proxy = not addresses.is_loopback(urlsplit(url).hostname or "")
    async with (
        aiohttp.ClientSession(timeout=timeout, trust_env=may_use_proxy) as session,
        session.get(url, allow_redirects=False) as response,
    ):
        if response.status != 200:
            raise ValueError(f"it answers {response.status}")
        body = b""
        async for piece in response.content.iter_any():
            body += piece
            if len(body) > most:
                raise ValueError(f"its answer is over {most} bytes")
        return body.decode("utf-8-sig")


def _cause(error: Exception) -> str:
    if isinstance(error, asyncio.TimeoutError):
        return f"no answer in {_FETCH_SECONDS:g} s"
    # aiohttp's other messages may quote the URL, whose query can hold a secret.
    if isinstance(error, aiohttp.ClientError) and not isinstance(error, OSError):
        return type(error).__name__
    return str(error).rstrip(".")
