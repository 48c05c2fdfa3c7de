"""Reads a JSON Web Key Set. Import this only when the configuration has `jwt`."""

import json
import os
from typing import Any, NamedTuple

import jwt

from gateway.config.files import read_whole

MAX_BYTES = 256 * 1024
EMPTY = '{"keys": []}'

# Asymmetric only: a shared secret would let everyone who can check a token make one.
_RSA = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512")
_BY_CURVE = {
    "P-256": "ES256",
    "P-384": "ES384",
    "P-521": "ES512",
    "Ed25519": "EdDSA",
    "Ed448": "EdDSA",
}
ALGORITHMS = (*_RSA, *_BY_CURVE.values())
_PUBLIC_PARTS = ("kty", "n", "e", "crv", "x", "y")
_LEAST_RSA_BITS = 2048


class NoUsableKey(ValueError):
    """A well-formed set has keys, but none that can check a signature."""


class PublicKey(NamedTuple):
    id: str | None
    algorithms: list[str]
    key: Any


def read(file: str) -> str:
    if not os.path.isfile(file) or os.path.getsize(file) > MAX_BYTES:
        raise ValueError(f"it is not a file of at most {MAX_BYTES} bytes")
    return read_whole(file).decode("utf-8-sig")


def parse(text: str) -> list[PublicKey]:
    """The keys that can check a signature. An empty set is valid: it withdraws them all."""
    try:
        # A provider that is written in Go may spell an empty list as null.
        entries = list(json.loads(text)["keys"] or ())
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError('it is not a JSON Web Key Set, as in {"keys": [...]}') from None
    keys = [key for key in map(_usable, entries) if key is not None]
    if entries and not keys:
        raise NoUsableKey("it has no signing key of RSA with 2048 bits or more, EC or EdDSA")
    return keys


def _usable(entry: Any) -> PublicKey | None:
    """RFC 7517 has readers skip the keys that they do not understand."""
    try:
        if entry.get("use", "sig") != "sig" or "verify" not in entry.get("key_ops", ["verify"]):
            return None
        possible = _RSA if entry["kty"] == "RSA" else (_BY_CURVE[entry["crv"]],)
        algorithms = [name for name in possible if entry.get("alg", name) == name]
        public = {name: entry[name] for name in _PUBLIC_PARTS if name in entry}
        key = jwt.PyJWK(public, algorithms[0]).key
    except (AttributeError, LookupError, TypeError, ValueError, jwt.PyJWTError):
        return None
    if entry["kty"] == "RSA" and key.key_size < _LEAST_RSA_BITS:
        return None
    return PublicKey(entry.get("kid"), algorithms, key)
