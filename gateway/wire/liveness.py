"""Tells a peer that is gone from one that is only slow, by asking the kernel.

TCP_USER_TIMEOUT would be simpler, but it also ends a connection whose peer is alive and has a
full receive buffer, which is what a handler that blocks its loop looks like.
"""

import socket
import struct
import sys

from .channel import Channel

# From Linux's struct tcp_info: retransmits, unanswered probes, the retransmission timeout in
# microseconds, and ms since the last ACK.
_TCP_INFO = struct.Struct("2xBB4xI44xI")


def peer_is_silent(channel: Channel, seconds: float) -> bool:
    """Whether the peer's kernel has left our packets unanswered for this long."""
    if sys.platform != "linux" or channel.closed or channel.transport.is_closing():
        return False
    sock = channel.transport.get_extra_info("socket")
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    retransmits, probes, timeout_us, silent_ms = _TCP_INFO.unpack(info)
    # If only our packets are lost, old ACKs still arrive. But the timeout doubles with each
    # attempt, so it is about as long as the attempts have lasted.
    if retransmits > 1 and timeout_us > seconds * 1e6:
        return True
    return bool((retransmits > 1 or probes > 1) and silent_ms > seconds * 1000)
