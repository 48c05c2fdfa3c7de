"""Finds who is calling, by API key or by JWT, and whether they may use the application.

`Authenticator` is the filter. The classes before it are its parts.
"""

import asyncio
import hmac
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b, sha256
from typing import TYPE_CHECKING

from gateway.base.errors import Failure, Reason
from gateway.base.rates import Buckets, Limit, fingerprint
from gateway.base.request import GRPC, HTTP, Header, Request
from gateway.config.schema import Key
from gateway.control.messages import KeysFetched, WantKeys
from gateway.filters.access import address_limit
from gateway.filters.auth import credentials
from gateway.filters.auth.credentials import (
    Identity,
    UnknownSigningKey,
    headers_with_jwts,
    identity,
    rates,
    withhold_jwts,
)
from gateway.filters.waiting import MAX_WAITING
from gateway.proxy.client_address import client_host, subscriber
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import HOLD, Filter
from gateway.proxy.router import RouteConfig

if TYPE_CHECKING:
    from gateway.filters.auth.jwt import JwtVerifier

# The rate at which one address may send wrong credentials.
PER_SECOND, BURST = 1, 20
SWEEP_SECONDS = 0.5
# Verifying a JWT again costs a signature check, so many streams are spread over several sweeps.
_SWEEP_BUDGET_SECONDS = 0.02
WAIT_SECONDS = 5.0  # for an issuer's signing keys
MAX_RECENT = 10_000
# At most this many of a request's JWTs are verified, because each may cost a signature check.
_MAX_JWTS = 2

# What a credential turned out to be. None if the request has none.
_Finding = Identity | Failure | UnknownSigningKey | None


class Keyring:
    """The API keys, and the caller that each stands for."""

    def __init__(self, keys: Sequence[Key], buckets: Buckets, places: Mapping[str, int]) -> None:
        """`places` gives each key's index in shared memory, where it has two buckets."""
        self.limits: dict[str, Limit] = {}  # by the name under which gateways share them
        self.names = frozenset(key.name for key in keys)
        self._by_digest: dict[bytes, tuple[bytes, Identity]] = {}
        for key in keys:
            own = {
                kind: Limit(buckets, 2 * places[key.name] + (kind == "tokens"), *rate, key.name)
                for kind, rate in rates(key).items()
            }
            self.limits.update(zip(key.limit_names(), own.values(), strict=True))
            digest = bytes.fromhex(str(key.sha256))
            known = identity(key.name, key, own, buckets, key.expires_at, key_digest=digest)
            self._by_digest[digest[:16]] = (digest, known)
        self.version = fingerprint(b"".join(sorted(self._by_digest)))

    def find(self, digest: bytes) -> Identity | None:
        """Only SHA-256 digests are compared, so timing tells nothing about a secret."""
        known = self._by_digest.get(digest[:16])
        return known[1] if known is not None and hmac.compare_digest(known[0], digest) else None


class GuessThrottle:
    """Throttles wrong credentials by address, without locking out others behind that address.

    Refusing wrong keys slows a guesser only if a right guess is refused too. So once an address has
    tried too many different keys, it gets 429 for every key that it has not tried before. Keys that
    it has used go on working, and a client that repeats one stale key counts as one guess.
    """

    def __init__(self, buckets: Buckets, keys_version: int) -> None:
        """New keys reset all counts, because clients may have sent a key before it was added."""
        self._buckets = buckets
        self._refusals = f"refusals {keys_version}"
        # Open applications count separately, because an unknown key there is often their own.
        self._guesses = {guarded: f"guesses {guarded} {keys_version}" for guarded in (False, True)}

    def try_key(self, host: str, digest: bytes, is_right: bool, guarded: bool) -> float:
        """Returns 0 if this address may learn whether the key is right, or the seconds to wait."""
        mark = fingerprint(subscriber(host).encode() + digest)
        if not self._buckets.is_marked(mark):
            limit = address_limit(self._buckets, self._guesses[guarded], PER_SECOND, BURST, host)
            if wait := limit.time_until_room() if is_right else limit.take():
                return wait
            self._buckets.mark(mark)
        return 0.0

    def count_refusal(self, host: str) -> float:
        """Returns 0, or the seconds that this address should wait before it tries again."""
        return address_limit(self._buckets, self._refusals, PER_SECOND, BURST, host).take()


