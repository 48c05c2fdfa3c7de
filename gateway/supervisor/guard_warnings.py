"""What an operator should know about the guards in this configuration."""

import time
from collections.abc import Iterator

from gateway.config.callers import is_remote_http
from gateway.config.schema import Config
from gateway.control.records import ClusterOptions, ServeProxy

_NOTICE_SECONDS = 14 * 86400


def warnings(config: Config, options: ClusterOptions) -> Iterator[str]:
    if config.has_guards and (places := _ways_round(options.proxy)):
        yield (
            f"Serve's own proxy still listens on {' and '.join(places)} and checks no key; "
            "firewall it, or set proxy_location: Disabled."
        )
    for key in config.keys:
        if (left := key.expires_at - time.time()) < _NOTICE_SECONDS:
            yield f"The key {key.name} {'expires' if left > 0 else 'expired'} on {key.expires}."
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


def _ways_round(proxy: ServeProxy) -> list[str]:
    places = [f"[{h}]:{ports}" if ":" in h else f"{h}:{ports}" for h, ports in proxy.open_ports]
    usual = (proxy.http_port, proxy.grpc_port)
    for node, ports in sorted(proxy.moved.items()):
        places += [f"port {port} of {node}" for port in ports if port not in usual]
    return places
