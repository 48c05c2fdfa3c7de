"""API keys, and the caller that each stands for."""

import hmac
from collections.abc import Mapping, Sequence

from gateway.base.rates import Buckets, Limit
from gateway.base.shared import fingerprint
from gateway.config.callers import Key
from gateway.filters.identity import Identity, identity, rates


class Keyring:
    def __init__(self, keys: Sequence[Key], buckets: Buckets, places: Mapping[str, int]) -> None:
        """`places` gives each key's place among the buckets."""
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