@dataclass(slots=True, eq=False)
class _Stream:
    exchange: Exchange
    route: RouteConfig
    check_at: float = 0.0  # in seconds since the epoch


class OpenStreams:
    """Ends WebSockets and gRPC client streams whose credential has expired or been withdrawn.

    Their clients could otherwise send new work for ever. Any other request is left to finish.
    """

    def __init__(self, verify_again: Callable[[Request], Identity | Failure]) -> None:
        self._verify_again = verify_again
        self._streams: list[_Stream] = []

    def watch(self, exchange: Exchange, route: RouteConfig) -> None:
        """For a WebSocket or a gRPC call that `route` has admitted."""
        if exchange.request.protocol == GRPC:
            method = exchange.router.table.options.grpc.methods.get(exchange.request.method)
            if method is None or not method.client_streams:
                return
        if not self._streams:
            asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._sweep)
        self._streams.append(_Stream(exchange, route))

    def check_all_soon(self) -> None:
        for stream in self._streams:
            stream.check_at = 0.0

    def _sweep(self) -> None:
        self._streams = [each for each in self._streams if _takes_messages(each.exchange)]
        if self._streams:
            asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._sweep)
        now, stop_at = time.time(), time.monotonic() + _SWEEP_BUDGET_SECONDS
        for stream in [each for each in self._streams if each.check_at <= now]:
            self._check(stream)
            if time.monotonic() > stop_at:
                break

    def _check(self, stream: _Stream) -> None:
        exchange = stream.exchange
        # After a split, the application that serves the stream is not the one that admitted it.
        opened = (stream.route, exchange.route or stream.route)
        routes = [exchange.router.route(route.app.name) or route for route in opened]
        found = self._verify_again(exchange.request)
        if isinstance(found, Identity):
            stream.check_at = found.expires_at
            if not all(route.admits(found.caller) for route in routes):
                exchange.fail(credentials.WITHDRAWN)
        elif found is credentials.KEYS_UNAVAILABLE or exchange.upstream is None:
            # It is too early to tell: a new source's keys have not come, or a guard still decides.
            stream.check_at = time.time() + 1
        elif any(route.guarded for route in routes):
            exchange.fail(found)
        else:
            stream.check_at = math.inf


def _takes_messages(exchange: Exchange) -> bool:
    return not (exchange.ended or (exchange.request.protocol == GRPC and exchange.body_complete))


