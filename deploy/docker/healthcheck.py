"""The images' health check: a gateway answers /live, and a bridge greets a connection."""

import http.client
import os
import socket
import sys


def port(variable: str, default: int) -> int:
    value = os.getenv(variable)
    # Kubernetes sets such a URL for a Service named gateway or gateway-admin.
    if not value or value.startswith(("tcp://", "udp://", "sctp://")):
        return default
    return int(value)


admin = http.client.HTTPConnection("127.0.0.1", port("GATEWAY_ADMIN_PORT", 9901), 5)
try:
    try:
        admin.request("GET", "/live")
        sys.exit(admin.getresponse().status != 200)
    except ConnectionRefusedError:
        # A bridge has no admin port. Its own is open from the start, and silent until it joins Ray.
        with socket.create_connection(("127.0.0.1", port("GATEWAY_PORT", 8266)), 4) as bridge:
            sys.exit(not bridge.recv(64))
except OSError as error:
    sys.exit(f"Neither a gateway nor a bridge answers: {error}")
