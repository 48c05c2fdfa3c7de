"""What an operator should know about this configuration on this cluster."""

import difflib
import re
import time
from collections.abc import Iterator, Mapping

from gateway.base import addresses
from gateway.config.changes import UNKNOWN_KEY
from gateway.config.schema import App, Config, is_remote_http
from gateway.control.records import ClusterOptions, ServeProxy, Snapshot
from gateway.llm.catalog import problems

_EXPIRY_NOTICE_SECONDS = 14 * 86400
_GUARDS = ("allow", "per_address", "forward_auth", "filters")
# Shorter words that differ by a letter, such as llm and vlm, are rarely typing mistakes.
_SHORTEST_MISSPELT_WORD = 5


def credential_warnings(config: Config) -> Iterator[str]:
    """Who is kept out, or soon will be. These need no cluster, so `gateway check` has them too."""
    if UNKNOWN_KEY in config.keys:
        yield (
            "The file has no key or issuer, so guarded applications admit nobody. To open them, "
            "remove keys and jwt from it, and restart any gateway that is running."
        )
    for key in config.keys:
        if (left := key.expires_at - time.time()) < _EXPIRY_NOTICE_SECONDS:
            yield f"The key {key.name} {'expires' if left > 0 else 'expired'} on {key.expires}."
    for entry in config.jwt:
        if entry.refusal:
            yield entry.refusal


def guard_warnings(config: Config, options: ClusterOptions) -> Iterator[str]:
    if config.has_guards and (places := _unguarded_ports(options.proxy)):
        yield (
            f"Serve's own proxy still listens on {' and '.join(places)} and checks no key; "
            "firewall it. Without KubeRay, which needs that proxy, you can also set "
            "proxy_location: Disabled."
        )
    yield from credential_warnings(config)
    for entry in config.jwt:
        if is_remote_http(entry.key_source):
            yield (
                f"The keys of {entry.issuer} come over plain HTTP, so whoever is on the path can "
                "forge its tokens."
            )
    if config.has_guards and options.forwarded_allow_ips and config.trusted_proxies is None:
        yield (
            "Guards do not believe the cluster's FORWARDED_ALLOW_IPS, so all clients behind a "
            "proxy have the proxy's address; set trusted_proxies."
        )


def _unguarded_ports(proxy: ServeProxy) -> list[str]:
    """Where Serve itself takes requests, unless no other machine can reach any of those ports."""
    if all(addresses.is_loopback(host) for host, _ in proxy.open_ports):
        return []
    places = [f"[{h}]:{ports}" if ":" in h else f"{h}:{ports}" for h, ports in proxy.open_ports]
    usual = (proxy.http_port, proxy.grpc_port)
    for node, ports in sorted(proxy.moved.items()):
        places += [f"port {port} of {node}" for port in ports if port not in usual]
    return places


def misnamed(config: Config, table: Snapshot) -> dict[str, str]:
    """For each application that has no entry, the unused entry that seems to be meant for it.

    A mistyped name under `apps` would otherwise leave the application without its guards.
    """
    unused = config.apps.keys() - table.apps.keys() - table.states.keys() - {"*", *config.url_apps}
    return {
        name: entry
        for entry in sorted(unused)
        if _extra_guards(config, entry)
        for name, app in table.apps.items()
        if name not in config.apps
        and (_is_misspelling(entry, name) or entry in (app.route, app.route[1:], app.ingress))
    }


def with_guards_of(config: Config, entries: Mapping[str, str]) -> Config:
    """Gives applications the guards of their `misnamed` entries, and nothing that opens more."""
    apps = {name: App().model_copy(update=_extra_guards(config, e)) for name, e in entries.items()}
    return config.model_copy(update={"apps": config.apps | apps}) if apps else config


def _extra_guards(config: Config, entry: str) -> dict[str, object]:
    own, defaults = config.apps[entry], config.app("*")
    guards = {n: getattr(own, n) for n in _GUARDS if getattr(own, n) and not getattr(defaults, n)}
    if own.auth == "required" and defaults.auth == "none":
        guards["auth"] = own.auth
    return guards


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", name.lower())


def _is_misspelling(entry: str, name: str) -> bool:
    """They differ only in case and punctuation, or by one typing mistake in a long word."""
    ours, theirs = _words(entry), _words(name)
    if len(ours) != len(theirs) or ours == theirs:
        return "".join(ours) == "".join(theirs)
    (a, b), *others = [(a, b) for a, b in zip(ours, theirs, strict=True) if a != b]
    if others or not (a + b).isalpha() or max(len(a), len(b)) < _SHORTEST_MISSPELT_WORD:
        return False
    while a[:1] == b[:1]:
        a, b = a[1:], b[1:]
    # A letter was added, replaced, left out, or swapped with the next.
    return a[1:] in (b, b[1:]) or a == b[1:] or a == b[1::-1] + b[2:]


def warnings(config: Config, table: Snapshot, fallbacks: Mapping[str, str]) -> list[str]:
    options = table.options
    if options is None:
        return []
    apps = table.apps
    found = [
        f"{name} goes through Serve's proxy, because {why}." for name, why in fallbacks.items()
    ]
    found += options.losses
    for name in sorted(config.named_apps() - apps.keys() - table.states.keys()):
        nearest = difflib.get_close_matches(name, apps, n=1)
        hint = f"; did you mean {nearest[0]}?" if nearest else "."
        found.append(
            f"The configuration names {name}, but the cluster has no such application{hint}"
        )
    found += [
        f"{name} gets the guards of {entry}, which seems to be meant for it. Correct that name, "
        f"or else add `{name}: {{}}` under apps."
        for name, entry in misnamed(config, table).items()
    ]
    if error := options.grpc.error:
        subject = "Part of gRPC" if options.grpc.methods else "gRPC"
        found.append(f"{subject} is unavailable, because {error}.")
    found += guard_warnings(config, options)
    return found + problems(config, table)
