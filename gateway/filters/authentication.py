"""Who is calling, by key or by token, and whether they may use the application."""

import time
from collections.abc import Callable
from functools import partial
from hashlib import blake2b, sha256
from typing import TYPE_CHECKING

from gateway.base.errors import Failure, Reason
from gateway.base.rates import Buckets
from gateway.base.request import HTTP, Header, Request
from gateway.filters import cookies, verdicts
from gateway.filters.guessing import Guessing
from gateway.filters.identity import Identity, headers_with_tokens, withhold_tokens
from gateway.filters.key_fetches import KeyFetches, KeyWaitFilter
from gateway.filters.keys import Keyring
from gateway.filters.open_streams import OpenStreams
from gateway.filters.verdicts import UnknownKey
from gateway.proxy.client_address import client_host
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter
from gateway.proxy.route import RouteConfig

if TYPE_CHECKING:
    from gateway.filters.tokens import TokenVerifier

MAX_RECENT = 10_000
# Of one request. Each may cost the check of a signature.
_MAX_TOKENS = 2

_Finding = Identity | Failure | UnknownKey | None


class Authenticator:
    """One for a worker's whole life, because held requests and open streams outlast a reload."""

    def __init__(self, buckets: Buckets, fetches: KeyFetches) -> None:
        self._buckets = buckets
        self._fetches = fetches
        self._streams = OpenStreams(self._verify_again)
        # The usual request has one credential, which its address has sent before.
        self._recent: dict[tuple[str, bytes, bytes], Identity] = {}

    def configure(self, keyring: Keyring, verifier: "TokenVerifier | None") -> None:
        self._keyring = keyring
        self._verifier = verifier
        self._guessing = Guessing(self._buckets, keyring.version)
        self._no_credential = verdicts.NO_TOKEN if verifier else verdicts.NO_KEY
        self._wrong_credential = verdicts.WRONG_TOKEN if verifier else verdicts.WRONG_KEY
        self._carriers = {b"authorization", b"x-api-key"}
        if verifier is not None and verifier.cookies:
            self._carriers.add(b"cookie")
        self.forget()

    def forget(self) -> None:
        """The configuration or a provider's keys have changed."""
        self._recent.clear()
        self._streams.check_all_soon()

    def check(self, route: RouteConfig, exchange: Exchange) -> Filter | None:
        """The filter."""
        refusal = self._identify(exchange.request, route)
        if type(refusal) is UnknownKey:
            return self._wait(exchange, route, refusal, partial(self._decide, route, exchange))
        self._decide(route, exchange, refusal)
        return None

    def identify(self, exchange: Exchange, may_refuse: bool = False) -> Filter | None:
        """The filter for a request whose application is not known yet."""

        def decide(refusal: Failure | None) -> None:
            if refusal and may_refuse:
                exchange.fail(refusal)

        refusal = self._identify(exchange.request, None)
        if type(refusal) is UnknownKey:
            return self._wait(exchange, None, refusal, decide)
        decide(refusal)
        return None

    def identify_now(self, request: Request) -> None:
        """For gRPC's built-in services, which have no filters and so cannot hold a call."""
        if type(refusal := self._identify(request, None)) is UnknownKey:
            self._fetches.ask(refusal.source)

    def _wait(
        self,
        exchange: Exchange,
        route: RouteConfig | None,
        key: UnknownKey,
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
                exchange.fail(verdicts.lacks_rights(message))
                return
        if request.tokens and _keeps_token(route):
            request.headers[:] = headers_with_tokens(request)
        if request.protocol != HTTP:
            self._streams.watch(exchange, route)

    def _verify_again(self, request: Request) -> Identity | Failure:
        """What the credential with which a stream was opened stands for now."""
        caller, verifier = request.caller, self._verifier
        found: _Finding = None
        if caller is not None and not caller.issuer:
            found = self._keyring.find(caller.key_digest)
            if found is not None and time.time() >= found.expires_at:
                return verdicts.KEY_EXPIRED
        elif caller is not None and verifier is not None:
            name, value = header = request.tokens[0]
            token = cookies.value_of(value) if name == b"cookie" else _secret(header) or b""
            found = verifier.verify(token, sha256(token).digest())
        return found if isinstance(found, Identity | Failure) else verdicts.WITHDRAWN

    def _identify(self, request: Request, route: RouteConfig | None) -> Failure | UnknownKey | None:
        """Name the request's caller, and take the credential out of it. Or say what is wrong.

        A credential that is not ours stays, because the application may check its own.
        """
        if request.caller is not None:
            withhold_tokens(request)
            return None
        headers, carriers = request.headers, self._carriers
        sent = []
        for header in headers:
            if header[0] in carriers:
                sent.append(header)
        memo = None
        found: _Finding = None
        if len(sent) == 1 and sent[0][0] != b"cookie":
            name, value = sent[0]
            # Tokens are long, and SHA-256 is slow on a CPU that has no instructions for it.
            memo = (client_host(request), name, blake2b(value).digest())
            found = self._recent.get(memo)
        if isinstance(found, Identity) and time.time() < found.expires_at:
            headers.remove(sent[0])
            if found.caller.issuer:
                request.tokens = sent
        else:
            found = self._examine(request, route, sent)
            if not isinstance(found, Identity):
                return found
            if memo is not None:
                if len(self._recent) >= MAX_RECENT:
                    self._recent.clear()
                self._recent[memo] = found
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
            and found not in verdicts.OUT_OF_TIME
        )
        if guarded and is_wrong and (wait := self._guessing.count_refusal(client_host(request))):
            return verdicts.throttled(wait)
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
            elif not _is_token(secret):
                unknown.append(digest)
            elif self._verifier is None or (tokens := tokens + 1) > _MAX_TOKENS:
                result = self._wrong_credential
            elif isinstance(result := self._verifier.verify(secret, digest), Identity):
                request.headers.remove(header)
                request.tokens = [*request.tokens, header]
            found = _better(found, result)
        if unknown and not isinstance(found, Identity):
            wait = max(self._guessing.try_key(host, digest, False, guarded) for digest in unknown)
            if wait and not isinstance(found, UnknownKey):
                return verdicts.throttled(wait)
            return found or self._wrong_credential
        return found

    def _use_key(
        self, key: Identity, digest: bytes, host: str, guarded: bool
    ) -> Identity | Failure:
        if wait := self._guessing.try_key(host, digest, True, guarded):
            return verdicts.throttled(wait)
        return key if time.time() < key.expires_at else verdicts.KEY_EXPIRED

    def _from_cookies(
        self, request: Request, route: RouteConfig | None, verifier: "TokenVerifier"
    ) -> _Finding:
        found: _Finding = None
        for name, cookie in cookies.read(request.headers, verifier.cookies).items():
            token = cookies.value_of(cookie)
            result = verifier.verify(token, sha256(token).digest())
            if isinstance(result, Identity):
                cookies.remove(request, name)
                request.tokens = [*request.tokens, (b"cookie", cookie)]
                if not cookies.is_users_own(request, route.settings.cors if route else None):
                    result = verdicts.CROSS_SITE
            found = _better(found, result)
        return found


def hand_over_token(route: RouteConfig, exchange: Exchange) -> None:
    """The filter for a request that a split or a mirror sends to this application.

    The client did not address it, so being open does not earn it a token that the source withholds.
    """
    if route.settings.keep_token:
        exchange.request.headers[:] = headers_with_tokens(exchange.request)
    elif not _keeps_token(route):
        withhold_tokens(exchange.request)


def _keeps_token(route: RouteConfig) -> bool:
    """An open application may check the token itself."""
    asked = route.settings.keep_token
    return not route.guarded if asked is None else asked


def _better(earlier: _Finding, later: _Finding) -> _Finding:
    """A right credential wins, and after it a token that may yet prove right."""
    if isinstance(earlier, Identity):
        return earlier
    if isinstance(earlier, UnknownKey) and not isinstance(later, Identity):
        return earlier
    return later or earlier


def _secret(header: Header) -> bytes | None:
    name, value = header
    if name == b"authorization" and value[:7].lower() == b"bearer ":
        return value[7:].strip()
    return value.strip() if name == b"x-api-key" else None


def _is_token(secret: bytes) -> bool:
    """A JWT has three parts, and the first is a JSON object in Base64."""
    return secret[:2] in (b"ey", b"ew") and secret.count(b".") == 2
