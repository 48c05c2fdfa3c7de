"""Verifies JSON Web Tokens. Import this only when the configuration has `jwt`."""

import json
import math
import string
import time
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from urllib.parse import quote
from weakref import WeakValueDictionary

import jwt

from gateway.base.errors import Failure, Reason
from gateway.base.rates import Buckets, HashedLimit, Limit
from gateway.base.shared import fingerprint
from gateway.config import key_sets
from gateway.config.callers import TOKEN_LIMITS, Jwt
from gateway.filters.identity import Identity, identity, rates
from gateway.filters.verdicts import TOKEN_EXPIRED, invalid_token

MAX_CACHED = 10_000
_LONGEST_TOKEN = 16 * 1024
_LONGEST_NAME = 256
# How far a provider's clock may be ahead of ours. Expiry gets no such grace.
_LEEWAY_SECONDS = 60
_PLAIN_IN_NAMES = string.punctuation.replace("%", "")
_MALFORMED = (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError)
_NO_KEYS_YET = Failure(Reason.UNAVAILABLE, "The keys of the token's issuer are not known yet.", 1)

Claims = Mapping[str, Any]


class TokenVerifier:
    def __init__(self, entries: Sequence[Jwt], buckets: Buckets, key_names: Collection[str]):
        # By the name under which gateways share them. One lives while a token of its caller does.
        self.limits: WeakValueDictionary[str, Limit] = WeakValueDictionary()
        self.shares: Mapping[str, float] = {}
        self.cookies = frozenset(entry.cookie.encode() for entry in entries if entry.cookie)
        self._entries = entries
        self._buckets = buckets
        self._key_names = key_names
        self._keys: dict[str, list[key_sets.PublicKey]] = {}
        self._cache: OrderedDict[bytes, Identity] = OrderedDict()

    def set_keys(self, texts: Mapping[str, str]) -> None:
        self._keys = {source: key_sets.parse(text) for source, text in texts.items()}
        self._cache.clear()  # A key may have been withdrawn.

    def verify(self, token: bytes, digest: bytes) -> Identity | Failure:
        if (cached := self._cache.get(digest)) is not None:
            return cached if time.time() < cached.expires_at else TOKEN_EXPIRED
        result = self._verify(token)
        if isinstance(result, Failure):
            return result
        if len(self._cache) >= MAX_CACHED:
            self._cache.popitem(last=False)
        self._cache[digest] = result
        return result

    def _verify(self, token: bytes) -> Identity | Failure:
        if len(token) > _LONGEST_TOKEN:
            return invalid_token("it is too long")
        try:
            unverified = jwt.decode_complete(token, options={"verify_signature": False})
        except _MALFORMED:
            return invalid_token("it is malformed")
        refusal = None
        # The first entry that accepts it counts, so one issuer's groups can differ in rights.
        for entry in self._entries:
            if entry.issuer == unverified["payload"].get("iss"):
                claims = self._claims(token, unverified["header"], entry)
                result = claims if isinstance(claims, Failure) else self._admit(claims, entry)
                if not isinstance(result, Failure):
                    return result
                if refusal is None or refusal.reason is Reason.NO_KEY:
                    refusal = result
        return refusal or invalid_token("its issuer is not known here")

    def _claims(self, token: bytes, header: Claims, entry: Jwt) -> Claims | Failure:
        keys = self._keys.get(entry.key_source)
        if keys is None:
            return _NO_KEYS_YET
        wanted = header.get("kid")
        for key in keys:
            if header.get("alg") not in key.algorithms or (wanted and key.id not in (wanted, None)):
                continue
            try:
                return jwt.decode(
                    token,
                    key.key,
                    key.algorithms,
                    {"require": ["exp"], "verify_exp": False, "verify_sub": False},
                    audience=entry.audience,
                    leeway=_LEEWAY_SECONDS,
                )
            except jwt.InvalidSignatureError:
                continue
            except jwt.MissingRequiredClaimError as error:
                return invalid_token(f"it has no {error.claim} claim")
            except jwt.InvalidAudienceError:
                return invalid_token("it is for another audience")
            except jwt.ImmatureSignatureError:
                return invalid_token("its time has not come")
            except _MALFORMED:
                return invalid_token("it is malformed")
        return invalid_token("none of its issuer's keys signed it")

    def _admit(self, claims: Claims, entry: Jwt) -> Identity | Failure:
        expires_at = claims["exp"]
        if type(expires_at) not in (int, float) or not expires_at < math.inf:
            return invalid_token("its exp claim is not a time")
        if expires_at <= time.time():
            return TOKEN_EXPIRED
        for claim, values in entry.require.items():
            if not _values(claims, claim).issuperset(values):
                message = f"The token's {claim} claim lacks a required value."
                return Failure(Reason.FORBIDDEN, message)
        name = _claim(claims, entry.name_claim)
        if type(name) not in (str, int) or not 0 < len(str(name)) <= _LONGEST_NAME:
            return invalid_token(f"its {entry.name_claim} claim does not name a caller")
        name = quote(str(name), _PLAIN_IN_NAMES, errors="surrogatepass")
        # Applications that trust a key's name must not be shown it for anyone else.
        if name in self._key_names:
            return Failure(Reason.FORBIDDEN, "The token's caller has the name of a key.")
        limits = {
            kind: self._limit(f"{kind} {entry.issuer} {name}", *rate)
            for kind, rate in rates(entry).items()
        }
        return identity(name, entry, limits, self._buckets, expires_at, entry.issuer)

    def _limit(self, owner: str, per_second: float, burst: float) -> Limit:
        # A digest, so that the bridge learns nobody's name.
        name = f"{TOKEN_LIMITS}{fingerprint(f'{owner} {per_second} {burst}'.encode()):x}"
        limit = self.limits.get(name)
        if limit is None:
            limit = HashedLimit(self._buckets, self._buckets.callers, per_second, burst, owner)
            limit.set_share(self.shares.get(name, 1.0))
            self.limits[name] = limit
        return limit


def _claim(claims: Claims, name: str) -> Any:
    """A name with dots is a path, unless a claim has that very name."""
    if name in claims:
        return claims[name]
    value: Any = claims
    for part in name.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def _values(claims: Claims, name: str) -> set[str]:
    value = _claim(claims, name)
    if name in ("scope", "scp") and isinstance(value, str):
        value = value.split(" ")
    values = value if isinstance(value, list) else [value]
    return {v if isinstance(v, str) else json.dumps(v) for v in values if v is not None}
