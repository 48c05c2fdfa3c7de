"""Clients that ask for one URL again and again, whatever it answers."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx


@contextlib.contextmanager
def traffic(url, clients=1, pause=0.0):
    stop = threading.Event()

    def ask():
        with httpx.Client(timeout=60, trust_env=False, verify=False) as client:
            while not stop.wait(pause):
                client.get(url)

    with ThreadPoolExecutor(clients) as pool:
        asking = [pool.submit(ask) for _ in range(clients)]
        try:
            yield
        finally:
            stop.set()
    for each in asking:
        each.result()
