"""`helm test`: the Service leads to a gateway that can serve, on both of its ports."""

import http.client
import socket
import ssl
import sys

mode, host, http_port, grpc_port = sys.argv[1:]
try:
    for port in (http_port, grpc_port):
        socket.create_connection((host, int(port)), 10).close()
    # A gateway that wants a client certificate answers no request from this pod.
    if mode != "tcp":
        connection = http.client.HTTPConnection(host, int(http_port), 10)
        if mode == "https":
            # The certificate is for the gateway's public name, and nothing secret is sent.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            connection = http.client.HTTPSConnection(
                host, int(http_port), timeout=10, context=context
            )
        connection.request("GET", "/-/healthz")
        response = connection.getresponse()
        if response.status != 200:
            sys.exit(f"{host} answers {response.status}: {response.read().decode()}")
except OSError as error:
    sys.exit(f"No gateway answers at {host}: {error}. The gateways' log says what they wait for.")
print(f"{host} serves.")
