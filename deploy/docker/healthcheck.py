"""The images' health check: a gateway answers /live, and a bridge accepts a connection."""

import http.client
import os
import socket
import sys

admin = http.client.HTTPConnection("127.0.0.1", int(os.getenv("GATEWAY_ADMIN_PORT", "9901")), 5)
try:
    try:
        admin.request("GET", "/live")
        sys.exit(admin.getresponse().status != 200)
    except ConnectionRefusedError:
        # A bridge has no admin port.
        socket.create_connection(("127.0.0.1", int(os.getenv("GATEWAY_PORT", "8266"))), 5).close()
except OSError as error:
    sys.exit(f"Neither a gateway nor a bridge answers: {error}")
