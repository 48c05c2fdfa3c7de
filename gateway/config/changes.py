"""Compares two configurations: what it loosens, and what needs a restart."""

import math
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from gateway.config.schema import App, Config, Jwt, Key, Rights

_CALLER_LIMITS = ("requests_per_second", "tokens_per_minute", "max_concurrent")
# grpcio takes these when a worker starts, so all workers keep the first values.
_FIXED_LIMITS = ("max_grpc_message", "grpc_connection_age")
# A reload changes these for HTTP only.
_FIXED_FOR_GRPC = (
    *("max_header_bytes", "header_timeout", "keep_alive", "stall_timeout", "max_connections"),
)
# When the last key is removed, this one, which nobody knows, takes its place, so nothing is opened.
UNKNOWN_KEY = Key(name="(none)", sha256=secrets.token_hex(32))


def loosened(old: Config, new: Config) -> list[str]:
    """Each guard that `new` removes or widens, as a phrase. New callers are not listed."""
    found = []
    for name in sorted({"*", *old.apps, *new.apps}):
        before, after = old.app(name), new.app(name)
        guards = list(_loosened_guards(before, after))
        if _needs_credential(old, before) and not _needs_credential(new, after):
            guards.insert(0, "auth")
        found += [f"{guard} of the application {name}" for guard in guards]
    by_secret, by_name = {k.sha256: k for k in old.keys}, {k.name: k for k in old.keys}
    for key in new.keys:
        if was := by_secret.get(key.sha256) or by_name.get(key.name):
            rights = list(_widened_rights(was, key))
            if key.expires_at > was.expires_at:
                rights.append("expires")
            found += [f"{right} of the key {key.name}" for right in rights]
    for entry in new.jwt:
        earlier = [each for each in old.jwt if each.issuer == entry.issuer]
        if earlier and not any(_covers(each, entry) for each in earlier):
            found.append(f"jwt of the issuer {entry.issuer}")
    if old.trusted_proxies is not None and (
        new.trusted_proxies is None or _adds_networks(old.trusted_proxies, new.trusted_proxies)
    ):
        found.append("trusted_proxies")
    if old.tls is None and new.tls is False:
        found.append("tls")
    return found


def listed(phrases: Sequence[str], most: int = 20) -> str:
    more = f" and {len(phrases) - most} more" if len(phrases) > most else ""
    return ", ".join(phrases[:most]) + more


def adds_callers(old: Config, new: Config) -> bool:
    """Whether `new` admits a key or an issuer that `old` keeps out."""

    def callers(config: Config) -> set[str | None]:
        return {key.sha256 for key in config.keys} | {entry.issuer for entry in config.jwt}

    return old.has_callers and not callers(new) <= callers(old) | {UNKNOWN_KEY.sha256}


def _needs_credential(config: Config, app: App) -> bool:
    return config.has_callers and app.auth != "none"


def _loosened_guards(old: App, new: App) -> Iterator[str]:
    if old.allow and (not new.allow or _adds_networks(old.allow, new.allow)):
        yield "allow"
    if old.per_address and _is_raised(old.per_address, new.per_address, "requests_per_second"):
        yield "per_address"
    # A header that is no longer copied is no longer removed from the client's request either.
    if old.forward_auth and not (
        new.forward_auth and {*old.forward_auth.copy_headers} <= {*new.forward_auth.copy_headers}
    ):
        yield "forward_auth"
    if any(entry not in new.filters for entry in old.filters):
        yield "filters"
    if old.cors and (not new.cors or _adds_names(old.cors.origins, new.cors.origins)):
        yield "cors"
    if new.keep_token and not old.keep_token:
        yield "keep_token"


def _widened_rights(old: Rights, new: Rights) -> Iterator[str]:
    yield from (n for n in ("apps", "models") if _adds_names(getattr(old, n), getattr(new, n)))
    yield from (name for name in _CALLER_LIMITS if _is_raised(old, new, name))