class KeyFetches:
    """Asks the supervisor to fetch an issuer's signing keys. The supervisor limits the rate."""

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
    """Holds a request whose JWT names an unknown signing key, until the keys have been fetched.

    Dex and Keycloak sign with a new key from the moment that they publish it.
    """

    def __init__(
        self,
        exchange: Exchange,
        fetches: KeyFetches,
        source: str,
        identify: Callable[[], Failure | UnknownSigningKey | None],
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
        if not isinstance(refusal, UnknownSigningKey):
            self._go_on(refusal)
        elif fetch.began_at < self._since:
            # That fetch began before this request came, so perhaps before the key was published.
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


class Authenticator:
    """A worker keeps one for life, because held requests and open streams outlast a reload."""

    def __init__(self, buckets: Buckets, fetches: KeyFetches) -> None:
        self._buckets = buckets
        self._fetches = fetches
        self._streams = OpenStreams(self._verify_again)
        # A cache for the usual request, which has one credential that its address has sent before.
        self._recent: dict[tuple[str, bytes, bytes], Identity] = {}

    def configure(self, keyring: Keyring, verifier: "JwtVerifier | None") -> None:
        self._keyring = keyring
        self._verifier = verifier
        self._throttle = GuessThrottle(self._buckets, keyring.version)
        self._no_credential = credentials.NO_TOKEN if verifier else credentials.NO_KEY
        self._wrong_credential = credentials.WRONG_TOKEN if verifier else credentials.WRONG_KEY
        self._credential_headers = {b"authorization", b"x-api-key"}
        if verifier is not None and verifier.cookies:
            self._credential_headers.add(b"cookie")
        self.forget()

    def forget(self) -> None:
        """Call this when the configuration or an issuer's signing keys have changed."""
        self._recent.clear()
        self._streams.check_all_soon()

    def check(self, route: RouteConfig, exchange: Exchange) -> Filter | None:
        """The filter for a request that has matched an application."""
        refusal = self._identify(exchange.request, route)
        if type(refusal) is UnknownSigningKey:
            return self._wait(exchange, route, refusal, partial(self._decide, route, exchange))
        self._decide(route, exchange, refusal)
        return None

    def identify(self, exchange: Exchange, may_refuse: bool = False) -> Filter | None:
        """The filter for a request whose application is not known yet."""

        def decide(refusal: Failure | None) -> None:
            if refusal and may_refuse:
                exchange.fail(refusal)

        refusal = self._identify(exchange.request, None)
        if type(refusal) is UnknownSigningKey:
            return self._wait(exchange, None, refusal, decide)
        decide(refusal)
        return None

    def identify_now(self, request: Request) -> None:
        """For gRPC's built-in services, which have no filters and so cannot hold a call."""
        if type(refusal := self._identify(request, None)) is UnknownSigningKey:
            self._fetches.ask(refusal.source)

    def _wait(
        self,
        exchange: Exchange,
        route: RouteConfig | None,
        key: UnknownSigningKey,
        decide: Callable[[Failure | None], None],
    ) -> Filter:
        identify = partial(self._identify, exchange.request, route)
        return KeyWaitFilter(exchange, self._fetches, key.source, identify, decide)

    def _decide(self, route: RouteConfig, exchange: Exchange, refusal: Failure | None) -> None:
        request = exchange.request
        if route.guarded:
            if (caller := request.caller) is None:
                exchange.fail(refusal or self._no_credential)
                return
            if not route.admits(caller):
                message = f"{caller.title} may not use this application."
                exchange.fail(credentials.lacks_rights(message))
                return
        if request.jwts and _keeps_token(route):
            request.headers[:] = headers_with_jwts(request)
        if request.protocol != HTTP:
            self._streams.watch(exchange, route)

    def _verify_again(self, request: Request) -> Identity | Failure:
        """What the credential with which a stream was opened stands for now."""
        caller, verifier = request.caller, self._verifier
        found: _Finding = None
        if caller is not None and not caller.issuer:
            found = self._keyring.find(caller.key_digest)
            if found is not None and time.time() >= found.expires_at:
                return credentials.KEY_EXPIRED
        elif caller is not None and verifier is not None:
            name, value = header = request.jwts[0]
            token = credentials.cookie_value(value) if name == b"cookie" else _secret(header) or b""
            found = verifier.verify(token, sha256(token).digest())
        return found if isinstance(found, Identity | Failure) else credentials.WITHDRAWN

    def _identify(
        self, request: Request, route: RouteConfig | None
    ) -> Failure | UnknownSigningKey | None:
        """Set the request's caller and remove its credential, or return what is wrong.

        A credential that is not ours stays, because the application may check its own.
        """
        if request.caller is not None:
            withhold_jwts(request)
            return None
        headers, names = request.headers, self._credential_headers
        sent = []
        for header in headers:
            if header[0] in names:
                sent.append(header)
        cache_key = None
        found: _Finding = None
        if len(sent) == 1 and sent[0][0] != b"cookie":
            name, value = sent[0]
            # Tokens are long, and SHA-256 is slow on a CPU that has no instructions for it.
            cache_key = (client_host(request), name, blake2b(value).digest())
            found = self._recent.get(cache_key)
        if isinstance(found, Identity) and time.time() < found.expires_at:
            headers.remove(sent[0])
            if found.caller.issuer:
                request.jwts = sent
        else:
            found = self._examine(request, route, sent)
            if not isinstance(found, Identity):
                return found
            if cache_key is not None:
                if len(self._recent) >= MAX_RECENT:
                    self._recent.clear()
                self._recent[cache_key] = found
        headers += found.headers
        request.caller, request.priority = found.caller, found.caller.priority
        return None

    def _examine(self, request: Request, route: RouteConfig | None, sent: list[Header]) -> _Finding:
        guarded = route is not None and route.guarded
        found = self._from_headers(request, sent, guarded)
        if self._verifier is not None and self._verifier.cookies:
            from_cookie = self._from_cookies(request, route, self._verifier)
            found = found or from_cookie
        is_wrong = (
            isinstance(found, Failure)
            and found.reason is Reason.NO_KEY
            and found not in credentials.OUT_OF_TIME
        )
        if guarded and is_wrong and (wait := self._throttle.count_refusal(client_host(request))):
            return credentials.throttled(wait)
        return found

    def _from_headers(self, request: Request, sent: list[Header], guarded: bool) -> _Finding:
        """The first right credential counts."""
        found: _Finding = None
        host, unknown, tokens = client_host(request), [], 0
        for header in sent:
            if (secret := _secret(header)) is None:
                continue
            digest = sha256(secret).digest()
            result: _Finding = None
            if (key := self._keyring.find(digest)) is not None:
                request.headers.remove(header)
                result = self._use_key(key, digest, host, guarded)
            elif not _is_jwt(secret):
                unknown.append(digest)
            elif self._verifier is None or (tokens := tokens + 1) > _MAX_JWTS:
                result = self._wrong_credential
            elif isinstance(result := self._verifier.verify(secret, digest), Identity):
                request.headers.remove(header)
                request.jwts = [*request.jwts, header]
            found = _better(found, result)
        if unknown and not isinstance(found, Identity):
            wait = max(self._throttle.try_key(host, digest, False, guarded) for digest in unknown)
            if wait and not isinstance(found, UnknownSigningKey):
                return credentials.throttled(wait)
            return found or self._wrong_credential
        return found

    def _use_key(
        self, key: Identity, digest: bytes, host: str, guarded: bool
    ) -> Identity | Failure:
        if wait := self._throttle.try_key(host, digest, True, guarded):
            return credentials.throttled(wait)
        return key if time.time() < key.expires_at else credentials.KEY_EXPIRED

    def _from_cookies(
        self, request: Request, route: RouteConfig | None, verifier: "JwtVerifier"
    ) -> _Finding:
        found: _Finding = None
        for name, cookie in credentials.find_cookies(request.headers, verifier.cookies).items():
            token = credentials.cookie_value(cookie)
            result = verifier.verify(token, sha256(token).digest())
            if isinstance(result, Identity):
                credentials.remove_cookie(request, name)
                request.jwts = [*request.jwts, (b"cookie", cookie)]
                if not credentials.may_use_cookies(request, route.settings.cors if route else None):
                    result = credentials.CROSS_SITE
            found = _better(found, result)
        return found


def hand_over_jwt(route: RouteConfig, exchange: Exchange) -> None:
    """The filter for a request that a split or a mirror sends to this application.

    The client did not address this application. So if the source withholds the token, this one gets
    it only with `keep_token: true`, and not merely because it is open.
    """
    if route.settings.keep_token:
        exchange.request.headers[:] = headers_with_jwts(exchange.request)
    elif not _keeps_token(route):
        withhold_jwts(exchange.request)


def _keeps_token(route: RouteConfig) -> bool:
    """An open application may check the token itself."""
    asked = route.settings.keep_token
    return not route.guarded if asked is None else asked


def _better(earlier: _Finding, later: _Finding) -> _Finding:
    """Prefers a valid credential, and then a JWT whose signing key may still be fetched."""
    if isinstance(earlier, Identity):
        return earlier
    if isinstance(earlier, UnknownSigningKey) and not isinstance(later, Identity):
        return earlier
    return later or earlier


def _secret(header: Header) -> bytes | None:
    name, value = header
    if name == b"authorization" and value[:7].lower() == b"bearer ":
        return value[7:].strip()
    return value.strip() if name == b"x-api-key" else None


def _is_jwt(secret: bytes) -> bool:
    """A JWT has three parts, and the first is a JSON object in Base64."""
    return secret[:2] in (b"ey", b"ew") and secret.count(b".") == 2
