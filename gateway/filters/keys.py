"""API keys: who is calling, and which applications they may use."""

import hashlib
import hmac
from collections.abc import Mapping, Sequence

from gateway.base.caller import NAME_HEADER, Caller
from gateway.base.concurrency import Concurrency
from gateway.base.errors import Failure, Reason
from gateway.base.rates import Buckets, Limit
from gateway.base.request import Request
from gateway.config import schema
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter
from gateway.proxy.route import RouteConfig
from gateway.routing.queue import PRIORITIES

NO_KEY = Failure(
    Reason.NO_KEY, "Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
)


class Keyring:
    def __init__(
        self, keys: Sequence[schema.Key], buckets: Buckets, places: Mapping[str, int]
    ) -> None:
        """`places` gives each key's place among the buckets."""
        self.limits: dict[str, Limit] = {}  # by the name under which gateways share them
        self._by_digest: dict[bytes, tuple[bytes, Caller]] = {}
        for key in keys:
            caller = _caller(key, buckets, places[key.name])
            limits = filter(None, (caller.requests, caller.tokens))
            self.limits.update(zip(key.limit_names(), limits, strict=True))
            digest = bytes.fromhex(str(key.sha256))
            self._by_digest[digest[:16]] = (digest, caller)

    def identify(self, request: Request) -> Caller | None:
        """Find the caller's key, and take it out of the request.

        A credential that is not ours stays, because the application may check its own.
        """
        if request.caller is not None:
            return request.caller
        found = None
        for header in [h for h in request.headers if h[0] in (b"authorization", b"x-api-key")]:
            name, secret = header
            if name == b"authorization":
                if secret[:7].lower() != b"bearer ":
                    continue
                secret = secret[7:]
            # Only digests are compared, so timing tells nothing about a secret.
            digest = hashlib.sha256(secret.strip()).digest()
            known = self._by_digest.get(digest[:16])
            if known is not None and hmac.compare_digest(known[0], digest):
                request.headers.remove(header)
                found = found or known[1]
        if found is not None:
            request.headers.append((NAME_HEADER, found.name.encode()))
            request.caller, request.priority = found, found.priority
        return found


class KeyFilter(Filter):
    def __init__(self, keyring: Keyring, route: RouteConfig, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._keyring = keyring
        self._route = route

    def on_request_head(self) -> None:
        caller = self._keyring.identify(self.request)
        if self._route.admits(caller):
            return
        if caller is None:
            self.exchange.fail(NO_KEY)
        else:
            message = f"The key {caller.name} may not use this application."
            self.exchange.fail(Failure(Reason.FORBIDDEN, message))


def _caller(key: schema.Key, buckets: Buckets, place: int) -> Caller:
    requests = tokens = None
    if rate := key.requests_per_second:
        requests = Limit(buckets, 2 * place, rate, key.burst or rate, key.name)
    if per_minute := key.tokens_per_minute:
        tokens = Limit(buckets, 2 * place + 1, per_minute / 60, per_minute, key.name)
    return Caller(
        key.name,
        PRIORITIES[key.priority],
        frozenset(key.apps),
        requests,
        tokens,
        Concurrency(buckets, key.max_concurrent, key.name) if key.max_concurrent else None,
        None if "*" in key.models else frozenset(key.models),
    )
