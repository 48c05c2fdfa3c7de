"""Steady load on a probe or a witness, to run while something else changes or breaks."""

import hashlib
import http.client
import json
import threading
import time
from collections import Counter
from typing import NamedTuple
from urllib.parse import urlsplit

from tests.support.process import eventually


class Success(NamedTuple):
    at: float  # `time.monotonic()` when the answer came
    seconds: float
    url: str
    replica: str
    version: str


class Failure(NamedTuple):
    at: float
    seconds: float
    url: str
    status: int | None  # None if no response came; 200 if it was another request's
    detail: str


class Load:
    """Keep-alive clients that POST to each of `urls` in turn, and never retry.

        with Load(f"{gateway.url}/probe") as load:
            change_something()
            load.wait_for_more()
        assert load.failures == []

    Assign to `urls` at any time, as a load balancer would. Each client rests for `pause` seconds
    between requests, and all stop by themselves after `limit` seconds.
    """

    def __init__(self, *urls, clients=4, pause=0.02, timeout=60, limit=300, headers=None):
        self.urls = list(urls)
        self.successes = []
        self.failures = []
        self._pause, self._timeout, self._limit = pause, timeout, limit
        self._headers = headers or {}
        self._stop = threading.Event()
        self._threads = [
            threading.Thread(target=self._client, args=(number,), daemon=True)
            for number in range(clients)
        ]

    def __enter__(self):
        self._deadline = time.monotonic() + self._limit
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def count(self, field):
        """Successes by "url", "replica" or "version"."""
        return Counter(getattr(success, field) for success in list(self.successes))

    def wait_for_more(self, count=20, timeout=60):
        """Wait for `count` more successes, and return them."""
        start = len(self.successes)

        def enough():
            assert len(self.successes) >= start + count, f"the last failures: {self.failures[-3:]}"
            return True

        eventually(enough, timeout)
        return self.successes[start:]

    def _client(self, number):
        connections = {}
        turn = number
        while not self._stop.wait(self._pause) and time.monotonic() < self._deadline:
            urls = list(self.urls)
            for gone in connections.keys() - urls:
                connections.pop(gone).close()
            if not urls:
                continue
            turn += 1
            url = urls[turn % len(urls)]
            if url not in connections:
                host = urlsplit(url).netloc
                connections[url] = http.client.HTTPConnection(host, timeout=self._timeout)
            self._post(connections[url], url, f"{id(self)} {number} {turn}".encode())
        for connection in connections.values():
            connection.close()

    def _post(self, connection, url, body):
        parts = urlsplit(url)
        target = f"{parts.path}?{parts.query}" if parts.query else parts.path
        started = time.monotonic()
        status, answer = None, {}
        try:
            connection.request("POST", target, body, self._headers)
            response = connection.getresponse()
            detail = response.read().decode(errors="replace")
            status = response.status
            if status == 200:
                answer = json.loads(detail)
        except (OSError, ValueError, http.client.HTTPException) as error:
            connection.close()
            detail = repr(error)
        now = time.monotonic()
        if isinstance(answer, dict) and answer.get("sha256") == hashlib.sha256(body).hexdigest():
            success = Success(now, now - started, url, answer.get("replica"), answer.get("version"))
            self.successes.append(success)
        else:
            self.failures.append(Failure(now, now - started, url, status, detail[:300]))
