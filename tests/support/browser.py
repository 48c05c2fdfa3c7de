"""Headless Chromium, driven over its DevTools protocol. It can reach only loopback."""

import contextlib
import itertools
import json

import httpx
from websockets.sync.client import connect

from tests.support.process import Process, environment


class Browser(Process):
    def __init__(self, folder, *options):
        profile = folder / "profile"
        command = [
            *("chromium", "--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"),
            *("--no-first-run", "--disable-background-networking", "--disable-component-update"),
            *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
            *("--remote-debugging-port=0", f"--user-data-dir={profile}", *options, "about:blank"),
        ]
        super().__init__(command, folder / "chromium.log", environment(HOME=str(folder)))
        self.events = []
        self._ids = itertools.count()
        announcement = profile / "DevToolsActivePort"
        port = self.wait_for(lambda: announcement.exists() and announcement.read_text().split())[0]
        tab = httpx.put(f"http://127.0.0.1:{port}/json/new", trust_env=False, timeout=60).json()
        self._stack = contextlib.ExitStack()
        self._socket = self._stack.enter_context(
            connect(tab["webSocketDebuggerUrl"], max_size=None, max_queue=None, open_timeout=60)
        )
        for domain in ("Log", "Runtime", "Network"):
            self.call(f"{domain}.enable")

    def __exit__(self, *details):
        self._stack.close()
        super().__exit__(*details)

    def call(self, method, **params):
        number = next(self._ids)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(60))).get("id") != number:
            self.events.append(message)
        return message["result"]

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def heard(self, method):
        return [event["params"] for event in self.events if event["method"] == method]
