"""The limits that grpcio enforces itself. They are fixed when the listener starts."""

import resource

from gateway.config.limits import Limits

# What a client may send on a call before the gateway asks for a message.
_READ_AHEAD = 64 * 1024
_MAX_CONNECTIONS = 4096
_IDLE_SECONDS = 90
_MIN_PING_SECONDS = 20
_LARGEST = 2**31 - 2  # one more means no limit to grpcio


def server_options(limits: Limits) -> dict[str, int]:
    ping = _milliseconds(max(limits.stall_timeout, _MIN_PING_SECONDS))
    return {
        "grpc.so_reuseport": 1,
        "grpc.enable_channelz": 0,
        "grpc.max_receive_message_length": limits.max_grpc_message,
        "grpc.max_send_message_length": limits.max_grpc_message,
        "grpc.per_message_decompression": 0,  # see `compression`
        "grpc.max_metadata_size": limits.max_header_bytes,
        "grpc.absolute_max_metadata_size": limits.max_header_bytes,
        # With its probe, grpcio lets each call send megabytes that nobody has asked for.
        "grpc.http2.bdp_probe": 0,
        "grpc.http2.lookahead_bytes": _READ_AHEAD,
        "grpc.max_concurrent_streams": min(2 * limits.max_grpc_calls + 64, _LARGEST),
        "grpc.max_allowed_incoming_connections": _max_connections(limits),
        "grpc.server_handshake_timeout_ms": _milliseconds(limits.header_timeout),
        "grpc.max_connection_idle_ms": _milliseconds(limits.keep_alive or _IDLE_SECONDS),
        # Clients reconnect now and then, so that new gateways get their share. Calls finish.
        "grpc.max_connection_age_ms": _milliseconds(limits.grpc_connection_age),
        # A quiet stream may stay for as long as its client answers pings.
        "grpc.keepalive_time_ms": ping,
        "grpc.keepalive_timeout_ms": ping,
        "grpc.http2.ping_timeout_ms": ping,
        "grpc.http2.max_pings_without_data": 0,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.min_ping_interval_without_data_ms": 10_000,
    }


def _max_connections(limits: Limits) -> int:
    """At most half of the descriptors that HTTP leaves."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    share = descriptors // 8 if descriptors != resource.RLIM_INFINITY else _MAX_CONNECTIONS
    return min(limits.max_connections or _MAX_CONNECTIONS, share, _LARGEST)


def _milliseconds(seconds: float) -> int:
    return max(int(min(seconds * 1000, _LARGEST)), 1)
