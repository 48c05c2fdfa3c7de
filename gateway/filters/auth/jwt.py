"""Verifies JSON Web Tokens. This loads PyJWT, so import it only when the configuration has `jwt`.

Each `jwt` entry of the token's issuer checks its signature, then that it is an access token, and
then its claims. The first entry that accepts it gives the caller's rights. The result is cached.
"""

import json
import math
import string
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote
from weakref import WeakValueDictionary

import jwt

from gateway.base.errors import Failure, Reason
from gateway.base.rates import Buckets, HashedLimit, Limit, fingerprint
from gateway.config import key_sets
from gateway.config.schema import JWT_LIMITS, Jwt
from gateway.filters.auth import credentials
from gateway.filters.auth.credentials import (
    TOKEN_EXPIRED,
    Identity,
    UnknownSigningKey,
    identity,
    invalid_token,
    rates,
)

MAX_CACHED = 10_000
_LONGEST_TOKEN = 16 * 1024
_LONGEST_NAME = 256
# How far a provider's clock may be ahead of ours. Expiry gets no such grace.
_LEEWAY_SECONDS = 60
_PLAIN_IN_NAMES = string.punctuation.replace("%", "")
_MALFORMED = (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError)
# Google writes its name in either way.
_ISSUER_SPELLINGS = {"https://accounts.google.com": ["accounts.google.com"]}
_ENTRA = ("https://login.microsoftonline.", "https://sts.windows.net/")
_LOGOUT_EVENT = "http://schemas.openid.net/event/backchannel-logout"
# Keycloak says in `typ` what a token is for, Cognito in `token_use`, and others in `token_type`.
_PURPOSE_CLAIMS = ("typ", "token_use", "token_type")
_OTHER_PURPOSES = {"refresh", "offline", "logout", "serialized-id"}

Claims = Mapping[str, Any]


class JwtVerifier:
    def __init__(self, entries: Sequence[Jwt], buckets: Buckets, key_names: frozenset[str]):
        # By the name under which gateways share them. Each lasts while its caller is cached.
        self.limits: WeakValueDictionary[str, Limit] = WeakValueDictionary()
        self.shares: Mapping[str, float] = {}
        self.cookies = frozenset(entry.cookie.encode() for entry in entries if entry.cookie)
        self._entries = entries
        self._has_several_issuers = len({entry.issuer for entry in entries}) > 1
        self._buckets = buckets
        self._key_names = key_names
        self._keys: dict[str, list[key_sets.PublicKey]] = {}
        self._cache: OrderedDict[bytes, Identity] = OrderedDict()

    def set_keys(self, texts: Mapping[str, str]) -> None:
        self._keys = {source: key_sets.parse(text) for source, text in texts.items()}
        self._cache.clear()  # A key may have been withdrawn.

    def verify(self, token: bytes, digest: bytes) -> Identity | Failure | UnknownSigningKey:
        if (cached := self._cache.get(digest)) is not None:
            return cached if time.time() < cached.expires_at else TOKEN_EXPIRED
        result = self._verify(token)
        if isinstance(result, Identity):
            if len(self._cache) >= MAX_CACHED:
                self._cache.popitem(last=False)
            self._cache[digest] = result
        return result

    def _verify(self, token: bytes) -> Identity | Failure | UnknownSigningKey:
        if len(token) > _LONGEST_TOKEN:
            return invalid_token("it is too long")
        try:
            unverified = jwt.decode_complete(token, options={"verify_signature": False})
        except _MALFORMED:
            return invalid_token("it is malformed")
        header, claims = unverified["header"], unverified["payload"]
        refusal: Failure | UnknownSigningKey | None = None
        for entry in self._entries:
            if claims.get("iss") in (entry.issuer, *_ISSUER_SPELLINGS.get(entry.issuer, ())):
                result = (
                    self._check_signature(token, header, claims, entry)
                    or _check_purpose(header, claims, entry)
                    or self._admit(claims, entry)
                )
                if isinstance(result, Identity):
                    return result
                # A later entry replaces only a 401, because any other refusal tells more.
                if refusal is None or (
                    type(refusal) is Failure and refusal.reason is Reason.NO_KEY
                ):
                    refusal = result
        return refusal or invalid_token("its issuer is not known here")

    def _check_signature(
        self, token: bytes, header: Claims, claims: Claims, entry: Jwt
    ) -> Failure | UnknownSigningKey | None:
        """The library also checks the audience, and that the token's time has come."""
        keys, wanted = self._keys.get(entry.key_source), header.get("kid")
        # Cognito's access tokens have no aud claim. They name their app client instead.
        is_for_client = (
            "aud" not in claims
            and claims.get("token_use") == "access"
            and claims.get("client_id") in entry.audience
        )
        for key in keys or ():
            if header.get("alg") not in key.algorithms or (wanted and key.id not in (wanted, None)):
                continue
            try:
                jwt.decode(
                    token,
                    key.key,
                    key.algorithms,
                    {"require": ["exp"], "verify_exp": False, "verify_sub": False},
                    audience=None if is_for_client else entry.audience,
                    leeway=_LEEWAY_SECONDS,
                )
            except jwt.InvalidSignatureError:
                continue
            except jwt.MissingRequiredClaimError as error:
                return invalid_token(f"it has no {error.claim} claim")
            except jwt.InvalidAudienceError:
                return invalid_token("it is for another audience")
            except jwt.ImmatureSignatureError:
                return credentials.TOKEN_IS_EARLY
            except _MALFORMED:
                return invalid_token("it is malformed")
            return None
        # No key could make an expired token right, so it is not worth a fetch.
        if type(claims.get("exp")) in (int, float) and claims["exp"] <= time.time():
            return TOKEN_EXPIRED
        if keys is None:
            return credentials.KEYS_UNAVAILABLE
        is_new = wanted and all(key.id != wanted for key in keys)
        if is_new and header.get("alg") in key_sets.ALGORITHMS:
            return UnknownSigningKey(entry.key_source)
        return credentials.NOT_SIGNED

    def _admit(self, claims: Claims, entry: Jwt) -> Identity | Failure:
        expires_at = claims["exp"]
        if type(expires_at) not in (int, float) or not expires_at < math.inf:
            return invalid_token("its exp claim is not a time")
        if expires_at <= time.time():
            return TOKEN_EXPIRED
        if entry.refusal:
            return credentials.lacks_rights(entry.refusal)
        for claim, values in entry.require.items():
            if not _values(claims, claim).issuperset(values):
                return credentials.lacks_rights(
                    f"The token's {claim} claim lacks a required value."
                )
        name = _claim(claims, entry.name_claim)
        if type(name) not in (str, int) or not 0 < len(str(name)) <= _LONGEST_NAME:
            return invalid_token(f"its {entry.name_claim} claim does not name a caller")
        as_sent = str(name)
        name = unique_name = quote(as_sent, _PLAIN_IN_NAMES, errors="surrogatepass")
        if self._has_several_issuers:
            unique_name = f"{entry.issuer.replace('#', '%23')}#{name}"
        # Applications that trust a key's name must not be shown it for anyone else.
        if not self._key_names.isdisjoint((as_sent, name, unique_name)):
            return Failure(Reason.FORBIDDEN, "The token's caller has the name of a key.")
        limits = {
            kind: self._limit(f"{kind} {entry.issuer} {name}", *rate)
            for kind, rate in rates(entry).items()
        }
        return identity(
            name,
            entry,
            limits,
            self._buckets,
            expires_at,
            issuer=entry.issuer,
            unique_name=unique_name,
        )

    def _limit(self, owner: str, per_second: float, burst: float) -> Limit:
        # The name is a digest, so that the bridge does not learn who is calling.
        name = f"{JWT_LIMITS}{fingerprint(f'{owner} {per_second} {burst}'.encode()):x}"
        limit = self.limits.get(name)
        if limit is None:
            limit = HashedLimit(self._buckets, self._buckets.callers, per_second, burst, owner)
            limit.set_share(self.shares.get(name, 1.0))
            self.limits[name] = limit
        return limit


