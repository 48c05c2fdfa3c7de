"""Runs in a pod: sends requests until standard input closes, and prints a count of the outcomes.

It never retries, and it uses POST, which the gateway does not replay either.
"""

import http.client
import json
import ssl
import sys
import threading
import time
from collections import Counter

import grpc

host, key, authority = sys.argv[1:]
headers = {"authorization": f"Bearer {key}"} if key else {}
TIMEOUT = 120
outcomes, stop = [], threading.Event()


def http_sender(keep_alive):
    if authority:
        context = ssl.create_default_context(cadata=authority)
        context.check_hostname = False
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        connection = http.client.HTTPSConnection(host, 8000, timeout=TIMEOUT, context=context)
    else:
        connection = http.client.HTTPConnection(host, 8000, timeout=TIMEOUT)

    def send():
        try:
            connection.request("POST", "/", b"x", headers)
            response = connection.getresponse()
            body = response.read()
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            return f"http {type(error).__name__}"
        if not keep_alive:
            connection.close()
        return "http OK" if body == b"hello" else f"http {response.status}"

    return send


def grpc_sender():
    options = [("grpc.enable_retries", 0), ("grpc.ssl_target_name_override", "127.0.0.1")]
    if authority:
        credentials = grpc.ssl_channel_credentials(authority.encode())
        channel = grpc.secure_channel(f"{host}:9000", credentials, options)
    else:
        channel = grpc.insecure_channel(f"{host}:9000", options[:1])
    call = channel.unary_unary("/ray.serve.UserDefinedService/Method1")

    def send():
        try:
            answer = call(b"", TIMEOUT, [("application", "quickstart"), *headers.items()])
        except grpc.RpcError as error:
            return f"grpc {error.code().name}"
        return "grpc OK" if answer.endswith(b"hello") else f"grpc {answer}"

    return send


def repeat(send):
    outcomes.append(send())
    has_begun.wait()
    while not stop.is_set():
        outcomes.append(send())
        time.sleep(0.05)


senders = [http_sender(keep_alive=True), http_sender(keep_alive=False), grpc_sender()]
has_begun = threading.Barrier(len(senders) + 1, timeout=TIMEOUT + 10)
threads = [threading.Thread(target=repeat, args=[send]) for send in senders]
for thread in threads:
    thread.start()
has_begun.wait()
print("begun", flush=True)
sys.stdin.read()
stop.set()
for thread in threads:
    thread.join()
print(json.dumps(Counter(outcomes)))