def _covers(old: Jwt, new: Jwt) -> bool:
    """Whether `old` accepts every JWT that `new` does, with at least the same rights."""
    return (
        {*new.audience} <= {*old.audience}
        and all({*values} <= {*new.require.get(claim, ())} for claim, values in old.require.items())
        and not any(_widened_rights(old, new))
        and new.allow_id_tokens <= old.allow_id_tokens
        and new.allow_http <= old.allow_http
    )


def _is_raised(old: object, new: object, limit: str) -> bool:
    return bool((getattr(new, limit, None) or math.inf) > (getattr(old, limit) or math.inf))


def _adds_names(old: Sequence[str], new: Sequence[str]) -> bool:
    return "*" not in old and not {*new} <= {*old}


def _adds_networks(old: Sequence[Any], new: Sequence[Any]) -> bool:
    added = set(new) - set(old)
    return not all(any(n.version == o.version and n.subnet_of(o) for o in old) for n in added)


def without_restart(old: Config, new: Config) -> tuple[Config, list[str]]:
    """As much of `new` as a running gateway can apply, and a phrase for each thing left out."""
    waiting = [f"the unset variable of the key {k.name}" for k in new.keys if k.sha256 is None]
    tls = new.tls
    if bool(old.tls) != bool(tls):
        waiting.append(f"turning tls {'on' if tls else 'off'}")
        tls = old.tls
    elif old.tls and tls and bool(old.tls.client_ca) != bool(tls.client_ca):
        waiting.append(f"turning tls.client_ca {'on' if tls.client_ca else 'off'}")
        tls = tls.model_copy(update={"client_ca": old.tls.client_ca})
    fixed = {name: getattr(old.limits, name) for name in _differing(old, new, _FIXED_LIMITS)}
    waiting += [f"limits.{name}" for name in fixed]
    if old.has_callers and not new.has_callers:
        waiting.append("opening the applications that needed a credential")
    keys = [key for key in new.keys if key.sha256 is not None]
    limits = new.limits.model_copy(update=fixed)
    update: dict[str, Any] = {"keys": keys, "tls": tls, "limits": limits}
    if bool(old.clusters) != bool(new.clusters):
        waiting.append("adding clusters" if new.clusters else "removing all clusters")
        update |= {"clusters": old.clusters, "cluster_header": old.cluster_header}
    config = new.model_copy(update=update)
    if old.has_callers or new.has_callers:
        config = _kept_closed(config)
    return config, waiting


def waiting_for_grpc(first: Config, now: Config) -> list[str]:
    return [f"limits.{name} for gRPC" for name in _differing(first, now, _FIXED_FOR_GRPC)]


def _differing(old: Config, new: Config, limits: Sequence[str]) -> list[str]:
    return [name for name in limits if getattr(old.limits, name) != getattr(new.limits, name)]


def without_revoked(old: Config, document: Any) -> Config:
    """`old`, without the keys and issuers that a refused file no longer names."""
    try:
        Config.model_validate(document)
        is_valid = True
    except ValueError:
        is_valid = False
    # A key counts as named wherever it stands in the file, so that a misspelling revokes nothing.
    named = {value.lower() for value in _values(document)}
    keys = [k for k in old.keys if {k.sha256, k.secret_env and k.secret_env.lower()} & named]
    jwt = [entry for entry in old.jwt if entry.issuer.lower() in named]
    has_section = isinstance(document, dict) and ("keys" in document or "jwt" in document)
    # A file with mistakes and no trace of any credential is more likely the wrong file.
    if not old.has_callers or not (is_valid or has_section or keys or jwt):
        return old
    return _kept_closed(old.model_copy(update={"keys": keys, "jwt": jwt}))


def _values(document: Any) -> Iterator[str]:
    if isinstance(document, dict):
        document = list(document.values())
    if isinstance(document, list):
        for item in document:
            yield from _values(item)
    else:
        yield str(document)


def _kept_closed(config: Config) -> Config:
    return config if config.has_callers else config.model_copy(update={"keys": [UNKNOWN_KEY]})