def _check_purpose(header: Claims, claims: Claims, entry: Jwt) -> Failure | None:
    """A provider signs other kinds of token with the keys of its access tokens."""
    media_type = str(header.get("typ", "")).lower().removeprefix("application/")
    purposes = {str(claims.get(name, "")).lower() for name in _PURPOSE_CLAIMS}
    if (
        (media_type.endswith("+jwt") and media_type not in ("at+jwt", "id_token+jwt"))
        or purposes & _OTHER_PURPOSES
        or (isinstance(events := claims.get("events"), dict) and _LOGOUT_EVENT in events)
    ):
        return invalid_token("it is not an access token")
    if claims.get("cnf"):
        return invalid_token("it is bound to a key or a certificate, so it is no bearer token")
    # `nonce` and `at_hash` are not used, because Dex, Google and Kubernetes have one kind of token.
    is_id_token = (
        "id" in purposes
        or media_type == "id_token+jwt"
        or str(claims.get("jti")).startswith("ID.")  # Okta
        or (entry.issuer.startswith(_ENTRA) and "azp" not in claims and "appid" not in claims)
    )
    if is_id_token and not entry.allow_id_tokens:
        return invalid_token("it is an ID token; send the access token")
    return None


def _claim(claims: Any, path: str) -> Any:
    """A dot leads into an object, or is part of a name, as in `kubernetes.io.namespace`."""
    if not isinstance(claims, dict):
        return None
    if path in claims:
        return claims[path]
    for at in reversed(range(len(path))):
        if path[at] == "." and (value := _claim(claims.get(path[:at]), path[at + 1 :])) is not None:
            return value
    return None


def _values(claims: Claims, name: str) -> set[str]:
    value = _claim(claims, name)
    if name in ("scope", "scp") and isinstance(value, str):
        value = value.split(" ")
    values = value if isinstance(value, list) else [value]
    return {v if isinstance(v, str) else json.dumps(v) for v in values if v is not None}
