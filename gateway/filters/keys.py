"""API keys: who is calling, and which applications they may use."""

import hashlib
import hmac
from collections.abc import Mapping, Sequence

from gateway.base.errors import Failure, Reason
from gateway.base.rates import Buckets, Limit
from gateway.base.request import Request
from gateway.config import schema
from gateway.routing.queue import PRIORITIES

NAME_HEADER = b"x-gateway-key-name"

NO_KEY = Failure(
    Reason.NO_KEY, "Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
)


def limit_names(key: schema.Key) -> list[str]:
    """The names under which gateways share this key's limits."""
    rates = {"requests": key.requests_per_second, "tokens": key.tokens_per_minute}
    return [f"{kind} {key.name}" for kind, rate in rates.items() if rate]


class Key:
    def __init__(self, config: schema.Key, buckets: Buckets, slot: int) -> None:
        self.name = config.name
        self.digest = bytes.fromhex(str(config.sha256))
        self.priority = PRIORITIES[config.priority]
        self.header = (NAME_HEADER, config.name.encode())
        self._apps = frozenset(config.apps)
        self.requests = self.tokens = None
        if rate := config.requests_per_second:
            self.requests = Limit(buckets, 2 * slot, rate, config.burst or rate, self.name)
        if per_minute := config.tokens_per_minute:
            self.tokens = Limit(buckets, 2 * slot + 1, per_minute / 60, per_minute, self.name)
        limits = filter(None, (self.requests, self.tokens))
        self.limits = dict(zip(limit_names(config), limits, strict=True))

    def may_use(self, app: str) -> bool:
        return app in self._apps or "*" in self._apps


class Keyring:
    def __init__(
        self, keys: Sequence[schema.Key], buckets: Buckets, slots: Mapping[str, int]
    ) -> None:
        self.keys = [Key(key, buckets, slots[key.name]) for key in keys]
        self._by_digest = {key.digest[:16]: key for key in self.keys}

    def identify(self, request: Request) -> Key | None:
        """Find the caller's key, and take it out of the request.

        A credential that is not ours stays, because the application may check its own.
        """
        found = None
        for header in [h for h in request.headers if h[0] in (b"authorization", b"x-api-key")]:
            name, secret = header
            if name == b"authorization":
                if secret[:7].lower() != b"bearer ":
                    continue
                secret = secret[7:]
            # Only digests are compared, so timing tells nothing about a secret.
            digest = hashlib.sha256(secret.strip()).digest()
            key = self._by_digest.get(digest[:16])
            if key is not None and hmac.compare_digest(key.digest, digest):
                request.headers.remove(header)
                found = found or key
        if found is not None:
            request.headers.append(found.header)
            request.key_name, request.priority = found.name, found.priority
        return found
